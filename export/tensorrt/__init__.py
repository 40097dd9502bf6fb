"""The TensorRT plugins, builder and runner. Internal to trtrnn."""
