# The C behind tenspan.ops.cpu.kernels. The files in simd/ are compiled once for each target.
set(kernels tenspan.ops.cpu.kernels)
set(here ${CMAKE_CURRENT_LIST_DIR})

# A fused multiply-add would round atol + rtol·|e| differently from one CPU to the next.
set(kernel_options -O3 -ffp-contract=off -fno-math-errno -fno-plt -Wall)

set(simd_targets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  list(APPEND simd_targets avx2 avx512)
  # What the kernels use of x86-64-v3 and v4, spelt out for compilers that lack those names.
  # targets.c asks the CPU for the same features.
  set(avx2_options -mavx2 -mfma -mf16c)
  set(avx512_options ${avx2_options} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set_source_files_properties(${here}/targets.c PROPERTIES COMPILE_DEFINITIONS HAVE_X86_TARGETS)
endif()

function(add_kernel_objects name)
  add_library(${kernels}.${name} OBJECT ${ARGN})
  target_include_directories(${kernels}.${name} PRIVATE ${SOURCE_ROOT}/tenspan/_core)
  target_compile_options(${kernels}.${name} PRIVATE ${kernel_options} ${${name}_options})
  target_link_libraries(${kernels} PRIVATE ${kernels}.${name})
endfunction()

file(GLOB common_sources CONFIGURE_DEPENDS ${here}/*.c)
add_kernel_objects(common ${common_sources})

file(GLOB simd_sources CONFIGURE_DEPENDS ${here}/simd/*.c)
foreach(simd_target ${simd_targets})
  add_kernel_objects(${simd_target} ${simd_sources})
  target_compile_definitions(${kernels}.${simd_target} PRIVATE TARGET=${simd_target})
endforeach()

target_link_libraries(${kernels} PRIVATE m)
