# Enables CUDA with the compiler that nvcc.cmake has chosen.
string(APPEND CMAKE_CUDA_FLAGS_INIT " -I\"${TRTRNN_PLUGINS}/cmake/glibc\"")

set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)

include("${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake")
list(APPEND TRTRNN_CUDA_FLAGS --expt-relaxed-constexpr)
# The smallest compression takes seconds for each file, which only a wheel is worth. Drivers before
# 550 cannot read what --compress-mode writes, and CUDA 12 runs on 525.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13.0 AND NOT TRTRNN_CUDA_ARCH STREQUAL "native")
  list(APPEND TRTRNN_CUDA_FLAGS --compress-mode=size)
else()
  list(APPEND TRTRNN_CUDA_FLAGS -Xfatbin=-compress-all)
endif()

set_property(TARGET trtrnn PROPERTY
  CUDA_COMPILER_LAUNCHER sh "${CMAKE_CURRENT_LIST_DIR}/keep_report.sh")
