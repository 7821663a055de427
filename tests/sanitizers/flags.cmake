# Puts every target under AddressSanitizer and UndefinedBehaviorSanitizer.
set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)

get_directory_property(targets BUILDSYSTEM_TARGETS)
list(REMOVE_ITEM targets translate)
foreach(target ${targets})
  # Optimising would double the build's time, which only the kernels' loops repay.
  set(level $<IF:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,OBJECT_LIBRARY>,-O1,-O0>)
  target_compile_options(${target} PRIVATE ${sanitizers} ${level} -g1 -fno-omit-frame-pointer)
  # An object kept for reuse would hide a use after its end.
  target_compile_definitions(${target} PRIVATE TENSPAN_SANITIZE CYTHON_USE_FREELISTS=0)
  target_link_options(${target} PRIVATE ${sanitizers})
endforeach()
