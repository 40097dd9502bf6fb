"""Reading, checking, changing and writing ONNX graphs, all as `onnx_ir` objects.

Protobuf messages appear only in `storage` and `outline`, which read and write files, and in
`onnx_api`, which calls the functions of the `onnx` package that take nothing else.
"""
