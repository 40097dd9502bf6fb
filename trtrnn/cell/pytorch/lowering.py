"""What each tensor of a traced step is to the program: a row's own, or shared by all rows.

A tensor that depends on a state or an input has a shadow: an array of the builder's elements, laid
out as the tensor's memory is. So views and writes in place need no rules. Any other tensor belongs
to `Weights`, and becomes a constant or a matrix when it first meets a row.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch import Tensor, fx

from trtrnn.cell.builder import Builder, Elements, to_last_axis
from trtrnn.cell.errors import RowsDiffer
from trtrnn.cell.program import Matrix, Op, Value
from trtrnn.cell.pytorch.fingerprints import fingerprints
from trtrnn.cell.pytorch.weights import Weights, key_of, storage_of
from trtrnn.cell.values import Ids, check_width

aten = torch.ops.aten

# Blocks up to this size are multiplied faster by elementwise instructions than by products.
_SMALL_BLOCK = 16


class Total(NamedTuple):
    """A gradient that is the sum of a value over all steps and rows."""

    value: Value
    shape: tuple[int, ...]


class OuterTotal(NamedTuple):
    """A matrix's gradient: such a sum of the outer products of two values, block by block."""

    left: Value
    right: Value
    shape: tuple[int, ...]
    """This is ([blocks,] left size, right size). The values may hold several lines of that."""


