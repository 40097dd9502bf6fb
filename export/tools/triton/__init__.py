"""Model repositories for Triton Inference Server. Internal to trtrnn."""
