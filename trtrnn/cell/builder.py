"""Building a program from operations on whole batches.

A tensor is represented by an array of the same shape, whose entries name its elements: which
element of which value, and for which row of the batch. Reshaping, slicing and joining these arrays
adds no instruction. An operation is accepted if it does the same to each row, and mixes none.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from trtrnn.cell.errors import MixesRows, RowsDiffer
from trtrnn.cell.program import Matrix, Op, Value
from trtrnn.cell.values import Ids, Values, check_width

# An entry is `id * (batch + 1) + row`, where rows count from 1, and 0 means that all rows share the
# element. So the entry 0 is the number 0, and padding with zeros needs no rule of its own.
Elements = NDArray[np.int64]
_SHARED = 0


class Builder:
    def __init__(self, batch: int) -> None:
        self.batch, self.values = batch, Values()
        self._radix = batch + 1
        self._one = self.number(1)

    def per_row(self, value: Value) -> Elements:
        """Return the elements of a value that each row has, as (batch, width)."""
        return self.shared(value) + np.arange(1, self._radix)[:, None]

    def shared(self, value: Value) -> Elements:
        return self.values.ids(value) * self._radix

    def number(self, number: float) -> Elements:
        return self.shared(self.values.number(number)).reshape(())

    def value_of(self, elements: Elements) -> Value:
        """Return the value that a tensor's rows are, if its first axis is the batch."""
        ids, rows = np.divmod(elements.reshape(self.batch, -1), self._radix)
        if ((rows != _SHARED) & (rows != np.arange(1, self._radix)[:, None])).any():
            raise MixesRows
        return self.values.gathered(self._common(ids, rows))

    def shared_value_of(self, elements: Elements) -> Value:
        return self.values.gathered(elements.ravel() // self._radix)

    def owners(self, elements: Elements) -> list[Value]:
        return self.values.owners(elements // self._radix)

    def elementwise(self, op: Op, *operands: Elements) -> Elements:
        if op in (Op.MUL, Op.DIV) and (operands[1] == self._one).all():
            return np.broadcast_arrays(*operands)[0]
        if op == Op.WHERE and (not operands[0].any() or np.array_equal(operands[1], operands[2])):
            return np.broadcast_arrays(*operands)[2]
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        check_width(int(np.prod(shape)) // self.batch)
        # The gradients of slices are padded with zeros and added, which only joins them.
        if op == Op.ADD and not np.logical_and(*operands).any():
            return np.asarray(operands[0] + operands[1])
        lines = np.stack(np.broadcast_arrays(*map(_without_repeats, operands)), -1)
        result = self._apply(lines, lambda ids: self.values.elementwise(op, list(ids.T)))
        return np.broadcast_to(result[..., 0], shape)

    def reduce(self, op: Op, lines: Elements) -> Elements:
        """Reduce the last axis."""
        if lines.shape[-1] == 1:
            return lines[..., 0]
        result = self._apply(lines, lambda ids: self.values.instruction(op, self.values.view(ids)))
        return result[..., 0]

    def product(self, lines: Elements, matrix: Matrix) -> Elements:
        """Multiply (blocks, lines, inputs) by a matrix. Each block must have lines of every row."""

        def multiply(ids: Ids) -> Value:
            return self.values.instruction(Op.PRODUCT, self.values.view(ids, [1]), matrix=matrix)

        return self._apply(lines, multiply)

    def has_every_row(self, elements: Elements, *, along: int) -> bool:
        """Return whether a line along this axis has elements of the first row and of the last."""
        rows = elements % self._radix
        return bool(((rows == 1).any(along) & (rows == self.batch).any(along)).any())

    def first_row_of(self, lines: Elements) -> Elements:
        """Return one row's part of a last axis that runs over all rows, as shared elements.

        The gradient of what all rows share is a sum along such an axis.
        """
        ids, rows = np.divmod(lines, self._radix)
        order = np.argsort(self._completed(rows), -1, kind="stable")
        if lines.shape[-1] % self.batch:
            raise MixesRows
        by_row = np.take_along_axis(ids, order, -1).reshape(*lines.shape[:-1], self.batch, -1)
        if (by_row != by_row[..., :1, :]).any():
            raise MixesRows
        return np.asarray(by_row[..., 0, :] * self._radix)

    def merge_rows(self, ids: Ids) -> Ids:
        """Return one vector for (batch, count) shared elements that differ between the rows.

        They may still be equal, as after `bias.repeat(batch, 1)`. A subclass may know.
        """
        raise RowsDiffer

    def _apply(self, lines: Elements, make: Callable[[Ids], Value]) -> Elements:
        """Call `make` on one row's lines, and return its result for each line, on the last axis."""
        ids, rows = np.divmod(lines, self._radix)
        row = rows.max(-1, keepdims=True)
        if ((rows != row) & (rows != _SHARED)).any():
            raise MixesRows
        row = self._completed(row[..., 0]).ravel()
        groups, length = self.batch if row.any() else 1, lines.shape[-1]
        if row.any() and (np.bincount(row, minlength=self._radix)[1:] * groups != len(row)).any():
            raise MixesRows
        order = np.argsort(row, kind="stable")
        ids, rows = (each.reshape(-1, length)[order].reshape(groups, -1) for each in (ids, rows))
        value = make(self._common(ids, rows).reshape(-1, length))
        made = (self.per_row(value) if row.any() else self.shared(value)).reshape(len(row), -1)
        result = np.empty_like(made)
        result[order] = made
        return result.reshape(*lines.shape[:-1], -1)

    def _common(self, ids: Ids, rows: Ids) -> Ids:
        """Return the elements that each row has, given those of all as (batch, count)."""
        common: Ids = ids[0].copy()
        if (differs := (ids != common).any(0)).any():
            if rows[:, differs].any():
                raise MixesRows
            common[differs] = self.merge_rows(ids[:, differs])
        return common

    def _completed(self, rows: Ids) -> Ids:
        """Give shared elements the row of their neighbours, as for the zeros of a padded tensor."""
        is_known = rows != _SHARED
        if is_known.all() or not is_known.any():
            return rows
        axes = tuple(range(rows.ndim))
        for axis in axes:
            along: Ids = rows.max(axes[:axis] + axes[axis + 1 :], keepdims=True)
            if along.all() and ((rows == along) | ~is_known).all():
                return np.broadcast_to(along, rows.shape)
        raise MixesRows


def to_last_axis(elements: Elements, axes: Sequence[int]) -> Elements:
    """Merge these axes into one, which comes last."""
    moved = np.moveaxis(elements, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: moved.ndim - len(axes)], -1)


def _without_repeats(elements: Elements) -> Elements:
    """Shrink to size 1 the axes along which a tensor was expanded, so that no work is repeated."""
    for axis, size in enumerate(elements.shape):
        if size > 1 and (elements == (first := elements.take([0], axis))).all():
            elements = first
    return elements
