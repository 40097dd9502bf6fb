# Sets TRTRNN_WITH_CUDA, and chooses the nvcc that CUDACXX names, else the one from PyPI, else the
# system's. pyproject.toml asks for the one from PyPI on x86-64 alone. Most Arm machines have no
# NVIDIA GPU, and a Jetson needs JetPack's own toolkit, so there CUDA is used only if it is found.
set(TRTRNN_WITH_CUDA ON)
if("$ENV{TRTRNN_NO_CUDA}")
  set(TRTRNN_WITH_CUDA OFF)
  return()
elseif(DEFINED ENV{CUDACXX} OR CMAKE_CUDA_COMPILER)
  return()
endif()

if(Python_EXECUTABLE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.metadata as m; print(m.distribution('nvidia-cuda-nvcc').locate_file('nvidia/cu13'))"
    OUTPUT_VARIABLE toolkit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(toolkit AND EXISTS "${toolkit}/bin/nvcc")
    set(CMAKE_CUDA_COMPILER "${toolkit}/bin/nvcc" CACHE FILEPATH "The CUDA compiler")
    # nvcc looks in lib64, which the wheels call lib.
    string(APPEND CMAKE_CUDA_FLAGS_INIT " -L\"${toolkit}/lib\"")
    return()
  endif()
endif()

if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  if(NOT CMAKE_CROSSCOMPILING)
    # JetPack does not put its toolkit on the PATH.
    find_program(nvcc nvcc PATHS /usr/local/cuda/bin NO_CACHE)
    execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  endif()
  if(banner MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12)
    set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
  else()
    set(TRTRNN_WITH_CUDA OFF)
    message(STATUS "No nvcc of CUDA 12 or later, so trtrnn is built for the CPU alone. "
                   "Set CUDACXX to one, or TRTRNN_NO_CUDA=0 to have pip fetch one.")
  endif()
endif()
