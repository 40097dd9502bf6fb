"""Reading, checking, changing and writing ONNX graphs, all as `onnx_ir` objects."""
