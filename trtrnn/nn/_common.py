"""What the layers share."""

import torch
from torch import Tensor

from trtrnn.ops._arguments import cast
from trtrnn.ops._registry import exporting_to_onnx


def check_sizes(layer: str, **sizes: int) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{layer}: {name} must be a positive integer, got {size!r}")


def check_rates(layer: str, **rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise ValueError(f"{layer}: {name} must be at least 0 and below 1, got {rate!r}")


def padding_mask(lengths: Tensor, steps: int, device: torch.device) -> Tensor:
    """(time, batch), true past each row's length."""
    return torch.arange(steps, device=device)[:, None] >= lengths.to(device)


def zero_padding(x: Tensor, pad: Tensor) -> Tensor:
    """A weight's gradient sums over all steps, so even a NaN that is multiplied by 0 must go."""
    return x.masked_fill(pad.bool()[..., None], 0)


def drop_in_state(state: Tensor, dtype: torch.dtype) -> Tensor:
    """Callers expect the input's type. An exported graph keeps float32, for streaming."""
    return state if exporting_to_onnx() else cast(state, dtype)
