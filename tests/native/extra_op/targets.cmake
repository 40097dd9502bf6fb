# Builds of the core in which table.cpp of this folder replaces the shipped op table. The emulator's
# project in tests/simt includes this file, and compiles the rest of the core.
set(shipped_table "core/table\\.cpp")

# This library is both a core and an ONNX Runtime custom-op library.
add_emulated(extra_op "$<FILTER:${plain_objects},EXCLUDE,${shipped_table}>"
  ${CMAKE_CURRENT_LIST_DIR}/table.cpp
  ${TRTRNN_PLUGINS}/onnxruntime/kernel.cpp ${TRTRNN_PLUGINS}/onnxruntime/library.cpp)

add_executable(fuzz_extra_op "$<FILTER:${sanitized_objects},EXCLUDE,${shipped_table}>"
  ${CMAKE_CURRENT_LIST_DIR}/table.cpp $<TARGET_OBJECTS:fuzzer>)
target_compile_options(fuzz_extra_op PRIVATE ${sanitized_flags})
target_link_libraries(fuzz_extra_op PRIVATE ${CMAKE_DL_LIBS})
target_link_options(fuzz_extra_op PRIVATE ${sanitizers})
