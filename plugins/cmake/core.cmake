# The core's sources and flags, shared with the emulator's build in tests/simt.
get_filename_component(TRTRNN_PLUGINS "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories("${TRTRNN_PLUGINS}")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi;-ffp-contract=fast>")
add_link_options("LINKER:--no-undefined")

file(GLOB_RECURSE TRTRNN_CORE_SOURCES CONFIGURE_DEPENDS "${TRTRNN_PLUGINS}/core/*.cpp")
file(GLOB TRTRNN_CPU_SOURCES CONFIGURE_DEPENDS "${TRTRNN_PLUGINS}/cpu/kernels/*.cpp")
file(GLOB TRTRNN_CUDA_SOURCES CONFIGURE_DEPENDS "${TRTRNN_PLUGINS}/cuda/kernels/*.cu")

# Adds one build of the CPU kernels to a library. Further arguments are compiler flags. Add the
# lowest level first: of an inline function that several levels emit, the linker keeps the first.
function(trtrnn_add_cpu_level library level vector_bytes)
  add_library(${library}_${level} OBJECT ${TRTRNN_CPU_SOURCES})
  target_compile_definitions(${library}_${level}
    PRIVATE TRTRNN_LEVEL=${level} TRTRNN_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${library}_${level} PRIVATE ${ARGN})
  target_link_libraries(${library} PRIVATE ${library}_${level})
endfunction()
