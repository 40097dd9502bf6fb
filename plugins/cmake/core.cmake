# Sets the core's sources and flags. The emulator's build in tests/simt includes this too.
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

# Writes kernels/<cell>.cpp and kernels/<cell>.cu into the build folder for each header that
# declares kernels, and lists them in the two variables. Each instantiates that header's kernels, so
# the cells compile in parallel.
function(trtrnn_generate_kernels cpu_sources cuda_sources)
  set(declaration "^struct ([A-Za-z0-9]+(Forward|Backward|Layer)Kernel) ")
  foreach(header IN LISTS ARGN)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${header}")
    file(STRINGS "${header}" lines REGEX "${declaration}")
    set(cpu "")
    set(cuda "")
    foreach(line IN LISTS lines)
      string(REGEX MATCH "${declaration}" line "${line}")
      string(APPEND cpu "template void run_on_cpu<${CMAKE_MATCH_1}, cpu::kLevel>(const Call&);\n")
      if(NOT CMAKE_MATCH_2 STREQUAL "Layer")
        string(APPEND cuda "template void run_on_cuda<${CMAKE_MATCH_1}>(const Call&);\n")
      endif()
    endforeach()
    cmake_path(GET header STEM cell)
    set(stem "${CMAKE_CURRENT_BINARY_DIR}/kernels/${cell}")
    if(cpu)
      file(CONFIGURE OUTPUT "${stem}.cpp" CONTENT
        "#include \"${header}\"\n#include \"cpu/launch.h\"\nnamespace trtrnn {\n${cpu}}\n")
      list(APPEND cpu_files "${stem}.cpp")
    endif()
    if(cuda)
      file(CONFIGURE OUTPUT "${stem}.cu" CONTENT
        "#include \"${header}\"\n#include \"cuda/launch.cuh\"\nnamespace trtrnn {\n${cuda}}\n")
      list(APPEND cuda_files "${stem}.cu")
    endif()
  endforeach()
  set(${cpu_sources} ${cpu_files} PARENT_SCOPE)
  set(${cuda_sources} ${cuda_files} PARENT_SCOPE)
endfunction()

file(GLOB cell_headers CONFIGURE_DEPENDS "${TRTRNN_PLUGINS}/cells/*.h")
trtrnn_generate_kernels(TRTRNN_CPU_SOURCES TRTRNN_CUDA_SOURCES ${cell_headers})
foreach(source layer_weights product quantized_row
               program/instructions program/matrices program/run)
  list(APPEND TRTRNN_CPU_SOURCES "${TRTRNN_PLUGINS}/cpu/${source}.cpp")
endforeach()
list(APPEND TRTRNN_CUDA_SOURCES "${TRTRNN_PLUGINS}/cuda/program.cu"
                                "${TRTRNN_PLUGINS}/cuda/version.cu")

# Adds one build of the CPU kernels to a library. Further arguments are compiler flags. Add the
# lowest level first: of an inline function that several levels emit, the linker keeps the first.
function(trtrnn_add_cpu_level library level vector_bytes)
  add_library(${library}_${level} OBJECT ${TRTRNN_CPU_SOURCES})
  target_compile_definitions(${library}_${level}
    PRIVATE TRTRNN_LEVEL=${level} TRTRNN_VECTOR_BYTES=${vector_bytes})
  target_compile_options(${library}_${level} PRIVATE ${ARGN})
  target_link_libraries(${library} PRIVATE ${library}_${level})
endfunction()
