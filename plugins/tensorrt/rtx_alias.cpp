// Empty on purpose. TensorRT-RTX's ONNX parser opens "libtensorrt_rtx.so" on meeting a plugin node
// and aborts, since the wheel has only "libtensorrt_rtx.so.1". Built under the first name and
// linked to the second, this library stands in for the missing link once it has been loaded.
