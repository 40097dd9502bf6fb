"""Telling whether a call is being traced, and whether for an ONNX file.

PyTorch's own answers, such as `torch.compiler.is_compiling()` and `is_in_onnx_export()`, hold for
the whole process, so they are true of an ordinary call while another thread compiles or exports.
Everything here depends on the calling thread alone.
"""

import inspect
import traceback

import torch

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE
_count_modes = torch._C._len_torch_dispatch_stack

# `torch.onnx.export` calls the model from the first module, and composite ops from the second.
_ONNX_CALLERS = {
    f"torch.onnx._internal.exporter.{name}" for name in ("_capture_strategies", "_core")
}


def is_traced() -> bool:
    """Return whether this thread is recording a graph, so that its tensors have no values."""
    # Dynamo reads its function as True in the code that it traces. Counting the modes is cheaper
    # than looking one up, and the count is nearly always 0.
    return torch.compiler.is_dynamo_compiling() or (
        _count_modes() > 0 and torch._C._get_dispatch_mode(_FAKE_MODE) is not None
    )


def has_values(tensor: torch.Tensor) -> bool:
    """Return whether Python may read a tensor's values, which a trace or a CUDA graph forbids."""
    return not (
        is_traced()
        or tensor.is_meta
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def is_inside_onnx_export() -> bool:
    """Return whether `torch.onnx.export` is among the callers. It leaves no other mark on them."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") in _ONNX_CALLERS for frame, _ in frames)
