# Adds the CPU kernels to the library, once for each level that TRTRNN_CPU_LEVELS asks for.
set(TRTRNN_CPU_LEVELS all CACHE STRING "all, or native for the best level of this CPU alone")

set(baseline_options 16)
set(avx2_options 32 -mavx2 -mfma -mf16c)
set(avx512_options 64 -mavx2 -mfma -mf16c -mavx512f -mavx512vl -mavx512bw -mavx512dq)

set(levels baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND levels avx2 avx512)
  if(TRTRNN_CPU_LEVELS STREQUAL "native")
    # The library's own test of the CPU decides, so the two cannot disagree.
    try_run(best compiled SOURCE_FROM_CONTENT best_level.cpp
      "#include \"${TRTRNN_PLUGINS}/core/cpu_level.h\"
       int main() { return int(trtrnn::best_supported_level()); }")
    list(GET levels ${best} levels)
  endif()
endif()

foreach(level IN LISTS levels)
  trtrnn_add_cpu_level(trtrnn ${level} ${${level}_options})
endforeach()
# CUDA sources do not get this definition, so that changing the levels does not recompile them.
list(TRANSFORM levels PREPEND "CpuLevel::")
list(JOIN levels "$<COMMA>" levels)
target_compile_definitions(trtrnn PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:TRTRNN_BUILT_LEVELS=${levels}>")
