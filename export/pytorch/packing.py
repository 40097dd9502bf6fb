"""Making `pack_padded_sequence` and `pad_packed_sequence` traceable.

A packed batch has a layout that depends on the lengths' values, which the tracer cannot follow. So
during an export, packing keeps the padded steps among the data, and carries the lengths beside it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from trtrnn.export.pytorch.redirection import redirected
from trtrnn.nn.padding import TracedLengths, traced_lengths
from trtrnn.ops.lengths import checked_lengths, padding_mask


def _pack(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> rnn.PackedSequence:
    x = input.transpose(0, 1) if batch_first else input
    # As in PyTorch, lengths of any type are cut to integers.
    lengths = torch.as_tensor(lengths, dtype=torch.int64)
    lengths = checked_lengths("pack_padded_sequence", lengths, x.shape[0], x.shape[1], x.device)
    batch_sizes: Any = TracedLengths(lengths, x.shape[0])
    return rnn.PackedSequence(batch_sizes.flattened(x), batch_sizes)


def _pad(
    sequence: rnn.PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if (traced := traced_lengths(sequence)) is None:
        raise TypeError("only a PackedSequence from pack_padded_sequence can be exported")
    x, lengths = traced.padded(sequence.data), traced.lengths
    steps: Any = total_length.item() if isinstance(total_length, Tensor) else total_length
    if steps is None:
        steps = lengths.max().item()
        torch._check(steps >= 0)
        torch._check(steps <= x.shape[0])
        x = x.narrow(0, 0, steps)
    # Comparing the sizes with == would make the tracer fix a dynamic length.
    elif str(steps) != str(x.shape[0]):
        torch._check(steps >= 0)
        x = x.index_select(0, torch.arange(steps).clamp(max=x.shape[0] - 1))
    pad = padding_mask(lengths, steps, x.device)
    x = x.masked_fill(pad[(..., *[None] * (x.dim() - 2))], padding_value)
    return x.transpose(0, 1) if batch_first else x, lengths


@contextlib.contextmanager
def padded_packing() -> Iterator[None]:
    """Make packing traceable on this thread until the block ends."""
    with redirected(rnn.pack_padded_sequence, _pack), redirected(rnn.pad_packed_sequence, _pad):
        yield
