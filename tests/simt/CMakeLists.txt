# Builds the core library with its CUDA sources compiled for the host, against the headers in include/.
cmake_minimum_required(VERSION 3.26)
project(simt LANGUAGES CXX)

include(../../plugins/cmake/core.cmake)
include_directories(BEFORE include)
add_compile_definitions(TRTRNN_WITH_CUDA TRTRNN_QUICK_BUILD)
# The launch log finds a kernel's name among the exported symbols.
set(CMAKE_CXX_VISIBILITY_PRESET default)
set(CMAKE_ENABLE_EXPORTS ON)
set_source_files_properties(${TRTRNN_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
# The interpreter shares no kernel with the cells, so an edit to either leaves the other compiled.
set_source_files_properties(${TRTRNN_PLUGINS}/cuda/program.cu PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(emulator OBJECT hardware.cpp runtime.cpp scheduler.cpp)
target_compile_options(emulator PRIVATE -O2 -g1 -fcf-protection=none)

# Makes a target see a copy of a header in which `right` has become `wrong`.
function(edit_header target header right wrong)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TRTRNN_PLUGINS}/${header})
  file(READ ${TRTRNN_PLUGINS}/${header} text)
  string(REPLACE "${right}" "${wrong}" edited "${text}")
  if(edited STREQUAL text)
    message(FATAL_ERROR "${header} does not contain '${right}'")
  endif()
  file(CONFIGURE OUTPUT edited/${target}/${header} CONTENT "${edited}" @ONLY)
  target_include_directories(${target} BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/edited/${target})
endfunction()

# Compiles one build with the flags in ${build}_flags, and lists its objects in ${build}_objects. The
# CPU kernels and the GPU kernels are each one translation unit, so shared code is compiled once.
function(add_objects build vector_bytes)
  add_library(${build}_core OBJECT ${TRTRNN_CORE_SOURCES})
  add_library(${build}_cuda OBJECT ${TRTRNN_CUDA_SOURCES})
  target_compile_options(${build}_cuda PRIVATE -fsanitize=alignment -fno-strict-aliasing)
  trtrnn_add_cpu_level(${build}_core baseline ${vector_bytes} ${ARGN})
  set_target_properties(${build}_cuda ${build}_core_baseline PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  foreach(part core cuda core_baseline)
    target_compile_options(${build}_${part} PRIVATE ${${build}_flags})
    list(APPEND objects $<TARGET_OBJECTS:${build}_${part}>)
  endforeach()
  set(${build}_objects ${objects} $<TARGET_OBJECTS:emulator> PARENT_SCOPE)
endfunction()

function(add_emulated name)
  add_library(${name} SHARED ${ARGN})
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE "LINKER:-Bsymbolic")
endfunction()

# Compiles one cell's GPU kernels with a fault planted in a header. Templates are weak symbols, so
# these replace a build's sound kernels when they are linked ahead of them.
function(add_fault name build cell_header cell header right wrong)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT [[
#include "cells/@cell_header@"
#include "cuda/launch.cuh"
using namespace trtrnn;
template void trtrnn::cuda::run(const @cell@&, const Call&);
]])
  add_library(${name}_fault OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  target_compile_options(${name}_fault PRIVATE ${${build}_flags} -fsanitize=alignment -fno-strict-aliasing)
  edit_header(${name}_fault cuda/${header} "${right}" "${wrong}")
endfunction()

function(add_mutant name cell_header cell header right wrong)
  add_fault(${name} plain ${cell_header} "${cell}" ${header} "${right}" "${wrong}")
  add_emulated(${name} $<TARGET_OBJECTS:${name}_fault> ${plain_objects})
endfunction()

# Adds lib${build}_custom_cells.so: a build's core with the op table of custom_cells/, which comes
# first and so replaces the library's own. Further arguments are linker flags.
function(add_custom_cells build vector_bytes)
  set(name ${build}_custom_cells)
  add_library(${name}_table OBJECT custom_cells/table.cpp)
  target_compile_definitions(${name}_table
    PRIVATE TRTRNN_LEVEL=baseline TRTRNN_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${name}_table
    PRIVATE ${${build}_flags} -O0 -fsanitize=alignment -fno-strict-aliasing)
  add_emulated(${name} $<TARGET_OBJECTS:${name}_table> ${${build}_objects})
  target_link_options(${name} PRIVATE "LINKER:--allow-multiple-definition" ${ARGN})
endfunction()

# The plain build's CPU kernels have the width of AVX-512, in instructions that any machine has.
set(plain_flags -Og)
add_objects(plain 64)
add_emulated(plain ${plain_objects})
add_custom_cells(plain 64)

set(sru "SruForward<float, false>")
add_mutant(no_barrier sru.h ${sru} pipeline.cuh "__syncthreads()" "(void)0")
add_mutant(skipped_barrier sru.h ${sru} pipeline.cuh "__syncthreads()" "if (helper) __syncthreads()")
add_mutant(unchecked_alignment tile.h "TileForward<float>" tile.cuh "call.is_aligned_to(16)" "true")
add_mutant(marker_sent lstm.h "Phases<LstmForward<float, false>>" polling.cuh
           "word < kUnwritten ? word : kUnwritten - 1" "word")

include(sanitized.cmake)
include(../native/extra_op/targets.cmake)
