cmake_minimum_required(VERSION 3.26)
project(trtrnn LANGUAGES CXX)

if(SKBUILD AND NOT IS_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/../trtrnn/export")
  message(FATAL_ERROR
    "trtrnn/export must be a symbolic link to ../export, or the package would lack trtrnn.export. "
    "Clone again with: git clone -c core.symlinks=true")
endif()

if(NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
  message(FATAL_ERROR
    "trtrnn needs a 64-bit system, and this compiler builds for 32 bits. "
    "On a Raspberry Pi, install the 64-bit operating system.")
endif()

include(cmake/core.cmake)
include(cmake/linking.cmake)
include(cmake/nvcc.cmake)

add_library(trtrnn SHARED ${TRTRNN_CORE_SOURCES})
target_precompile_headers(trtrnn PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${TRTRNN_PLUGINS}/core/op.h>")
include(cmake/cpu_levels.cmake)

if(TRTRNN_WITH_CUDA)
  include(cmake/cuda.cmake)
  target_sources(trtrnn PRIVATE ${TRTRNN_CUDA_SOURCES})
  set_target_properties(trtrnn PROPERTIES
    CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  target_compile_definitions(trtrnn PRIVATE TRTRNN_WITH_CUDA)
  target_compile_options(trtrnn PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${TRTRNN_CUDA_FLAGS}>")
endif()

add_library(trtrnn_openmp SHARED cpu/openmp.cpp)
target_link_libraries(trtrnn_openmp PRIVATE ${CMAKE_DL_LIBS} pthread)

add_library(trtrnn_onnxruntime SHARED onnxruntime/kernel.cpp onnxruntime/library.cpp)
target_link_libraries(trtrnn_onnxruntime PRIVATE trtrnn)

add_library(trtrnn_rtx_alias SHARED tensorrt/rtx_alias.cpp)
set_target_properties(trtrnn_rtx_alias PROPERTIES NO_SONAME ON)
target_link_options(trtrnn_rtx_alias PRIVATE
  "LINKER:-soname,libtensorrt_rtx.so" "LINKER:--filter=libtensorrt_rtx.so.1")

if(TRTRNN_WITH_CUDA)
  include(tensorrt/library.cmake)
endif()

install(TARGETS trtrnn trtrnn_openmp trtrnn_onnxruntime trtrnn_rtx_alias
        LIBRARY DESTINATION trtrnn/native)
install(FILES core/trtrnn.h DESTINATION trtrnn/native)
