# Enables CUDA with the nvcc that CUDACXX names, else the one from PyPI, else the system's.
if(NOT DEFINED ENV{CUDACXX} AND NOT CMAKE_CUDA_COMPILER AND Python_EXECUTABLE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.metadata as m; print(m.distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13'))"
    OUTPUT_VARIABLE toolkit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(EXISTS "${toolkit}/bin/nvcc")
    set(CMAKE_CUDA_COMPILER "${toolkit}/bin/nvcc" CACHE FILEPATH "The CUDA compiler")
    # nvcc looks in lib64, which the wheels call lib.
    string(APPEND CMAKE_CUDA_FLAGS_INIT " -L\"${toolkit}/lib\"")
  endif()
endif()
string(APPEND CMAKE_CUDA_FLAGS_INIT " -I\"${TRTRNN_PLUGINS}/cmake/glibc\"")

set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)

set(TRTRNN_CUDA_ARCH "" CACHE STRING "One value for nvcc's -arch, such as native; empty for all")
if(TRTRNN_CUDA_ARCH)
  set(TRTRNN_CUDA_FLAGS -arch=${TRTRNN_CUDA_ARCH})
else()
  # Machine code also runs on the later minor versions of its major one. The kernels use nothing
  # newer than 8.0, so one PTX serves all from there on, and future GPUs compile it themselves.
  set(codes sm_80 sm_90 compute_80)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND codes sm_100 sm_120)
  endif()
  list(TRANSFORM codes PREPEND "-gencode=arch=compute_80,code=" OUTPUT_VARIABLE TRTRNN_CUDA_FLAGS)
  list(APPEND TRTRNN_CUDA_FLAGS -gencode=arch=compute_75,code=sm_75)
endif()
list(APPEND TRTRNN_CUDA_FLAGS --expt-relaxed-constexpr)
# Drivers before 550 cannot read what --compress-mode writes, and CUDA 12 runs on 525.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13.0)
  list(APPEND TRTRNN_CUDA_FLAGS --compress-mode=size)
else()
  list(APPEND TRTRNN_CUDA_FLAGS -Xfatbin=-compress-all)
endif()

set_property(TARGET trtrnn PROPERTY
  CUDA_COMPILER_LAUNCHER sh "${CMAKE_CURRENT_LIST_DIR}/keep_report.sh")
