# Sets TRTRNN_CUDA_FLAGS to nvcc's options for the GPUs that TRTRNN_CUDA_ARCH asks for.
set(TRTRNN_CUDA_ARCH all CACHE STRING
  "all, native for this machine's GPUs, or one value for nvcc's -arch, such as sm_86")

# Machine code also runs on the later minor versions of its major version.
set(codes sm_75 sm_80 sm_90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND codes sm_100 sm_120)
endif()

if(TRTRNN_CUDA_ARCH STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\." majors "${capabilities}")
  list(TRANSFORM majors REPLACE "\\." "")
  list(JOIN majors "|" majors)
  list(FILTER codes INCLUDE REGEX "^sm_(${majors})[0-9]$")
  if(NOT codes)
    set(codes sm_90) # This is the architecture whose machine code the tests read.
  endif()
elseif(TRTRNN_CUDA_ARCH AND NOT TRTRNN_CUDA_ARCH STREQUAL "all")
  set(TRTRNN_CUDA_FLAGS -arch=${TRTRNN_CUDA_ARCH})
  return()
endif()

# The kernels use nothing newer than 8.0, so one PTX serves every GPU from there on. It goes into
# the library too, and the driver compiles it for a GPU that has no machine code there.
if(NOT codes STREQUAL "sm_75")
  list(APPEND codes compute_80)
endif()
list(TRANSFORM codes PREPEND "-gencode=arch=compute_80,code=" OUTPUT_VARIABLE TRTRNN_CUDA_FLAGS)
list(TRANSFORM TRTRNN_CUDA_FLAGS REPLACE "compute_80,code=sm_75" "compute_75,code=sm_75")
