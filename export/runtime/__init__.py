"""Running models in ONNX Runtime and TensorRT, and comparing their results."""
