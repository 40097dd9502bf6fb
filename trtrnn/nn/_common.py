"""What the layers share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trtrnn.ops.arguments import cast
from trtrnn.ops.registry import exporting_to_onnx

Lengths = Tensor | Sequence[int]


def check_sizes(layer: str, **sizes: int) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{layer}: {name} must be a positive integer, got {size!r}")


def check_rates(layer: str, **rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise ValueError(f"{layer}: {name} must be at least 0 and below 1, got {rate!r}")


def checked_lengths(
    layer: str, lengths: Lengths, steps: int, batch: int, device: torch.device | None = None
) -> Tensor:
    """Return the lengths as int64, on `device` if it is given.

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
    if (
        torch.compiler.is_compiling()
        or tensor.is_meta
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return tensor.clamp(min=0).clamp(max=steps).to(device=device)
    for row, length in enumerate(tensor.tolist()):
        if not 0 <= length <= steps:
            raise ValueError(f"{layer}: lengths[{row}] must be from 0 to {steps}, got {length}")
    return tensor.to(device=device)


def padding_mask(lengths: Tensor, steps: int, device: torch.device) -> Tensor:
    """(time, batch), true past each row's length."""
    return torch.arange(steps, device=device)[:, None] >= lengths.to(device)


def zero_padding(x: Tensor, pad: Tensor) -> Tensor:
    """A weight's gradient sums over all steps, so even a NaN that is multiplied by 0 must go."""
    return x.masked_fill(pad.bool()[..., None], 0)


def state_depth(module: nn.RNNBase) -> int:
    """Return the size of a state's first axis, which is layers * directions."""
    return module.num_layers * (2 if module.bidirectional else 1)


def reorder_states(states: Sequence[Tensor], order: Tensor | None) -> Sequence[Tensor]:
    """Permute the batch of each state by a PackedSequence's indices, if it has any."""
    return states if order is None else [state.index_select(1, order) for state in states]


def drop_in_state(state: Tensor, dtype: torch.dtype) -> Tensor:
    """Callers expect the input's type. An exported graph keeps float32, for streaming."""
    return state if exporting_to_onnx() else cast(state, dtype)
