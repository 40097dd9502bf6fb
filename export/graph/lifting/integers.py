"""Integers that depend on the step's number or on a size, such as a loop's indices and its limit.

A tensor of them is a NumPy array of objects.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Integers = NDArray[Any]


class NotLinear(ArithmeticError):
    """An operation's result is neither a `Linear` nor a `Condition`."""


@dataclass(frozen=True)
class Linear:
    """The sum of `offset`, of `stride` times the step's number, and of multiples of unknowns."""

    offset: int = 0
    stride: int = 0
    terms: frozenset[tuple[Hashable, int]] = frozenset()

    @staticmethod
    def of(unknown: Hashable) -> "Linear":
        """Return a number as it is, and anything else as an unknown."""
        if isinstance(unknown, int):
            return Linear(unknown)
        return Linear(terms=frozenset([(unknown, 1)]))

    @property
    def is_constant(self) -> bool:
        return not (self.stride or self.terms)

    @property
    def start(self) -> "Linear":
        """The value at the first step."""
        return Linear(self.offset, 0, self.terms)

    def __add__(self, other: "Linear") -> "Linear":
        factors = Counter(dict(self.terms))
        factors.update(dict(other.terms))
        terms = frozenset(term for term in factors.items() if term[1])
        return Linear(self.offset + other.offset, self.stride + other.stride, terms)

    def __sub__(self, other: "Linear") -> "Linear":
        return self + other * Linear(-1)

    def __mul__(self, other: "Linear") -> "Linear":
        if not (self.is_constant or other.is_constant):
            raise NotLinear
        n, scaled = (self.offset, other) if self.is_constant else (other.offset, self)
        terms = frozenset((unknown, n * factor) for unknown, factor in scaled.terms if n)
        return Linear(n * scaled.offset, n * scaled.stride, terms)


ONE, STEP = Linear(1), Linear(stride=1)


@dataclass(frozen=True)
class Condition:
    """A boolean that is true while all its margins are above 0."""

    margins: frozenset[Linear] = frozenset()

    @staticmethod
    def of(margins: Iterable[Linear]) -> "Condition":
        return Condition(frozenset(m for m in margins if not (m.is_constant and m.offset > 0)))

    def negated(self) -> "Condition":
        if len(self.margins) > 1:
            raise NotLinear
        return Condition.of([ONE - next(iter(self.margins), ONE)])


# Each operator has the kind of its operands, and its result for one element of each.
_RULES: dict[str, tuple[type, Callable[..., Linear | Condition]]] = {
    "Add": (Linear, Linear.__add__),
    "Sub": (Linear, Linear.__sub__),
    "Mul": (Linear, Linear.__mul__),
    "Neg": (Linear, Linear().__sub__),
    "Less": (Linear, lambda a, b: Condition.of([b - a])),
    "Greater": (Linear, lambda a, b: Condition.of([a - b])),
    "LessOrEqual": (Linear, lambda a, b: Condition.of([b - a + ONE])),
    "GreaterOrEqual": (Linear, lambda a, b: Condition.of([a - b + ONE])),
    "And": (Condition, lambda a, b: Condition(a.margins | b.margins)),
    "Not": (Condition, Condition.negated),
}
ARITHMETIC = frozenset(_RULES)


def computed(op_type: str, *operands: Integers) -> Integers:
    kind, rule = _RULES[op_type]
    if not all(isinstance(item, kind) for operand in operands for item in operand.flat):
        raise NotLinear
    return mapped(rule, *operands)


def converted(cast: ir.Node, integers: Integers) -> Integers:
    """Apply a Cast. Exporters compare indices as floats, in which they are exact too."""
    to_bool = cast.attributes.get_int("to") == ir.DataType.BOOL
    if any(isinstance(item, Condition) != to_bool for item in integers.flat):
        raise NotLinear
    return integers


def from_array(array: NDArray[Any]) -> Integers:
    if array.dtype == bool:
        return mapped(lambda flag: Condition.of([Linear(int(flag))]), array)
    if not (np.isfinite(array).all() and (array == np.floor(array)).all()):
        raise NotLinear
    return mapped(lambda number: Linear(int(number)), array)


def mapped(function: Callable[..., object], *arrays: NDArray[Any]) -> Integers:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
