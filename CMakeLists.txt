cmake_minimum_required(VERSION 3.26)
project(tenspan LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(Threads REQUIRED)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(SOURCE_ROOT ${PROJECT_SOURCE_DIR}/src)
set(GENERATED_ROOT ${PROJECT_BINARY_DIR}/generated CACHE STRING "Where Cython's C goes")
cmake_path(ABSOLUTE_PATH GENERATED_ROOT)

# Every .pyx is one extension module. tenspan/_core/pool.pyx gives the target tenspan._core.pool.
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${SOURCE_ROOT} ${SOURCE_ROOT}/*.pyx)
foreach(module ${modules})
  cmake_path(GET module PARENT_PATH folder)
  cmake_path(GET module STEM name)
  string(REPLACE "/" "." target ${folder}/${name})
  set(generated ${GENERATED_ROOT}${SOURCE_ROOT}/${folder}/${name}.c)
  list(APPEND all_generated ${generated})
  python_add_library(${target} MODULE WITH_SOABI ${generated})
  add_dependencies(${target} translate)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${folder})
  target_include_directories(${target} PRIVATE ${SOURCE_ROOT}/${folder} ${SOURCE_ROOT}/tenspan/_core)
  target_compile_definitions(${target} PRIVATE NPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION)
  target_compile_options(${target} PRIVATE -O2 -fno-plt)
  target_link_libraries(${target} PRIVATE Python::NumPy Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${target} DESTINATION ${folder})
endforeach()

file(GLOB_RECURSE cython_sources CONFIGURE_DEPENDS ${SOURCE_ROOT}/*.pyx ${SOURCE_ROOT}/*.pxd)
add_custom_command(
  OUTPUT ${GENERATED_ROOT}/stamp
  BYPRODUCTS ${all_generated}
  COMMAND Python::Interpreter ${PROJECT_SOURCE_DIR}/tools/translate.py ${SOURCE_ROOT} ${GENERATED_ROOT}
  DEPENDS tools/translate.py ${cython_sources}
  VERBATIM)
add_custom_target(translate DEPENDS ${GENERATED_ROOT}/stamp)

target_sources(tenspan._core.threads PRIVATE src/tenspan/_core/thread_pool.c)
include(src/tenspan/ops/cpu/kernels.cmake)

option(TENSPAN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
if(TENSPAN_SANITIZE)
  include(tests/sanitizers/flags.cmake)
endif()
