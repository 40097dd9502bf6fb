# Builds the C++ plugin library if the headers of TensorRT or TensorRT-RTX are found. The library
# does not link to TensorRT.
if(NOT TENSORRT_ROOT)
  set(TENSORRT_ROOT "$ENV{TENSORRT_ROOT}")
endif()
if(TENSORRT_ROOT)
  find_path(headers NvInferRuntime.h PATHS "${TENSORRT_ROOT}" NO_DEFAULT_PATH NO_CACHE
            PATH_SUFFIXES include "include/${CMAKE_LIBRARY_ARCHITECTURE}")
  if(NOT headers)
    message(FATAL_ERROR "TENSORRT_ROOT must hold include/NvInferRuntime.h, got ${TENSORRT_ROOT}")
  endif()
else()
  find_path(headers NvInferRuntime.h NO_CACHE)
endif()

if(NOT headers)
  message(STATUS "No TensorRT headers, so the C++ plugins are left out. Set TENSORRT_ROOT for them.")
  return()
endif()

file(READ "${headers}/NvInferVersion.h" version_header)
if(version_header MATCHES "define TRT_MAJOR_RTX")
  set(backend TRTRNN_TENSORRT_MODULE="tensorrt_rtx" TRTRNN_TENSORRT_LIBRARY="libtensorrt_rtx.so")
else()
  # Later releases define NV_TENSORRT_MAJOR as TRT_MAJOR_ENTERPRISE, which holds the number.
  foreach(part MAJOR MINOR)
    string(REGEX MATCH "define (NV_TENSORRT_${part}|TRT_${part}_ENTERPRISE) +([0-9]+)" found
           "${version_header}")
    set(tensorrt_${part} "${CMAKE_MATCH_2}")
  endforeach()
  if("${tensorrt_MAJOR}.${tensorrt_MINOR}" VERSION_LESS 10.8)
    message(WARNING "The TensorRT in ${headers} is older than 10.8, so the C++ plugins are left out.")
    return()
  endif()
  set(backend TRTRNN_TENSORRT_MODULE="tensorrt" TRTRNN_TENSORRT_LIBRARY="libnvinfer.so")
endif()

# The library has its own copy of the core, because an engine that embeds it can load no other file.
add_library(trtrnn_tensorrt SHARED
  tensorrt/plugin.cpp tensorrt/library.cpp $<TARGET_OBJECTS:trtrnn>)
get_target_property(cpu_levels trtrnn LINK_LIBRARIES)
target_link_libraries(trtrnn_tensorrt PRIVATE ${cpu_levels})
set_target_properties(trtrnn_tensorrt PROPERTIES LINKER_LANGUAGE CUDA CUDA_ARCHITECTURES OFF
                                                 CUDA_RUNTIME_LIBRARY Static)
# This replaces the common version script, so that the copy's trtrnn_* symbols stay hidden and
# cannot override those of libtrtrnn.so.
set_property(TARGET trtrnn_tensorrt PROPERTY LINK_OPTIONS "LINKER:--no-undefined"
  ${TRTRNN_LINK_OPTIONS} "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map")

add_library(trtrnn_tensorrt_register SHARED tensorrt/register.cpp)
target_link_libraries(trtrnn_tensorrt_register PRIVATE trtrnn_tensorrt ${CMAKE_DL_LIBS})

foreach(library trtrnn_tensorrt trtrnn_tensorrt_register)
  target_include_directories(${library} SYSTEM PRIVATE
    "${headers}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_definitions(${library} PRIVATE ${backend})
  install(TARGETS ${library} LIBRARY DESTINATION trtrnn/native)
endforeach()
