"""ONNX graphs for the PyTorch operators whose own translation is wrong."""

from collections.abc import Callable
from typing import Any, TypeVar, Union

import onnx_ir as ir
import onnxscript
import torch
from onnxscript import DOUBLE, FLOAT, FLOAT16, INT64

# The operators' own annotations do not cover the Python that onnxscript translates.
op: Any = onnxscript.opset18

_Real = TypeVar("_Real", bound=Union[FLOAT16, FLOAT, DOUBLE])  # noqa: UP007


@onnxscript.script()
def _running_log_sum(x: _Real, peak: _Real, steps: INT64) -> _Real:
    """Compute logcumsumexp along the first axis, by doubling the window in each round.

    A window is kept as its largest element, `peak`, and its sum of exp(x - peak).
    """
    total = op.Exp(op.Sub(x, peak))
    position = op.Range(0, steps, 1)
    width = op.Constant(value_int=1)
    wanted = width < steps
    while wanted:
        # The first positions have no earlier window, and read a zero that is put after the last.
        earlier = op.Max(position - width, -1)
        zero = op.CastLike(0.0, total) * op.Gather(peak, op.Constant(value_ints=[0]))
        earlier_total = op.Gather(op.Concat(total, zero, axis=0), earlier)
        earlier_peak = op.Gather(peak, op.Max(earlier, 0))
        highest = op.Max(peak, earlier_peak)
        total = total * op.Exp(peak - highest) + earlier_total * op.Exp(earlier_peak - highest)
        peak = op.Identity(highest)
        width = width * 2
        wanted = width < steps
    return op.Add(peak, op.Log(total))  # type: ignore[no-any-return]


def _logcumsumexp(x: Any, dim: int) -> Any:
    """PyTorch's translation subtracts one maximum from all steps, and the early ones underflow."""
    if not len(x.shape):
        return op.Identity(x)
    order = list(range(len(x.shape)))
    order[0], order[dim] = order[dim], order[0]
    limits = (op.Constant(value=ir.tensor(n, dtype=x.dtype)) for n in (x.dtype.min, x.dtype.max))
    x = op.Transpose(x, perm=order)
    steps = op.Gather(op.Shape(x), op.Constant(value_int=0))
    # With a finite peak, an infinite element gives no NaN.
    return op.Transpose(_running_log_sum(x, op.Clip(x, *limits), steps), perm=order)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {torch.ops.aten.logcumsumexp.default: _logcumsumexp}
