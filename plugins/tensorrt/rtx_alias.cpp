// This file is empty on purpose. When TensorRT-RTX's ONNX parser meets a plugin node, it opens
// "libtensorrt_rtx.so" and aborts, because the wheel has only "libtensorrt_rtx.so.1". This library
// has the first name as its SONAME and is an ELF filter for the second, so once it is loaded it
// takes the place of the missing symbolic link. With an ordinary dependency, auditwheel would try
// to copy TensorRT-RTX into the wheel.