class Lowering(Builder):
    def __init__(self, batch: int, *, is_only_batch: bool, transposes: bool) -> None:
        super().__init__(batch)
        self.weights = Weights()
        self.constants: dict[Value, fx.Node] = {}
        self.row_constants: set[Value] = set()
        """The constants whose nodes are (batch, width)."""
        self.matrices: dict[Matrix, fx.Node] = {}
        self.totals: dict[fx.Node, Total | OuterTotal] = {}
        self.is_backward = False
        self._is_only_batch, self._transposes = is_only_batch, transposes
        self._multiplies_rows = False
        self._shadows: dict[int, Elements] = {}
        self._operands: dict[Hashable, Any] = {}

    def add_input(self, tensor: Tensor) -> Value:
        """Declare a (batch, ...) tensor to be an input of the program."""
        value = self.values.input(math.prod(tensor.shape[1:]))
        self.write(tensor, self.per_row(value).reshape(tensor.shape))
        return value

    def has_rows(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._shadows

    def elements(self, operand: Any) -> Elements:
        """Return the elements of a tensor or a number. Elements are returned as they are."""
        if not isinstance(operand, Tensor):
            return np.asarray(operand) if hasattr(operand, "shape") else self.number(operand)
        if self.has_rows(operand):
            return self._shadow(operand).copy()
        if not self.weights.is_computed(operand):
            first = operand.flatten()[:1]
            if (operand == first).all():
                return np.broadcast_to(self.number(float(first.sum())), operand.shape)
        distinct = operand
        for axis, stride in enumerate(operand.stride()):
            if stride == 0 and operand.shape[axis] > 1:
                distinct = self.weights.call(aten.slice.Tensor, distinct, axis, 0, 1)
        shared = self.shared(self._constant(distinct)).reshape(distinct.shape)
        return np.broadcast_to(shared, operand.shape)

    def __call__(self, op: Op, *operands: Any) -> Elements:
        """Apply an elementwise instruction to tensors, numbers or elements."""
        return self.elementwise(op, *map(self.elements, operands))

    def write(self, tensor: Tensor, elements: Elements) -> None:
        """Record that a new tensor, or a view of one with rows, now holds these elements."""
        check_width(tensor.numel() // self.batch)
        if not self.has_rows(tensor):
            self._shadows[storage_of(tensor)] = np.zeros(_storage_size(tensor), np.int64)
        self._shadow(tensor)[...] = elements

    def give_rows_to(self, tensor: Tensor) -> None:
        """Prepare any tensor for `write`, which keeps the rest of its memory as it is."""
        self.weights.check_writable(tensor)
        if not self.has_rows(tensor):
            size = _storage_size(tensor)
            whole = self.weights.call(aten.as_strided.default, tensor, (size,), (1,), 0)
            self._shadows[storage_of(tensor)] = self.elements(whole).copy()

    def sum(self, terms: Tensor | Elements, axes: Sequence[int], result: Tensor) -> Elements | None:
        """Return the sums along these axes, or None if `result` has become a total instead."""
        lines = to_last_axis(self.elements(terms), axes)
        if not (self.is_backward and self.batch > 1 and self._crosses_rows(lines)):
            return self.reduce(Op.SUM, lines).reshape(result.shape)
        value = self.shared_value_of(self.reduce(Op.SUM, self.first_row_of(lines)))
        self._add_total(result, Total(value, result.shape))
        return None

    def matmul(self, a: Tensor, b: Tensor, result: Tensor) -> Elements | None:
        """Return the product of two matrices or two batches of them, or None as `sum` does."""
        if is_plain := a.dim() == 2:
            a, b = (self._view(aten.unsqueeze.default, x, 0) for x in (a, b))
        if not self.has_rows(b) and self._is_product(lines := self.elements(a), b):
            return self.product(lines, self._matrix(b)).reshape(result.shape)
        b = self._view(aten.transpose.int, b, 1, 2)
        if not self.has_rows(a):
            weight = self._view(aten.transpose.int, a, 1, 2)
            if self._is_product(lines := self.elements(b), weight):
                product = self.product(lines, self._matrix(weight))
                return product.swapaxes(1, 2).reshape(result.shape)
        left, right = self.elements(a), self.elements(b)
        have_rows = self.has_rows(a) and self.has_rows(b)
        # With one row, only the kind of product tells that it is a weight's gradient, and then only
        # if the step has no product of that kind.
        self._multiplies_rows |= is_plain and have_rows and not self.is_backward
        is_gradient = is_plain and not self._multiplies_rows
        sums_rows = is_gradient if self.batch == 1 else self._crosses_rows(left)
        if self.is_backward and sums_rows and have_rows:
            first, second = (self.first_row_of(x).transpose(2, 0, 1) for x in (left, right))
            values = self.shared_value_of(first), self.shared_value_of(second)
            self._add_total(result, OuterTotal(*values, result.shape))
            return None
        return self.sum(self.elementwise(Op.MUL, left[:, :, None], right[:, None]), [3], result)

    def merge_rows(self, ids: Ids) -> Ids:
        """Accept a constant that was repeated for each row, or one for this batch size alone."""
        value = self.values.owner(int(ids[0, 0]))
        positions = torch.from_numpy(ids - self.values.ids(value)[0])
        if value not in self.constants or positions.min() < 0 or positions.max() >= value.width:
            raise RowsDiffer
        node = self.constants[value]
        tensor, hashes = node.meta["val"], fingerprints(self.weights, [node])[0].take(positions)
        if (hashes == hashes[0]).all():
            one_copy = self.weights.call(aten.take.default, tensor, positions[0])
            return self.values.ids(self._constant(one_copy))
        if not self._is_only_batch or self.weights.has_gradient(node):
            raise RowsDiffer
        rows = self.values.input(ids.shape[1])
        self.constants[rows] = self._operand(
            self.weights.call(aten.take.default, tensor, positions)
        )
        self.row_constants.add(rows)
        return self.values.ids(rows)

    def _shadow(self, tensor: Tensor) -> Elements:
        memory = self._shadows[storage_of(tensor)]
        if tensor.numel() == 0:
            return np.empty(tensor.shape, np.int64)
        strides = [stride * memory.itemsize for stride in tensor.stride()]
        return as_strided(memory[tensor.storage_offset() :], tensor.shape, strides)

    def _view(self, func: Any, tensor: Tensor, *args: Any) -> Any:
        return (
            func(tensor, *args) if self.has_rows(tensor) else self.weights.call(func, tensor, *args)
        )

    def _crosses_rows(self, lines: Elements) -> bool:
        return self.has_every_row(lines, along=-1)

    def _is_product(self, lines: Elements, weight: Tensor) -> bool:
        blocks, inputs, outputs = weight.shape
        is_small = min(inputs, outputs) == 1 or (blocks > 1 and inputs * outputs <= _SMALL_BLOCK)
        if is_small or (self.batch > 1 and self._crosses_rows(lines)):
            return False
        return self.has_every_row(lines[0].ravel(), along=0)

    def _constant(self, tensor: Tensor) -> Value:
        is_computed = self.weights.is_computed(tensor)
        key = key_of(tensor) if is_computed else tensor.detach().double().numpy().tobytes()
        if key not in self._operands:
            self._operands[key] = value = self.values.input(tensor.numel())
            self.constants[value] = self._operand(tensor)
        constant: Value = self._operands[key]
        return constant

    def _matrix(self, weight: Tensor) -> Matrix:
        """Return the matrix of (blocks, inputs, outputs) weights, in their layout if possible."""
        key = Matrix, key_of(weight)
        if key not in self._operands or not self.weights.is_computed(weight):
            blocks, inputs, outputs = weight.shape
            transposed = self._transposes and weight.stride(2) < weight.stride(1)
            if not transposed:
                weight = self.weights.call(aten.transpose.int, weight, 1, 2)
            self._operands[key] = made = Matrix(blocks, inputs, outputs, transposed)
            self.matrices[made] = self._operand(weight)
        matrix: Matrix = self._operands[key]
        return matrix

    def _operand(self, tensor: Tensor) -> fx.Node:
        """Return a node that has the tensor's elements in their order, in any shape."""
        if self.weights.is_computed(tensor):
            self.weights.freeze(tensor)
        owner = self.weights.contiguous_owner(tensor) if tensor.is_contiguous() else None
        return owner or self.weights.node_of(tensor)

    def _add_total(self, result: Tensor, total: Total | OuterTotal) -> None:
        self.totals[self.weights.add_input(result, "total", writable=True)] = total


def _storage_size(tensor: Tensor) -> int:
    return int(tensor.untyped_storage().nbytes()) // tensor.element_size()
