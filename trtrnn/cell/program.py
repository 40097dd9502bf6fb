"""A cell's program: straight-line code that takes one batch row through one step.

Every value is a flat vector. An instruction reads values through views, which slice, broadcast and
transpose them, and makes one new value.
"""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Op(IntEnum):
    """The instructions. Files store these numbers, so they never change."""

    INPUT = -2
    """A sequence, a state or a constant. This and NUMBER are values, but no instructions."""
    NUMBER = -1

    JOIN = 0
    """Copies its views one after another."""
    SUM = 1
    """This and MAX reduce each line of a view to one element."""
    MAX = 2
    PRODUCT = 3
    """Multiplies each line of a view by a matrix."""

    # The rest are elementwise. A comparison gives 1 or 0.
    EXP = 4
    LOG = 5
    SQRT = 6
    TANH = 7
    SIGMOID = 8
    ERF = 9
    SIN = 10
    COS = 11
    FLOOR = 12
    ABS = 13
    ADD = 14
    SUB = 15
    MUL = 16
    DIV = 17
    MAXIMUM = 18
    MINIMUM = 19
    LESS = 20
    LESS_EQUAL = 21
    EQUAL = 22
    SIGMOID_GRAD = 23
    """Computes a * b * (1 - b)."""
    TANH_GRAD = 24
    """Computes a * (1 - b * b)."""
    MUL_ADD = 25
    """Computes a * b + c."""
    WHERE = 26
    """Gives b where a is not 0, and c elsewhere."""

    @property
    def is_elementwise(self) -> bool:
        return self >= Op.EXP

    @property
    def arity(self) -> int:
        """The number of views that the instruction reads. A JOIN reads any number."""
        return 1 + (self >= Op.ADD) + (self >= Op.MUL_ADD)


class View(NamedTuple):
    """Part of a value, as `outer` lines of `inner` elements. A stride of 0 broadcasts."""

    value: "Value"
    offset: int
    outer: int
    inner: int
    outer_stride: int
    inner_stride: int

    @property
    def size(self) -> int:
        return self.outer * self.inner

    @property
    def is_contiguous(self) -> bool:
        return (self.inner == 1 or self.inner_stride == 1) and (
            self.outer == 1 or self.outer_stride == self.inner
        )

    @property
    def is_whole(self) -> bool:
        return self.is_contiguous and self.size == self.value.width

    def indices(self) -> NDArray[np.int64]:
        """Return the position of each element in the value, as (outer, inner)."""
        lines = self.offset + self.outer_stride * np.arange(self.outer)[:, None]
        return lines + self.inner_stride * np.arange(self.inner)


@dataclass(frozen=True, eq=False)
class Matrix:
    """The shape of a product's weights, which lie in memory as (blocks, outputs, inputs).

    If `transposed`, they lie as (blocks, inputs, outputs). The lines of the product's view are
    shared evenly among the blocks, in their order.
    """

    blocks: int
    inputs: int
    outputs: int
    transposed: bool = False

    @property
    def size(self) -> int:
        return self.blocks * self.inputs * self.outputs

    @property
    def shape(self) -> tuple[int, int, int]:
        if self.transposed:
            return self.blocks, self.inputs, self.outputs
        return self.blocks, self.outputs, self.inputs


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """An input, a number, or the result of an instruction."""

    op: Op
    width: int
    views: tuple[View, ...] = ()
    matrix: Matrix | None = None
    number: float = 0.0

    @property
    def operands(self) -> list["Value"]:
        return [view.value for view in self.views]

    def whole(self) -> View:
        return View(self, 0, 1, self.width, 0, 1)


def instruction(op: Op, *views: View, matrix: Matrix | None = None) -> Value:
    """Return the result of an instruction on these views."""
    if op == Op.JOIN:
        width = sum(view.size for view in views)
    elif op.is_elementwise:
        width = views[0].size
    else:
        width = views[0].outer * (matrix.outputs if matrix else 1)
    return Value(op, width, views, matrix)


def ancestors(results: Iterable[Value], given: Collection[Value] = ()) -> list[Value]:
    """Return the results and all that they depend on, operands first, stopping at `given`."""
    order: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(list(results))]
    while stack:
        value, is_ready = stack.pop()
        if value in order:
            continue
        if is_ready or value in given:
            order[value] = None
        else:
            stack += [(value, True), *((operand, False) for operand in reversed(value.operands))]
    return list(order)


@dataclass(frozen=True, eq=False)
class Program:
    """One step: from a frame of each sequence and the states, to outputs and the next states.

    Constants are the same at every step, and may differ between rows. A sequence may be any value,
    even another program's result: this program then takes it as given.
    """

    sequences: tuple[Value, ...]
    states: tuple[Value, ...]
    constants: tuple[Value, ...]
    matrices: tuple[Matrix, ...]
    next_states: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @functools.cached_property
    def inputs(self) -> frozenset[Value]:
        return frozenset((*self.sequences, *self.states, *self.constants))

    @functools.cached_property
    def values(self) -> list[Value]:
        """The values that the results depend on, operands first."""
        return ancestors((*self.next_states, *self.outputs), self.inputs)

    @functools.cached_property
    def instructions(self) -> list[Value]:
        return [value for value in self.values if value.views and value not in self.inputs]

    def pruned(self) -> "Program":
        """Return the program without the sequences, constants and matrices that it never reads.

        One sequence always stays, since it gives the length and the batch size.
        """
        read = {*self.values, *(value.matrix for value in self.instructions)}
        return Program(
            tuple(value for value in self.sequences if value in read) or self.sequences[:1],
            self.states,
            tuple(value for value in self.constants if value in read),
            tuple(matrix for matrix in self.matrices if matrix in read),
            self.next_states,
            self.outputs,
        )
