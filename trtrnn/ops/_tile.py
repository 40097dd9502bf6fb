"""Tile. Copying and summing the copies are each other's gradient, so every derivative is native.

Pickles that hold `trtrnn.ops.tile` store this module's name, so it must not change.
"""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtrnn.native import core
from trtrnn.native.abi import MAX_RANK
from trtrnn.ops.arguments import FLOAT_TYPES, check_tensor
from trtrnn.ops.dispatch import define, has_kernels
from trtrnn.ops.onnx_nodes import emit_node, exporting_to_onnx

_NODE = core().ops["TileCopies"]


def _tiled_shape(x: Tensor, reps: Sequence[int]) -> list[int]:
    return [size * times for size, times in zip(x.shape, reps, strict=True)]


# The table's shape rules need the repeats as numbers; under torch.compile they may be symbols.
_COPY = define(_NODE, fake=lambda x, reps: x.new_empty(_tiled_shape(x, reps)))
_SUM = define(core().ops["TileBackward"], fake=lambda x, d_y, reps: x.new_empty(x.shape))


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.shape, ctx.reps = inputs[0].shape, inputs[-1]


def _copy_gradient(ctx: Any, d_y: Tensor) -> tuple[Tensor, None]:
    # Unless this pass is itself differentiated, _SUM's autograd wrapper would only cost 20 µs.
    with (
        contextlib.nullcontext()
        if torch.is_grad_enabled()
        else torch._C._AutoDispatchBelowAutograd()
    ):
        return _SUM(d_y.new_empty(ctx.shape), d_y, ctx.reps), None


def _sum_gradient(ctx: Any, d_sum: Tensor) -> tuple[None, Tensor, None]:
    return None, _COPY(d_sum, ctx.reps), None


torch.library.register_autograd(_COPY, _copy_gradient, setup_context=_save)
torch.library.register_autograd(_SUM, _sum_gradient, setup_context=_save)


def checked_reps(caller: str, reps: Sequence[int]) -> list[int]:
    """Return the repeats as a list of non-negative integers, which may be symbolic."""
    try:
        counts = [r if isinstance(r, int | torch.SymInt) else operator.index(r) for r in reps]
    except TypeError:
        raise TypeError(f"{caller}: reps must be a sequence of integers, got {reps!r}") from None
    if any(count < 0 for count in counts):
        raise ValueError(f"{caller}: reps must not be negative, got {tuple(counts)}")
    return counts


def tile(x: Tensor, reps: Sequence[int]) -> Tensor:
    """Repeat `x` as `torch.tile` does, with a backward pass that reads the gradient only once.

    Constant repeats export as trtrnn's node, and those that depend on a dynamic size as standard
    `Tile`. Types other than the four floating-point ones go to `torch.tile`.
    """
    check_tensor("tile", "x", x)
    reps = checked_reps("tile", reps)
    exporting = exporting_to_onnx()
    if x.dtype not in FLOAT_TYPES or (exporting and not all(isinstance(r, int) for r in reps)):
        return torch.tile(x, reps)
    if not exporting and not has_kernels((x,)):
        return torch.tile(x, reps)

    reps = [1] * (x.dim() - len(reps)) + reps
    if x.dim() < len(reps):
        x = x[(None,) * (len(reps) - x.dim())]
    shape = _tiled_shape(x, reps)
    if not exporting and any(size >= 2**63 for size in (*shape, *reps)):
        raise ValueError(f"tile: the result is too large to index: {tuple(shape)}")
    fits = 0 < x.dim() <= MAX_RANK
    if not fits:
        x, reps = _merged(x, reps)
    y: Tensor = emit_node(_NODE.name, (x,), (tuple(reps),))[0] if exporting else _COPY(x, reps)
    return y if fits else y.view(shape)


def _merged(x: Tensor, reps: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Return an input and repeats that tile alike on the fewest axes, and on at least one."""
    sizes, counts = [1], [1]
    for size, times in zip(x.shape, reps, strict=True):
        if times != 1 and sizes[-1] != 1:
            sizes.append(1)
            counts.append(1)
        sizes[-1] *= size
        counts[-1] *= times
    if len(sizes) > MAX_RANK:
        raise ValueError(
            f"tile: at most {MAX_RANK} axes may remain once adjacent ones are merged, got "
            f"{len(sizes)} for x of shape {tuple(x.shape)} and reps {tuple(reps)}"
        )
    return x.reshape(sizes), counts
