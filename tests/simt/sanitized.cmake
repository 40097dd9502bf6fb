# Builds the fuzzer, and the core with its CPU and emulated kernels, under AddressSanitizer and UBSan.
set(sanitizers -fsanitize=address,undefined)
set(sanitized_flags -g1 ${sanitizers} -fno-sanitize-recover=all
  # Kernels work out the addresses of absent and empty tensors, which they then leave alone.
  -fno-sanitize=pointer-overflow
  # These checks compile slowly, and their faults either crash or are seen by AddressSanitizer.
  -fno-sanitize=null,vptr,object-size -fno-sanitize-address-use-after-scope)

add_objects(sanitized 32 -march=native)
# The two 16-bit types touch the same addresses, so one is compiled and stands for both.
foreach(part cuda core_baseline)
  edit_header(sanitized_${part} core/types.h "work(BFloat16{})" "work(Half{})")
endforeach()
add_emulated(sanitized ${sanitized_objects})
target_link_options(sanitized PRIVATE ${sanitizers})
add_custom_cells(sanitized 32 ${sanitizers})

add_library(fuzzer OBJECT ../native/fuzz/main.cpp)
target_compile_options(fuzzer PRIVATE -O1 ${sanitized_flags})
target_include_directories(fuzzer PRIVATE .)

function(add_fuzzer name)
  add_executable(${name} ${ARGN} $<TARGET_OBJECTS:fuzzer> ${sanitized_objects})
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE ${sanitizers})
endfunction()

add_fuzzer(fuzz)
add_fault(past_the_end sanitized tile.h "TileForward<float>" tile.cuh
          "at >= tile.rows" "at > tile.rows")
add_fuzzer(fuzz_past_the_end $<TARGET_OBJECTS:past_the_end_fault>)
