cmake_minimum_required(VERSION 3.26)
project(tenspan LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(Threads REQUIRED)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(SOURCE_ROOT ${PROJECT_SOURCE_DIR}/src)

# Every .pyx is one extension module. tenspan/_core/pool.pyx gives the target tenspan._core.pool.
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${SOURCE_ROOT} ${SOURCE_ROOT}/*.pyx)
foreach(module ${modules})
  cmake_path(GET module PARENT_PATH folder)
  cmake_path(GET module STEM name)
  string(REPLACE "/" "." target ${folder}/${name})
  set(generated ${PROJECT_BINARY_DIR}/${target}.c)
  add_custom_command(
    OUTPUT ${generated}
    COMMAND Python::Interpreter -m cython -3 --depfile -I ${SOURCE_ROOT}
            -X boundscheck=False,wraparound=False,cdivision=True,auto_pickle=False,unraisable_tracebacks=False,autotestdict=False
            ${SOURCE_ROOT}/${module} -o ${generated}
    DEPENDS ${SOURCE_ROOT}/${module}
    DEPFILE ${generated}.dep
    VERBATIM)
  python_add_library(${target} MODULE WITH_SOABI ${generated})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${folder})
  target_include_directories(${target} PRIVATE ${SOURCE_ROOT}/${folder} ${SOURCE_ROOT}/tenspan/_core)
  target_compile_definitions(${target} PRIVATE NPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION)
  target_compile_options(${target} PRIVATE -O2 -fno-plt)
  target_link_libraries(${target} PRIVATE Python::NumPy Threads::Threads ${CMAKE_DL_LIBS})
  install(TARGETS ${target} DESTINATION ${folder})
endforeach()

target_sources(tenspan._core.threads PRIVATE src/tenspan/_core/thread_pool.c)
include(src/tenspan/ops/cpu/kernels.cmake OPTIONAL)
