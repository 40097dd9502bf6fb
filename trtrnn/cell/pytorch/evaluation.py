"""Running the instructions before and after the loop with PyTorch's operators, on all steps."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from trtrnn.cell.program import Matrix, Op, Value, View

# A value is (time, batch, width), where a constant has fewer axes. A matrix is flat.
Tensors = dict[Value | Matrix, Tensor]

_RULES: dict[Op, Callable[..., Tensor]] = {
    **{op: getattr(torch, op.name.lower()) for op in Op if Op.EXP <= op <= Op.LESS_EQUAL},
    Op.SUM: lambda a: a.sum(-1, keepdim=True),
    Op.MAX: lambda a: a.amax(-1, keepdim=True),
    Op.EQUAL: torch.eq,
    Op.SIGMOID_GRAD: torch.ops.aten.sigmoid_backward.default,
    Op.TANH_GRAD: torch.ops.aten.tanh_backward.default,
    Op.MUL_ADD: lambda a, b, c: a * b + c,
    Op.WHERE: lambda a, b, c: torch.where(a != 0, b, c),
}


def evaluate(values: Iterable[Value], known: Tensors, dtype: torch.dtype, device: Any) -> None:
    """Add the results of these instructions to `known`. A product takes its matrix's type."""

    def read(view: View, dtype: torch.dtype) -> Tensor:
        if view.value not in known:
            return torch.full(
                (view.outer, view.inner), view.value.number, dtype=dtype, device=device
            )
        return _read(known[view.value].to(dtype), view)

    for value in values:
        if value.matrix:
            weight = known[value.matrix]
            known[value] = _product(known, value.views[0], value.matrix, weight, read)
        elif value.op == Op.JOIN:
            parts = [read(view, dtype).flatten(-2) for view in value.views]
            leading = max((part.shape[:-1] for part in parts), key=len)
            known[value] = torch.cat([part.expand(*leading, part.shape[-1]) for part in parts], -1)
        else:
            result = _RULES[value.op](*(read(view, dtype) for view in value.views))
            known[value] = result.flatten(-2)


def _read(x: Tensor, view: View) -> Tensor:
    """Return a view of the last axis as two axes."""
    outer, inner = view.outer if view.outer_stride else 1, view.inner if view.inner_stride else 1
    distinct = view._replace(outer=outer, inner=inner)
    if distinct.is_contiguous:
        part = x.narrow(-1, view.offset, distinct.size)
    else:
        # The indices are made on the device, since a CUDA graph cannot copy them from the host.
        lines, along = (torch.arange(size, device=x.device) for size in (outer, inner))
        indices = view.offset + view.outer_stride * lines[:, None] + view.inner_stride * along
        part = x.index_select(-1, indices.flatten())
    return torch.unflatten(part, -1, (outer, inner)).expand(*x.shape[:-1], view.outer, view.inner)


def _product(
    known: Tensors, view: View, matrix: Matrix, weight: Tensor, read: Callable[..., Tensor]
) -> Tensor:
    if view.is_whole and view.outer == 1:
        x, weight = known[view.value].to(weight.dtype), weight.view(matrix.shape[1:])
        return x @ weight if matrix.transposed else torch.nn.functional.linear(x, weight)
    lines = read(view, weight.dtype).unflatten(-2, (matrix.blocks, -1))
    axes = "bio" if matrix.transposed else "boi"
    return torch.einsum(f"...bli,{axes}->...blo", lines, weight.view(matrix.shape)).flatten(-3)
