"""The lengths of a padded batch's rows, and the mask that they give."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trtrnn.ops.tracers import has_values

Lengths = Tensor | Sequence[int]


def checked_lengths(
    layer: str, lengths: Lengths, steps: int, batch: int, device: torch.device | None = None
) -> Tensor:
    """Check the lengths, and return them as int64, on `device` if it is given.

    A traced or captured graph cannot raise on a value, so there they are clamped instead.
    """
    tensor = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
    if tensor.shape != (batch,):
        raise ValueError(
            f"{layer}: lengths must be (batch) = ({batch},), got {tuple(tensor.shape)}"
        )
    if (tensor.is_floating_point() or tensor.dtype == torch.bool) and batch > 0:
        raise TypeError(f"{layer}: lengths must be integers, got {tensor.dtype}")
    tensor = tensor.long()
    if not has_values(tensor):
        return tensor.clamp(min=0).clamp(max=steps).to(device=device)
    values = tensor.tolist()
    if values and not 0 <= min(values) <= max(values) <= steps:
        row = next(i for i, length in enumerate(values) if not 0 <= length <= steps)
        raise ValueError(f"{layer}: lengths[{row}] must be from 0 to {steps}, got {values[row]}")
    return tensor.to(device=device)


def padding_mask(lengths: Tensor, steps: int, device: torch.device) -> Tensor:
    """Return a (time, batch) mask that is true past each row's length."""
    return torch.arange(steps, device=device)[:, None] >= lengths.to(device)
