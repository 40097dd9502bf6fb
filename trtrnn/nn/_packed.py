"""What a PackedSequence is while a model is exported: the padded batch and its lengths."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise TypeError(
        "a PackedSequence's batch_sizes cannot be exported. Pass the sequence only to recurrent "
        "layers and to pad_packed_sequence, and compute with the lengths instead."
    )


class TracedLengths:
    """Stands as `batch_sizes`. It can be handed on to a new PackedSequence, and nothing else."""

    device = torch.device("cpu")  # which PackedSequence checks

    def __init__(self, lengths: Tensor) -> None:
        self.lengths = lengths

    __getitem__ = __len__ = __iter__ = _refuse
    __torch_function__ = staticmethod(_refuse)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse()


def traced_lengths(sequence: PackedSequence) -> Tensor | None:
    """If there are any, the sequence's data is (time, batch, ...)."""
    sizes: object = sequence.batch_sizes
    return sizes.lengths if isinstance(sizes, TracedLengths) else None
