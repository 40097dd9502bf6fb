"""Writing a cell's program as standard ONNX operators."""
