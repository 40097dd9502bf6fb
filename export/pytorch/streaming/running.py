"""Tracing cumulative operators as recurrences, whose state a stream can carry.

ONNX has a running sum alone. A whole sequence's file computes the others in a loop over it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trtrnn.cell.pytorch.stand_ins import is_tracing
from trtrnn.ops import scan


def _log_add(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b) + torch.log1p(torch.exp(-(a - b).abs()))


# How each operator takes in the next element, and its result for no elements.
_FORMS: dict[Any, tuple[Callable[[Tensor, Tensor], Tensor], Callable[[torch.dtype], float]]] = {
    getattr(owner, name): form
    for owner in (torch, Tensor)
    for name, form in (
        ("cumprod", (torch.mul, lambda dtype: 1)),
        ("logcumsumexp", (_log_add, lambda dtype: torch.finfo(dtype).min)),
    )
}


class RunningForms(TorchFunctionMode):
    """Makes a scan of each such call along a dynamic axis, while it is entered."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _FORMS or not args or kwargs.keys() - {"dim"} or is_tracing():
            return func(*args, **kwargs)
        x, dim = args[0], kwargs.get("dim", args[-1])
        if not x.is_floating_point() or not x.dim() or isinstance(x.shape[dim], int):
            return func(*args, **kwargs)
        combine, neutral = _FORMS[func]
        x = x.movedim(dim, 0)
        width = x.shape[-1] if isinstance(x.shape[-1], int) else 1
        frames = x.reshape(x.shape[0], -1, width)
        first = frames.new_full(frames.shape[1:], neutral(x.dtype))
        _, results = scan(lambda total, frame: (combine(total, frame),) * 2, first, frames)
        return results.reshape(x.shape).movedim(0, dim)
