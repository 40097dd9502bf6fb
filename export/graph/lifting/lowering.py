"""What each tensor of a step is to its program: a row's own, a constant, or a matrix."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.cell.builder import Builder, Elements
from trtrnn.cell.encoding import Words, encode
from trtrnn.cell.errors import MixesRows, Refusal
from trtrnn.cell.program import Matrix, Op, Program, Value, ancestors
from trtrnn.cell.values import Ids
from trtrnn.export.graph.cell_nodes import RECURRENCE
from trtrnn.export.graph.lifting.scope import Scope
from trtrnn.export.graph.lifting.shapes import Dims, Size
from trtrnn.export.graph.queries import is_zeros
from trtrnn.native import core


@dataclass(frozen=True, eq=False)
class Rows:
    """A tensor that the program computes."""

    elements: Elements
    dtype: ir.DataType


class Fixed(NamedTuple):
    """A tensor that is the same at every step, and comes from outside the recurrence."""

    value: ir.Value
    dims: Dims
    dtype: ir.DataType


class Layout(NamedTuple):
    """How a tensor holds the rows of a program's value."""

    shape: tuple[int, ...]
    """The shape without the batch."""
    batch_axis: int | None
    """This is None if all rows share the tensor, or if there is only one."""
    dtype: ir.DataType

    @property
    def rank(self) -> int:
        return len(self.shape) + (self.batch_axis is not None)

    @property
    def leading_ones(self) -> tuple[int, ...]:
        """The axes before the batch if they all have size 1, so that no copy need move it."""
        axes = tuple(range(self.batch_axis or 0))
        return axes if all(self.shape[axis] == 1 for axis in axes) else ()

    def squeezed(self) -> "Layout":
        count = len(self.leading_ones)
        return Layout(self.shape[count:], 0, self.dtype) if count else self


