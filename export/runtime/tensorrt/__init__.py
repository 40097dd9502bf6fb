"""The TensorRT plugins, the engine builder and the engine runner."""
