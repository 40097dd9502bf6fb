"""The values of a program that is being built, with a number for each of their elements.

Any selection of elements is then an array of numbers, whatever slices, joins and transpositions led
to it. This module finds the views that read such an array.
"""

import bisect
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from trtrnn.cell.encoding import MOST_INSTRUCTIONS, MOST_WIDTH
from trtrnn.cell.errors import Refusal
from trtrnn.cell.program import Matrix, Op, Value, View, instruction

Ids = NDArray[np.int64]

# Shorter lines would leave most of a SIMD vector idle, so their operands are copied instead.
_SHORTEST_LINE = 4
# Finding each piece of a join takes a pass over the rest, so this bounds the time to a refusal.
_MOST_PIECES = 4096


class Values:
    """Makes values, and never the same one twice. The element with number 0 is the number 0."""

    def __init__(self) -> None:
        self._values: list[Value] = []
        self._starts = [0]
        self._start_of: dict[Value, int] = {}
        self._made: dict[Hashable, Value] = {}
        self.instruction_count = 0
        self.number(0.0)

    @property
    def widest(self) -> int:
        return max(value.width for value in self._values)

    def ids(self, value: Value) -> Ids:
        return self._start_of[value] + np.arange(value.width)

    def owner(self, element: int) -> Value:
        return self._values[bisect.bisect(self._starts, element) - 1]

    def owners(self, ids: Ids) -> list[Value]:
        return [self._values[i - 1] for i in np.unique(np.searchsorted(self._starts, ids, "right"))]

    def input(self, width: int) -> Value:
        return self._add(object(), Value(Op.INPUT, width))

    def number(self, number: float) -> Value:
        return self._add(float(number).hex(), Value(Op.NUMBER, 1, number=float(number)))

    def instruction(self, op: Op, *views: View, matrix: Matrix | None = None) -> Value:
        check_width(max(view.size for view in views))
        return self._add((op, views, matrix), instruction(op, *views, matrix=matrix))

    def elementwise(self, op: Op, operands: Sequence[Ids]) -> Value:
        """Apply an instruction to vectors of equal length."""
        size = len(operands[0])
        runs = {_run_length(ids) for ids in operands}
        lengths = {size, *(run for run in runs if run >= _SHORTEST_LINE and size % run == 0)}

        def fitting(inner: int) -> int:
            return sum(self._fit(ids.reshape(-1, inner), (0, 1)) is not None for ids in operands)

        inner = max(sorted(lengths, reverse=True), key=fitting)
        views = [self.view(ids.reshape(-1, inner), (0, 1)) for ids in operands]
        if op == Op.ADD:
            for product, other in (views, views[::-1]):
                if fused := _as_mul_add(product, other):
                    return self.instruction(Op.MUL_ADD, *fused)
        return self.instruction(op, *views)

    def view(self, lines: Ids, inner_strides: Sequence[int] | None = None) -> View:
        """Return a view of a matrix of elements, which are copied if no view can read them."""
        if view := self._fit(lines, inner_strides):
            return view
        outer, inner = lines.shape
        if outer > 1 and (lines == lines[0]).all():
            return View(self.gathered(lines[0]), 0, outer, inner, 0, 1)
        return View(self.gathered(lines.ravel()), 0, outer, inner, inner if outer > 1 else 0, 1)

    def gathered(self, ids: Ids) -> Value:
        """Return a value that has exactly these elements."""
        check_width(len(ids))
        if (view := self._fit(ids[None])) and view.is_whole:
            return view.value
        owners = np.searchsorted(self._starts, ids, "right")
        changes = np.flatnonzero(np.diff(owners)) + 1
        if len(changes) > 4 * len(np.unique(owners)):
            # Interleaved values are joined first, and then permuted by a few strided copies.
            order = np.argsort(owners, kind="stable")
            return self.gathered(self.ids(self.gathered(ids[order]))[np.argsort(order)])
        pieces: list[View] = []
        for rest in np.split(ids, changes):
            while len(rest):
                if len(pieces) == _MOST_PIECES:
                    raise Refusal(f"rearranges a tensor in more than {_MOST_PIECES} pieces")
                pieces.append(self._leading_view(rest))
                rest = rest[pieces[-1].size :]
        return self.instruction(Op.JOIN, *pieces)

    def _add(self, key: Hashable, value: Value) -> Value:
        if key not in self._made:
            check_width(value.width)
            self.instruction_count += bool(value.views)
            if self.instruction_count > MOST_INSTRUCTIONS:
                raise Refusal(f"takes the program past {MOST_INSTRUCTIONS} instructions")
            self._made[key], self._start_of[value] = value, self._starts[-1]
            self._values.append(value)
            self._starts.append(self._starts[-1] + value.width)
        return self._made[key]

    def _fit(self, lines: Ids, inner_strides: Sequence[int] | None = None) -> View | None:
        """Return the view that reads these elements with no negative stride, if there is one."""
        view = self._view_from_corner(lines)
        start = self._start_of[view.value]
        fits = (
            min(view.outer_stride, view.inner_stride) >= 0
            and (inner_strides is None or view.inner_stride in inner_strides)
            and lines[-1, -1] < start + view.value.width
            and np.array_equal(lines, start + view.indices())
        )
        return view if fits else None

    def _leading_view(self, ids: Ids) -> View:
        """Return a long view that reads the first of these elements, which are of one value."""
        inner = _run_length(ids)
        lines = ids[: len(ids) // inner * inner].reshape(-1, inner)
        view = self._view_from_corner(lines)
        wrong = np.flatnonzero((lines != self._start_of[view.value] + view.indices()).any(1))
        return self._view_from_corner(lines[: wrong[0]]) if len(wrong) else view

    def _view_from_corner(self, lines: Ids) -> View:
        (outer, inner), first = lines.shape, int(lines[0, 0])
        value = self.owner(first)
        return View(
            value,
            first - self._start_of[value],
            outer,
            inner,
            int(lines[1, 0]) - first if outer > 1 else 0,
            int(lines[0, 1]) - first if inner > 1 else 1,
        )


def check_width(width: int) -> None:
    if width > MOST_WIDTH:
        raise Refusal(f"needs {width} elements for one row, and the limit is {MOST_WIDTH}")


def _run_length(ids: Ids) -> int:
    """Return how many of the first elements are evenly spaced."""
    steps = np.diff(ids)
    breaks = np.flatnonzero(steps != steps[:1])
    return int(breaks[0]) + 1 if len(breaks) else len(ids)


def _as_mul_add(product: View, other: View) -> tuple[View, ...] | None:
    """Return the views of a MUL_ADD that adds these two, if the first is a whole MUL."""
    if product.value.op != Op.MUL or not product.is_whole:
        return None
    factors = product.value.views
    outer, inner = factors[0].outer, factors[0].inner
    if (other.outer, other.inner) == (outer, inner):
        return *factors, other
    if other.is_contiguous:
        return *factors, View(other.value, other.offset, outer, inner, inner, 1)
    return None
