# The core library with its CUDA sources compiled for the host, against include/.
cmake_minimum_required(VERSION 3.26)
project(simt LANGUAGES CXX)

include(../../plugins/cmake/core.cmake)
include_directories(BEFORE include)
add_compile_options(-Og -g1)
add_compile_definitions(TRTRNN_WITH_CUDA TRTRNN_QUICK_BUILD)
# The launch log finds a kernel's name among the exported symbols.
set(CMAKE_CXX_VISIBILITY_PRESET default)
set_source_files_properties(${TRTRNN_CUDA_SOURCES} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-fsanitize=alignment;-fno-strict-aliasing")

add_library(core OBJECT ${TRTRNN_CORE_SOURCES} runtime.cpp scheduler.cpp)
# The CPU kernels at the width of AVX-512, in instructions that any machine has.
trtrnn_add_cpu_level(core baseline 64)

function(add_emulated name)
  add_library(${name} SHARED ${ARGN} $<TARGET_OBJECTS:core> $<TARGET_OBJECTS:core_baseline>)
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE "LINKER:-Bsymbolic")
endfunction()

foreach(source ${TRTRNN_CUDA_SOURCES})
  get_filename_component(kernel ${source} NAME_WE)
  add_library(${kernel} OBJECT ${source})
  list(APPEND objects $<TARGET_OBJECTS:${kernel}>)
endforeach()

add_emulated(plain ${objects})

add_emulated(sanitized ${TRTRNN_CUDA_SOURCES})
target_compile_options(sanitized PRIVATE -fsanitize=address)
target_link_options(sanitized PRIVATE -fsanitize=address)

# One file of kernels with a fault planted in a header, to show that the emulator finds it.
function(add_mutant name kernel header right wrong)
  set(original ${TRTRNN_PLUGINS}/cuda/${header})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${original})
  file(READ ${original} text)
  string(REPLACE "${right}" "${wrong}" mutated "${text}")
  if(mutated STREQUAL text)
    message(FATAL_ERROR "${header} no longer contains '${right}'")
  endif()
  file(CONFIGURE OUTPUT ${name}/cuda/${header} CONTENT "${mutated}" @ONLY)
  list(REMOVE_ITEM objects $<TARGET_OBJECTS:${kernel}>)
  add_emulated(${name} ${TRTRNN_PLUGINS}/cuda/kernels/${kernel}.cu ${objects})
  target_include_directories(${name} BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name})
endfunction()

add_mutant(no_barrier sru_forward pipeline.cuh "__syncthreads()" "(void)0")
add_mutant(skipped_barrier sru_forward pipeline.cuh "__syncthreads()" "if (helper) __syncthreads()")
add_mutant(unchecked_alignment tile tile.cuh "call.is_aligned_to(16)" "true")
add_mutant(marker_sent lstm polling.cuh "word < kUnwritten ? word : kUnwritten - 1" "word")
add_mutant(past_the_end sru_forward column.cuh "!exists || step >= cell.steps" "!exists || step > cell.steps")
target_compile_options(past_the_end PRIVATE -fsanitize=address)
target_link_options(past_the_end PRIVATE -fsanitize=address)
