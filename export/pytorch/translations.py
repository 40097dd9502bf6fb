"""ONNX graphs for the PyTorch operators whose own translation is wrong or missing."""

from collections.abc import Callable
from typing import Any, TypeVar, Union

import onnx_ir as ir
import onnxscript
import torch
from onnxscript import DOUBLE, FLOAT, FLOAT16, INT64

# The operators' own annotations do not cover the Python that onnxscript translates.
op: Any = onnxscript.opset18

_Real = TypeVar("_Real", bound=Union[FLOAT16, FLOAT, DOUBLE])  # noqa: UP007
_Number = TypeVar("_Number", bound=Union[FLOAT16, FLOAT, DOUBLE, INT64])  # noqa: UP007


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


@onnxscript.script()
def _running_product(x: _Number, steps: INT64) -> _Number:
    """Compute cumprod along the first axis in the same way."""
    product = op.Identity(x)
    one = op.Expand(op.CastLike(1.0, x), op.Shape(op.Gather(x, op.Constant(value_ints=[0]))))
    position = op.Range(0, steps, 1)
    width = op.Constant(value_int=1)
    wanted = width < steps
    while wanted:
        product = product * op.Gather(op.Concat(product, one, axis=0), op.Max(position - width, -1))
        width = width * 2
        wanted = width < steps
    return product  # type: ignore[no-any-return]


def _along(dim: int, x: Any, scan: Callable[[Any, Any], Any]) -> Any:
    """Apply a function that scans the first axis, given its size, to this axis."""
    if not len(x.shape):
        return op.Identity(x)
    order = list(range(len(x.shape)))
    order[0], order[dim] = order[dim], order[0]
    x = op.Transpose(x, perm=order)
    return op.Transpose(scan(x, op.Gather(op.Shape(x), op.Constant(value_int=0))), perm=order)


def _logcumsumexp(x: Any, dim: int) -> Any:
    """PyTorch's translation subtracts one maximum from all steps, and the early ones underflow."""
    limits = [op.Constant(value=ir.tensor(n, dtype=x.dtype)) for n in (x.dtype.min, x.dtype.max)]
    # With a finite peak, an infinite element gives no NaN.
    return _along(dim, x, lambda x, steps: _running_log_sum(x, op.Clip(x, *limits), steps))


def _cumprod(x: Any, dim: int, dtype: int = -1) -> Any:
    own = x.dtype if x.dtype.is_floating_point() else ir.DataType.INT64
    wanted = own if dtype == -1 else dtype
    return _along(dim, x, lambda x, steps: _running_product(op.Cast(x, to=wanted), steps))


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.logcumsumexp.default: _logcumsumexp,
    torch.ops.aten.cumprod.default: _cumprod,
}
