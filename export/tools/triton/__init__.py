"""Writing model repositories for Triton Inference Server."""
