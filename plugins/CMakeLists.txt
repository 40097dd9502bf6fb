cmake_minimum_required(VERSION 3.26)
project(trtrnn LANGUAGES CXX)

if(SKBUILD AND NOT IS_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/../trtrnn/export")
  message(FATAL_ERROR
    "trtrnn/export must be a symbolic link to ../export, or the package would lack trtrnn.export. "
    "Clone again with: git clone -c core.symlinks=true")
endif()

include(cmake/core.cmake)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
add_link_options("LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/cmake/exports.map"
                 "LINKER:-z,nodelete")

add_library(trtrnn SHARED ${TRTRNN_CORE_SOURCES})
target_precompile_headers(trtrnn PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${TRTRNN_PLUGINS}/core/op.h>")
include(cmake/cpu_levels.cmake)

if(NOT "$ENV{TRTRNN_NO_CUDA}")
  include(cmake/cuda.cmake)
  target_sources(trtrnn PRIVATE ${TRTRNN_CUDA_SOURCES})
  set_target_properties(trtrnn PROPERTIES
    CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
  target_compile_definitions(trtrnn PRIVATE TRTRNN_WITH_CUDA)
  target_compile_options(trtrnn PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${TRTRNN_CUDA_FLAGS}>")
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)
add_library(trtrnn_openmp SHARED cpu/openmp.cpp)
target_link_libraries(trtrnn_openmp PRIVATE OpenMP::OpenMP_CXX)

add_library(trtrnn_onnxruntime SHARED onnxruntime/kernel.cpp onnxruntime/library.cpp)
target_link_libraries(trtrnn_onnxruntime PRIVATE trtrnn)

# The second library exists only to lend the first its name at link time.
add_library(trtrnn_rtx_alias SHARED tensorrt/rtx_alias.cpp)
add_library(rtx_placeholder SHARED tensorrt/rtx_alias.cpp)
set_target_properties(trtrnn_rtx_alias rtx_placeholder PROPERTIES NO_SONAME ON)
target_link_options(rtx_placeholder PRIVATE "LINKER:-soname,libtensorrt_rtx.so.1")
target_link_options(trtrnn_rtx_alias PRIVATE "LINKER:-soname,libtensorrt_rtx.so" "LINKER:--no-as-needed")
target_link_libraries(trtrnn_rtx_alias PRIVATE rtx_placeholder)

if(NOT "$ENV{TRTRNN_NO_CUDA}")
  include(tensorrt/library.cmake)
endif()

install(TARGETS trtrnn trtrnn_openmp trtrnn_onnxruntime trtrnn_rtx_alias
        LIBRARY DESTINATION trtrnn/native)
install(FILES core/trtrnn.h DESTINATION trtrnn/native)