class Lowering(Builder):
    """Builds a step's program, and notes where in the graph its operands come from."""

    program: Program
    words: Words
    outputs: list[Layout]

    def __init__(self, scope: Scope, batch: int, *, is_dynamic: bool) -> None:
        super().__init__(batch)
        self.scope, self.is_dynamic = scope, is_dynamic
        self.frames: dict[Value, tuple[Hashable, Layout]] = {}
        self.states: dict[Value, tuple[ir.Value | None, Layout]] = {}
        self.constants: dict[Value, tuple[ir.Value, Layout]] = {}
        self.matrices: dict[Matrix, Fixed] = {}
        self.squeezes_batch = False
        """This says that a Squeeze would take the batch too, if it were 1."""
        self.batch_axes: dict[str, Size] = {}
        """The axes of the graph's inputs that serve as the batch, by their names in the file."""
        self._dynamic: list[Size] = []
        self._inputs: dict[Hashable, Elements] = {}

    def __call__(self, op: Op, *operands: Any) -> Elements:
        """Apply an elementwise instruction to tensors, numbers or elements."""
        return self.elementwise(op, *map(self.elements, operands))

    def shape(self, dims: Dims) -> tuple[int, ...]:
        return tuple(size if isinstance(size, int) else self.batch for size in dims)

    def frame(self, key: Hashable, dims: Dims, dtype: ir.DataType) -> Rows:
        """Return a step's part of the sequence that the caller knows by this key."""
        if (Rows, key) not in self._inputs:
            self._inputs[Rows, key] = self._input(self.frames, key, self._layout(dims, dtype))
        return Rows(self._inputs[Rows, key], dtype)

    def state(self, initial: ir.Value | None, dims: Dims, dtype: ir.DataType) -> Rows:
        """Add a state. One with no initial value starts as zeros."""
        layout = self._layout(dims, dtype)
        if not (dtype.is_floating_point() or dtype == ir.DataType.BOOL):
            raise Refusal(f"carries a state of type {dtype.name.lower()}")
        if layout.batch_axis is None and self.batch > 1:
            raise Refusal("carries a state that all rows of the batch share")
        return Rows(self._input(self.states, initial, layout), dtype)

    def elements(self, x: Rows | Fixed | Elements | float) -> Elements:
        if isinstance(x, Rows):
            return x.elements
        if not isinstance(x, Fixed):
            return self.number(x) if isinstance(x, int | float) else np.asarray(x)
        if (number := self.number_in(x)) is not None:
            return np.broadcast_to(self.number(number), self.shape(x.dims))
        if x.value not in self._inputs:
            layout = self._layout(x.dims, x.dtype, may_be_weight=True)
            self._inputs[x.value] = self._input(self.constants, x.value, layout)
        return self._inputs[x.value]

    def number_in(self, x: Fixed) -> float | None:
        """Return the number that all elements are, if there is one."""
        array = self.scope.array(x.value)
        if array is None:
            return 0.0 if is_zeros(x.value) else None
        return float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None

    def multiply(self, lines: Elements, weight: Fixed) -> Elements:
        """Multiply (blocks, lines, inputs) by a weight of (blocks, outputs, inputs).

        The input's half of a product with [x, h] gets its own matrix, so that it leaves the loop.
        """
        blocks, outputs, inputs = self.shape(weight.dims)
        total = self.number(0)
        for start, stop in self._halves(lines[0, 0]):
            part = weight.value
            if stop - start < inputs:
                part = self.scope("Slice", part, (start,), (stop,), (2,))
            matrix = next((m for m, known in self.matrices.items() if known.value is part), None)
            matrix = matrix or Matrix(blocks, stop - start, outputs)
            self.matrices[matrix] = Fixed(part, matrix.shape, weight.dtype)
            total = self(Op.ADD, total, self.product(lines[..., start:stop], matrix))
        return total

    def finish(self, next_states: Sequence[Rows], outputs: Sequence[Rows]) -> None:
        """Make the program, given the next value of each state and the step's other results."""
        if not self.states:
            raise Refusal("carries no state, and so is no recurrence")
        updates = []
        for (_, layout), update in zip(self.states.values(), next_states, strict=True):
            if (update.elements.shape, update.dtype) != (self._shape_of(layout), layout.dtype):
                raise Refusal("changes the shape or the type of a state")
            updates.append(self._value(update.elements, layout.batch_axis))
        results = list(map(self._output, outputs))
        self.outputs = [layout for _, layout in results]
        values = tuple(value for value, _ in results) or (self.values.number(0),)
        inputs = tuple(self.frames), tuple(self.states), tuple(self.constants)
        self.program = Program(*inputs, tuple(self.matrices), tuple(updates), values).pruned()
        self.words = encode(self.program)
        try:
            core().nodes[RECURRENCE].rules((self.words, 0))
        except ValueError as error:
            raise Refusal(f"needs a program that the kernels refuse: {error}") from error

    def find_batch_axes(self) -> None:
        starts = [
            Size("", initial, layout.batch_axis)
            for initial, layout in self.states.values()
            if initial and layout.batch_axis is not None
        ]
        self.batch_axes = self.scope.shapes.input_axes([*self._dynamic, *starts])

    def signature(self) -> object:
        """Return all that the node and its operands are made from."""
        operands: dict[Any, object] = {**self.frames, **self.states, **self.constants}
        program = self.program
        inputs = [operands[v] for v in (*program.sequences, *program.states, *program.constants)]
        return self.words, inputs, [self.matrices[m] for m in program.matrices], self.outputs

    def merge_rows(self, ids: Ids) -> Ids:
        raise MixesRows

    def _layout(self, dims: Dims, dtype: ir.DataType, *, may_be_weight: bool = False) -> Layout:
        axes = [axis for axis, size in enumerate(dims) if not isinstance(size, int)]
        if len(axes) > self.is_dynamic:
            raise Refusal("reads a tensor that has a dynamic axis besides the batch")
        if not self.is_dynamic:
            # A vector of weights is as long as the batch only by chance.
            candidates = dims[: 1 if self.batch == 1 else -1 if may_be_weight else None]
            axes = [axis for axis, size in enumerate(candidates) if size == self.batch][:1]
        shape = self.shape(tuple(size for axis, size in enumerate(dims) if axis not in axes))
        if 0 in shape:
            raise Refusal("reads an empty tensor")
        self._dynamic += [size for size in dims if isinstance(size, Size)]
        return Layout(shape, axes[0] if axes else None, dtype)

    def _input(self, kind: dict[Value, Any], source: object, layout: Layout) -> Elements:
        kind[value := self.values.input(math.prod(layout.shape))] = source, layout
        if layout.batch_axis is None:
            own = self.per_row(value) if self.batch == 1 else self.shared(value)
            return own.reshape(layout.shape)
        return np.moveaxis(self.per_row(value).reshape(-1, *layout.shape), 0, layout.batch_axis)

    def _shape_of(self, layout: Layout) -> tuple[int, ...]:
        shape, axis = layout.shape, layout.batch_axis
        return shape if axis is None else (*shape[:axis], self.batch, *shape[axis:])

    def _value(self, elements: Elements, batch_axis: int | None) -> Value:
        return self.value_of(np.moveaxis(elements, batch_axis, 0) if batch_axis else elements)

    def _output(self, output: Rows) -> tuple[Value, Layout]:
        shape = output.elements.shape
        if output.dtype.is_integer():
            raise Refusal("has an output of integers, which programs lack")
        if self.batch == 1:
            layout = self._layout(shape, output.dtype)
            return self._value(output.elements, None), layout
        for axis in (axis for axis, size in enumerate(shape) if size == self.batch):
            try:
                value = self._value(output.elements, axis)
            except MixesRows:
                continue
            return value, Layout((*shape[:axis], *shape[axis + 1 :]), axis, output.dtype)
        raise Refusal("has an output with no axis for the rows of the batch")

    def _halves(self, line: NDArray[np.int64]) -> list[tuple[int, int]]:
        """Cut a line in two, if its elements on only one side depend on a state."""
        owners = self.owners(line)
        stateful = [v for v in owners if not self.states.keys().isdisjoint(ancestors([v]))]
        if 0 < len(stateful) < len(owners):
            ids = np.concatenate([self.values.ids(value) for value in stateful])
            cuts = np.flatnonzero(np.diff(np.isin(line // self._radix, ids))) + 1
            if len(cuts) == 1:
                return [(0, int(cuts[0])), (int(cuts[0]), len(line))]
        return [(0, len(line))]
