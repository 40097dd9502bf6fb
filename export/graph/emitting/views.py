"""Taking a program's views of an ONNX tensor, with the cheapest operators that can say each."""

from collections.abc import Iterable
from itertools import pairwise

import onnx_ir as ir

from trtrnn.cell.program import View
from trtrnn.export.graph.emitting.writer import Writer, sliced, split

Shape = tuple[int, ...]


def compact(view: View) -> View:
    """Return the view with a size of 1 along each axis that it broadcasts."""
    return view._replace(
        outer=view.outer if view.outer_stride else 1, inner=view.inner if view.inner_stride else 1
    )


def shape_of(view: View) -> Shape:
    """Return the axes that hold a view: one for a single line, and otherwise two."""
    return (view.inner,) if view.outer == 1 else (view.outer, view.inner)


class Rows:
    """A tensor that holds one of a program's values for each row, and the views taken of it.

    The tensor has `rank` axes of rows, and then those of `shape`. `expected` are the views that
    will be read, so that one Split can serve those that lie side by side.
    """

    def __init__(
        self, g: Writer, tensor: ir.Value, rank: int, shape: Shape, expected: Iterable[View]
    ) -> None:
        self._g, self._tensor, self._rank, self._shape = g, tensor, rank, shape
        self._taken: dict[object, ir.Value] = {}
        self._pieces: dict[tuple[int, int], ir.Value] = {}
        parts = (view for view in map(compact, expected) if view.is_contiguous)
        self._spans = _disjoint((v.offset, v.offset + v.size) for v in parts if not v.is_whole)

    def read(self, view: View, shape: Shape) -> ir.Value:
        """Return the view's elements, in this shape for each row."""
        key = (shape,) if view.is_whole else (shape, *view[1:])
        if key not in self._taken:
            tensor, found = self._take(view)
            if found != shape:
                tensor = self._g("Reshape", tensor, self._g.ints(*[0] * self._rank, *shape))
            self._taken[key] = tensor
        return self._taken[key]

    def _take(self, view: View) -> tuple[ir.Value, Shape]:
        g, shape = self._g, shape_of(view)
        value, offset, outer, inner, outer_stride, inner_stride = view
        if view.is_whole:
            return self._tensor, self._shape
        if (small := compact(view)) != view:
            source = self.read(small, (small.outer, small.inner)[-len(shape) :])
            return g("Expand", source, g.ints(*shape)), shape
        if inner == 1 or outer == 1 or outer_stride == inner * inner_stride:
            return self._line(view, outer_stride if inner == 1 else inner_stride), (view.size,)
        if 0 < outer_stride < inner_stride:
            swapped = View(value, offset, inner, outer, inner_stride, outer_stride)
            order = [*range(self._rank), self._rank + 1, self._rank]
            return g("Transpose", self.read(swapped, (inner, outer)), perm=order), shape
        if 0 < inner_stride < outer_stride:
            # These are some columns of a grid, if one that is this wide fits around them.
            start = min(offset, value.width - outer * outer_stride)
            if start >= 0 and offset - start + (inner - 1) * inner_stride < outer_stride:
                grid = View(value, start, outer, outer_stride, outer_stride, 1)
                lines = self.read(grid, (outer, outer_stride))
                return sliced(g, lines, offset - start, inner, inner_stride), shape
        indices = g("Constant", value=ir.tensor(view.indices()))
        return g("Gather", self._flat(view), indices, axis=self._rank), shape

    def _flat(self, view: View) -> ir.Value:
        return self.read(view.value.whole(), (view.value.width,))

    def _line(self, view: View, stride: int) -> ir.Value:
        span = view.offset, view.offset + view.size
        if not (view.is_contiguous and len(self._spans) > 1 and span in self._spans):
            step = stride if view.size > 1 else 1
            return sliced(self._g, self._flat(view), view.offset, view.size, step)
        if not self._pieces:
            cuts = sorted({0, view.value.width, *(end for span in self._spans for end in span)})
            pieces = split(self._g, self._flat(view), [b - a for a, b in pairwise(cuts)])
            self._pieces = dict(zip(pairwise(cuts), pieces, strict=True))
        return self._pieces[span]


def _disjoint(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return as many of the spans as do not overlap."""
    chosen: list[tuple[int, int]] = []
    for start, end in sorted(spans, key=lambda span: span[::-1]):
        if not chosen or chosen[-1][1] <= start:
            chosen.append((start, end))
    return chosen
