"""The kinds of tensor that a step has, and reading one kind as another."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.cell.errors import Refusal
from trtrnn.export.graph.lifting.integers import Condition, Integers, Linear, NotLinear, mapped
from trtrnn.export.graph.lifting.lowering import Fixed, Lowering, Rows
from trtrnn.export.graph.lifting.shapes import Dims


class Unread(NamedTuple):
    """A tensor into which a loop writes its outputs. A step may ask only for its shape."""

    dims: Dims


Tensor = Rows | Fixed | Unread | Integers

READS_OUTPUTS = "reads the outputs that it has collected"


class UsesBatchSize(Refusal):
    """A step is not the same at every batch size, or has a fixed axis as long as its batch."""

    def __init__(self) -> None:
        super().__init__("computes with the size of a dynamic axis")


class Tensors:
    """Maps a step's values to tensors, or to the reason why a program cannot compute them.

    `hoisted` gives an outer value for each of the step's own that is the same at every step.
    """

    def __init__(self, f: Lowering, hoisted: Mapping[ir.Value, ir.Value]) -> None:
        self.f, self._hoisted = f, hoisted
        self.known: dict[ir.Value, Tensor | Refusal] = {}

    def __getitem__(self, value: ir.Value) -> Tensor:
        if value not in self.known:
            outer, shapes = self.outer(value), self.f.scope.shapes
            return Fixed(outer, shapes.dims(outer, value), shapes.dtype(outer))
        if isinstance(found := self.known[value], Refusal):
            raise found
        return found

    def outer(self, value: ir.Value) -> ir.Value:
        return self._hoisted.get(value, value)

    def is_hoisted(self, node: ir.Node) -> bool:
        return all(value in self._hoisted for value in node.outputs)

    def operand(self, value: ir.Value) -> Rows | Fixed:
        """Read a value for the program's instructions."""
        tensor = self[value]
        if isinstance(tensor, Unread):
            raise Refusal(READS_OUTPUTS)
        return self.numbers(self.array(value)) if isinstance(tensor, np.ndarray) else tensor

    def rows(self, value: ir.Value) -> Rows:
        return Rows(self.f.elements(tensor := self.operand(value)), tensor.dtype)

    def numbers(self, array: NDArray[Any]) -> Rows:
        elements = mapped(lambda number: self.f.number(float(number)), array)
        return Rows(elements.astype(np.int64), ir.DataType.from_numpy(array.dtype))

    def integers(self, value: ir.Value) -> Integers:
        """Read a value as a function of the step's number, or raise `NotLinear`."""
        tensor = self[value]
        if isinstance(tensor, Fixed):
            return self.f.scope.integers(tensor.value)
        if not isinstance(tensor, np.ndarray):
            raise NotLinear
        return tensor

    def array(self, value: ir.Value) -> NDArray[Any]:
        """Read a value that is a constant at the batch size of this lowering, such as a shape."""
        tensor = self[value]
        if isinstance(tensor, Fixed) and (array := self.f.scope.array(tensor.value)) is not None:
            return array
        try:
            numbers = mapped(self._number, self.integers(value))
        except NotLinear:
            raise Refusal("chooses an index, a shape or a branch by a tensor's values") from None
        return numbers.astype(self.f.scope.shapes.dtype(self.outer(value)).numpy())

    def _number(self, item: Linear | Condition) -> int:
        parts = item.margins if isinstance(item, Condition) else [item]
        if any(part.stride for part in parts):
            raise Refusal("depends on the step's number, other than to read and write a frame")
        unknowns = [unknown for part in parts for unknown, _ in part.terms]
        if any(isinstance(unknown, ir.Value) for unknown in unknowns):
            raise NotLinear
        # Two batch sizes would not show on which side of a threshold any other lies.
        if unknowns and (isinstance(item, Condition) or not self.f.is_dynamic):
            raise UsesBatchSize
        if isinstance(item, Condition):
            return not item.margins
        return item.offset + self.f.batch * sum(factor for _, factor in item.terms)
