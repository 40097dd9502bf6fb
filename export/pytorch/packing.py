"""Making `pack_padded_sequence` and `pad_packed_sequence` traceable.

A packed batch has a layout that depends on the lengths' values, which the tracer cannot follow. So
during an export, packing leaves the batch padded and carries the lengths beside it.
"""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from trtrnn.nn.padding import TracedLengths, checked_lengths, padding_mask, traced_lengths

_LOCK = threading.RLock()
_TRACING = threading.local()


def _pack(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> rnn.PackedSequence:
    x = input.transpose(0, 1) if batch_first else input
    lengths = checked_lengths("pack_padded_sequence", lengths, x.shape[0], x.shape[1], x.device)
    batch_sizes: Any = TracedLengths(lengths)
    return rnn.PackedSequence(x, batch_sizes)


def _pad(
    sequence: rnn.PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    x, lengths = sequence.data, traced_lengths(sequence)
    if lengths is None:
        raise TypeError("only a PackedSequence from pack_padded_sequence can be exported")
    steps: Any = total_length
    if steps is None:
        steps = lengths.max().item()
        torch._check(steps >= 0)
        torch._check(steps <= x.shape[0])
        x = x.narrow(0, 0, steps)
    # Comparing the sizes with == would make the tracer fix a dynamic length.
    elif str(steps) != str(x.shape[0]):
        x = x.index_select(0, torch.arange(steps).clamp(max=x.shape[0] - 1))
    pad = padding_mask(lengths, steps, x.device)
    x = x.masked_fill(pad[(..., *[None] * (x.dim() - 2))], padding_value)
    return x.transpose(0, 1) if batch_first else x, lengths


def _copy_of(function: Any) -> Callable[..., Any]:
    return types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)


_TORCH_PACK, _TORCH_PAD = _copy_of(rnn.pack_padded_sequence), _copy_of(rnn.pad_packed_sequence)


def functions_for_this_thread() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the traceable pack and pad on the exporting thread, and PyTorch's on any other."""
    return (_pack, _pad) if getattr(_TRACING, "active", False) else (_TORCH_PACK, _TORCH_PAD)


# The code of these two functions runs with the globals of torch's module, so each needs its import.
def _redirected_pack(*args: Any, **kwargs: Any) -> Any:
    from trtrnn.export.pytorch.packing import functions_for_this_thread

    return functions_for_this_thread()[0](*args, **kwargs)


def _redirected_pad(*args: Any, **kwargs: Any) -> Any:
    from trtrnn.export.pytorch.packing import functions_for_this_thread

    return functions_for_this_thread()[1](*args, **kwargs)


@contextlib.contextmanager
def padded_packing() -> Iterator[None]:
    """Make packing traceable on this thread until the block ends.

    This swaps the code of PyTorch's two functions. Replacing the module's attributes would miss a
    user's `from torch.nn.utils.rnn import pack_padded_sequence`.
    """
    pack, pad = rnn.pack_padded_sequence, rnn.pad_packed_sequence
    with _LOCK:
        original = pack.__code__, pad.__code__
        pack.__code__, pad.__code__ = _redirected_pack.__code__, _redirected_pad.__code__
        _TRACING.active = True
        try:
            yield
        finally:
            _TRACING.active = False
            pack.__code__, pad.__code__ = original
