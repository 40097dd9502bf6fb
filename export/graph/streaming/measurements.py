"""The shapes that a graph's values have at two lengths and two batch sizes.

Declared shapes are often missing, and cannot say where time went in a Reshape. Three runs can.
"""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.export.graph.queries import constant

Run = Mapping[str, Any]


class Rows(NamedTuple):
    """Where the batch lies in a value. Its axis has `before * batch * after` elements."""

    axis: int
    before: int = 1
    after: int = 1


class Remeasure(Exception):
    """The graph must be measured again, at a multiple of `multiple` that is at least `least`."""

    def __init__(self, multiple: int, least: int) -> None:
        self.multiple, self.least = multiple, least


class Measurements(NamedTuple):
    """The values of a graph in three runs, by name."""

    length: int
    batch: int
    short: Run
    """The run at `length` and `batch`, in which all rows of the batch are equal."""
    long: Run
    """The run at twice the length."""
    wide: Run
    """The run at one more row. If the batch is fixed, this is `short` again."""

    def elements(self, value: ir.Value, run: Run | None = None) -> NDArray[Any]:
        """Return a value's elements in a run, by default the short one."""
        stored = constant(value)
        return np.asarray((run or self.short)[str(value.name)]) if stored is None else stored

    def shape(self, value: ir.Value, run: Run | None = None) -> tuple[int, ...]:
        return self.elements(value, run).shape

    def time_axes(self, value: ir.Value) -> list[int]:
        return self._changed_axes(value, self.long)

    def batch_axes(self, value: ir.Value) -> list[int]:
        return self._changed_axes(value, self.wide)

    def line(self, short: int, long: int) -> tuple[Fraction, int]:
        """Return the slope and the offset of a size, as a function of the input's length."""
        return Fraction(long - short, self.length), 2 * short - long

    def rows(self, value: ir.Value) -> Rows | None:
        """Find the batch in a value. Where it shares an axis, the equal rows show how."""
        if not (axes := self.batch_axes(value)):
            return None
        array = np.moveaxis(self.elements(value), axes[0], 0)
        each = len(array) // self.batch

        def spread(after: int) -> float:
            split = array.reshape(each // after, self.batch, after, -1).astype(np.float64)
            with np.errstate(all="ignore"):
                return float(np.nan_to_num(abs(split - split[:, :1])).sum())

        after = min((n for n in range(each, 0, -1) if each % n == 0), key=spread)
        return Rows(axes[0], each // after, after)

    def require(self, rate: Fraction) -> None:
        """Make sure that the measured length gives a whole number of frames at this rate."""
        if self.length % rate.denominator:
            raise Remeasure(rate.denominator, self.length)

    def too_short(self) -> Remeasure:
        return Remeasure(1, 2 * self.length)

    def _changed_axes(self, value: ir.Value, run: Run) -> list[int]:
        sizes = zip(self.shape(value), self.shape(value, run), strict=False)
        return [axis for axis, (one, other) in enumerate(sizes) if one != other]
