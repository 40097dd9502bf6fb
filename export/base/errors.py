"""The exceptions that users can catch by name."""


class MismatchError(RuntimeError):
    """An exported file does not give PyTorch's results."""


class NoGpuError(RuntimeError):
    """There is no driver, no GPU, or none that the installed runtime can use."""
