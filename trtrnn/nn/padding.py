"""Batches whose rows differ in length: lengths, padding masks, and packed sequences in export."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from trtrnn.ops.tracers import is_traced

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
    if (
        is_traced()
        or tensor.is_meta
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return tensor.clamp(min=0).clamp(max=steps).to(device=device)
    for row, length in enumerate(tensor.tolist()):
        if not 0 <= length <= steps:
            raise ValueError(f"{layer}: lengths[{row}] must be from 0 to {steps}, got {length}")
    return tensor.to(device=device)


def padding_mask(lengths: Tensor, steps: int, device: torch.device) -> Tensor:
    """Return a (time, batch) mask that is true past each row's length."""
    return torch.arange(steps, device=device)[:, None] >= lengths.to(device)


def zero_padding(x: Tensor, pad: Tensor) -> Tensor:
    """Return `x` with zeros at its padded steps.

    A weight's gradient sums over all steps, so a NaN there would spoil it even though its factor
    is 0.
    """
    return x.masked_fill(pad.bool()[..., None], 0)


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise TypeError(
        "a PackedSequence's batch_sizes cannot be exported. Pass the sequence only to recurrent "
        "layers and to pad_packed_sequence, and compute with the lengths instead."
    )


class TracedLengths:
    """The `batch_sizes` of a PackedSequence while a model is exported.

    The data of such a sequence has a row for each step of the padded batch, and this object holds
    its lengths. The model may pass it to a new PackedSequence. Any other use raises an error.
    """

    device = torch.device("cpu")  # PackedSequence requires its batch_sizes to be on the CPU.

    def __init__(self, lengths: Tensor, steps: int) -> None:
        self.lengths, self._steps = lengths, steps
        self._flattened: list[tuple[Tensor, Tensor, int]] = []

    def flattened(self, x: Tensor) -> Tensor:
        """Return a batch of shape (time, batch, ...) as a sequence's data."""
        self._flattened.append((data := x.flatten(0, 1), x, data._version))
        return data

    def padded(self, data: Tensor) -> Tensor:
        """Undo `flattened`. Data that the model only passed on leaves no Reshape in the graph."""
        for flat, x, version in self._flattened:
            if data is flat and data._version == version:
                return x
        return data.reshape(self._steps, self.lengths.shape[0], *data.shape[1:])

    __getitem__ = __len__ = __iter__ = _refuse
    __torch_function__ = staticmethod(_refuse)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse()


def traced_lengths(sequence: PackedSequence) -> TracedLengths | None:
    """Return the lengths of a sequence that was packed during export, and None for any other."""
    sizes: object = sequence.batch_sizes
    return sizes if isinstance(sizes, TracedLengths) else None
