"""What the emitter needs from whatever collects its nodes, and small pieces of graph."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

_FLOAT32 = np.finfo(np.float32)

# Below this, the last bits of a double would fall under the range of float32.
_SMALLEST_IN_FLOATS = float(_FLOAT32.tiny) * 2.0**53


class Writer(Protocol):
    """Appends nodes to a graph, as `fallbacks.builder.Builder` does."""

    def __call__(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value: ...

    def multi_output(
        self, count: int, op_type: str, *inputs: ir.Value, **attributes: Any
    ) -> Sequence[ir.Value]: ...

    def ints(self, *values: int) -> ir.Value: ...


def literal(g: Writer, number: float, like: ir.Value) -> ir.Value:
    """Return a scalar with the type of `like`, which is exact in float64.

    It is a sum of up to three float32 constants where their range allows, since TensorRT has no
    float64.
    """
    if not np.isfinite(number) or number == 0:
        return g("CastLike", g("Constant", value_float=number), like)
    if not _SMALLEST_IN_FLOATS <= abs(number) <= float(_FLOAT32.max):
        return g("CastLike", g("Constant", value=ir.tensor(np.array(number))), like)
    leading = float(np.float32(number))
    term = g("CastLike", g("Constant", value_float=leading), like)
    return term if leading == number else g("Add", term, literal(g, number - leading, like))


def sliced(g: Writer, x: ir.Value, start: int, count: int, step: int = 1) -> ir.Value:
    """Return `count` elements of the last axis."""
    end = start + (count - 1) * step + (1 if step > 0 else -1)
    # An end of -1 would count from the back. TensorRT narrows the bounds to 32 bits.
    bounds = g.ints(start), g.ints(end if end >= 0 else -(2**31) + 1), g.ints(-1)
    return g("Slice", x, *bounds, *([] if step == 1 else [g.ints(step)]))


def split(g: Writer, x: ir.Value, widths: Sequence[int]) -> Sequence[ir.Value]:
    """Cut the whole of the last axis into parts."""
    if len(widths) == 1:
        return [x]
    return g.multi_output(len(widths), "Split", x, g.ints(*widths), axis=-1)


def joined(g: Writer, parts: Sequence[ir.Value]) -> ir.Value:
    return parts[0] if len(parts) == 1 else g("Concat", *parts, axis=-1)


def starts(widths: Sequence[int]) -> list[int]:
    """Return where each of these parts starts, if they follow each other."""
    return [0, *itertools.accumulate(widths)][:-1]
