"""Writing a program's instructions as ONNX operators, for many rows at once."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from trtrnn.cell.program import Matrix, Op, Value, View
from trtrnn.export.graph.emitting.views import Rows, Shape, compact, shape_of
from trtrnn.export.graph.emitting.writer import Writer, joined, literal, starts

_OPERATORS = {
    Op.EXP: "Exp",
    Op.LOG: "Log",
    Op.SQRT: "Sqrt",
    Op.TANH: "Tanh",
    Op.SIGMOID: "Sigmoid",
    Op.SIN: "Sin",
    Op.COS: "Cos",
    Op.FLOOR: "Floor",
    Op.ABS: "Abs",
    Op.ADD: "Add",
    Op.SUB: "Sub",
    Op.MUL: "Mul",
    Op.DIV: "Div",
    Op.MAXIMUM: "Max",
    Op.MINIMUM: "Min",
    Op.LESS: "Less",
    Op.LESS_EQUAL: "LessOrEqual",
    Op.EQUAL: "Equal",
    Op.WHERE: "Where",
}
_COMPARISONS = (Op.LESS, Op.LESS_EQUAL, Op.EQUAL)


class Emitter:
    """Writes instructions on tensors whose first `rank` axes are rows, such as (time, batch).

    Args:
        instructions: all that `run` will be given.
        rows: a tensor that has all the rows.
        like: a tensor of the type in which to compute.
        product: writes the MatMul of a tensor and a matrix, as `Matrices.multiply` does.
    """

    def __init__(
        self,
        g: Writer,
        instructions: Iterable[Value],
        *,
        rank: int,
        rows: ir.Value,
        like: ir.Value,
        product: Callable[[ir.Value, Matrix], ir.Value],
    ) -> None:
        self._g, self._rank, self._rows, self._like, self._product = g, rank, rows, like, product
        self._views: dict[Value, list[View]] = defaultdict(list)
        for view in (view for value in instructions for view in value.views):
            self._views[view.value].append(view)
        self._known: dict[Value, Rows] = {}
        # These are written when they are first read, since a runtime runs unused nodes too.
        self._pending: dict[Value, tuple[Callable[[], ir.Value], Shape]] = {}
        self._conditions: dict[Value, Rows] = {}
        # Any other value may have a size of 1 along the axes of rows.
        self._has_all_rows: set[Value] = set()

    def give(self, values: Sequence[Value], tensors: Sequence[ir.Value]) -> None:
        """Take these tensors, which have all the rows, as the values."""
        for value, tensor in zip(values, tensors, strict=True):
            self._known[value] = self._rows_of(value, tensor, (value.width,))
        self._has_all_rows.update(values)

    def give_joined(
        self, values: Sequence[Value], make: Callable[[], ir.Value], *, has_all_rows: bool
    ) -> None:
        """Take the parts of the tensor that `make` writes as the values, once one is read."""
        widths = [value.width for value in values]
        whole = Value(Op.INPUT, sum(widths))
        views = [View(whole, at, 1, n, 0, 1) for at, n in zip(starts(widths), widths, strict=True)]
        self._views[whole] = views
        self._pending[whole] = make, (whole.width,)
        for value, view in zip(values, views, strict=True):
            self._pending[value] = functools.partial(self._read, view), (value.width,)
        self._has_all_rows.update(values if has_all_rows else ())

    def run(self, instructions: Iterable[Value]) -> None:
        """Write these instructions, whose operands were given or come earlier."""
        for value in instructions:
            tensor, shape = self._compute(value)
            if value.op in _COMPARISONS:
                self._conditions[value] = self._rows_of(value, tensor, shape)
                cast = functools.partial(self._g, "CastLike", tensor, self._like)
                self._pending[value] = cast, shape
            else:
                self._known[value] = self._rows_of(value, tensor, shape)
            if value.op == Op.JOIN or not self._has_all_rows.isdisjoint(value.operands):
                self._has_all_rows.add(value)

    def result(self, value: Value) -> ir.Value:
        """Return a value as a tensor with all the rows, and one more axis."""
        return self._for_all_rows(value.whole())

    def _rows_of(self, value: Value, tensor: ir.Value, shape: Shape) -> Rows:
        return Rows(self._g, tensor, self._rank, shape, self._views[value])

    def _read(self, view: View, shape: Shape | None = None) -> ir.Value:
        g, value = self._g, view.value
        if value not in self._known and value in self._pending:
            make, made = self._pending.pop(value)
            self._known[value] = self._rows_of(value, make(), made)
        elif value not in self._known:
            assert value.op == Op.NUMBER, "an operand was neither given nor computed"
            number = g("Reshape", self._number(value.number), g.ints(*[1] * self._rank, 1))
            self._known[value] = self._rows_of(value, number, (1,))
        return self._known[value].read(view, shape or shape_of(view))

    def _number(self, number: float) -> ir.Value:
        return literal(self._g, number, self._like)

    @functools.cached_property
    def _all_rows(self) -> ir.Value:
        return joined(self._g, [self._g("Shape", self._rows, end=self._rank), self._g.ints(1)])

    def _for_all_rows(self, view: View) -> ir.Value:
        flat = self._read(view, (view.size,))
        return flat if view.value in self._has_all_rows else self._g("Expand", flat, self._all_rows)

    def _compute(self, value: Value) -> tuple[ir.Value, Shape]:
        """Return an instruction's result, and its shape for each row."""
        g, view = self._g, value.views[0]
        if value.op == Op.JOIN:
            return joined(g, list(map(self._for_all_rows, value.views))), (value.width,)
        if value.matrix:
            return self._multiply(view, value.matrix)
        if value.op in (Op.SUM, Op.MAX):
            return self._reduce(value.op, self._read(view)), shape_of(view._replace(inner=1))
        shape, views = shape_of(view), list(map(compact, value.views))
        shapes = [(each.outer, each.inner)[-len(shape) :] for each in views]
        first = (self._condition if value.op == Op.WHERE else self._read)(views[0], shapes[0])
        result = self._elementwise(value.op, first, *map(self._read, views[1:], shapes[1:]))
        is_whole = tuple(map(max, zip(*shapes, strict=True))) == shape
        return result if is_whole else g("Expand", result, g.ints(*shape)), shape

    def _condition(self, view: View, shape: Shape) -> ir.Value:
        if view.value in self._conditions and view.is_whole:
            return self._conditions[view.value].read(view, shape)
        return self._g("Cast", self._read(view, shape), to=int(ir.DataType.BOOL))

    def _elementwise(self, op: Op, *operands: ir.Value) -> ir.Value:
        g = self._g
        match op, operands:
            case Op.ERF, [a]:  # ONNX Runtime has no Erf in float64.
                return g("CastLike", g("Erf", g("Cast", a, to=int(ir.DataType.FLOAT))), self._like)
            case Op.SIGMOID_GRAD, [a, b]:
                return g("Mul", g("Mul", a, b), g("Sub", self._number(1.0), b))
            case Op.TANH_GRAD, [a, b]:
                return g("Mul", a, g("Sub", self._number(1.0), g("Mul", b, b)))
            case Op.MUL_ADD, [a, b, c]:
                return g("Add", g("Mul", a, b), c)
        return g(_OPERATORS[op], *operands)

    def _reduce(self, op: Op, x: ir.Value) -> ir.Value:
        g = self._g
        if op == Op.SUM:
            return g("ReduceSum", x, g.ints(-1))
        # ONNX Runtime's ReduceMax skips NaN. This sum is NaN where a line has one, and else 0.
        nan = g("ReduceSum", g("Min", g("Abs", x), self._number(0.0)), g.ints(-1))
        return g("Add", g("ReduceMax", x, g.ints(-1)), nan)

    def _multiply(self, view: View, matrix: Matrix) -> tuple[ir.Value, Shape]:
        g, rank, lines = self._g, self._rank, view.outer // matrix.blocks
        if matrix.blocks == 1:
            result = self._product(self._read(view), matrix)
            return result, shape_of(view._replace(inner=matrix.outputs))
        if lines > 1:
            blocks = self._read(view, (matrix.blocks, lines, matrix.inputs))
            return self._product(blocks, matrix), (matrix.blocks, lines, matrix.outputs)
        # With the blocks before the batch, each block is one product for all of its rows.
        order = [*range(rank - 1), rank, rank - 1, rank + 1]
        result = self._product(g("Transpose", self._read(view), perm=order), matrix)
        return g("Transpose", result, perm=order), (matrix.blocks, matrix.outputs)
