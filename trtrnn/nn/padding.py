"""Batches whose rows differ in length: zeros at their padding, and packed sequences in export."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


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
