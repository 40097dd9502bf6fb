"""The number of a step, which remembers how it follows from the loop's counter."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trtrnn.cell.pytorch.user_code import current_line

Size = Any  # This is an int, or a torch.SymInt while an exporter traces.
INTEGERS = int, torch.SymInt


class Uses:
    """What one step of a loop did that holds for its number alone."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.is_first_special = False
        self.refusal: str | None = None
        """The first reason why this step cannot stand for the others."""

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or f"{reason} (at {current_line()})"


class StepNumber:
    """Acts as the int `start + stride * step`. A use that only holds for this step is reported."""

    __slots__ = ("start", "stride", "uses")

    def __init__(self, start: Size, stride: int, uses: Uses) -> None:
        self.start, self.stride, self.uses = start, stride, uses

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int  # This serves `isinstance(t, int)`.

    @property
    def value(self) -> Size:
        return self.at(self.uses.step)

    def at(self, step: Size) -> Size:
        return self.start + self.stride * step

    def __add__(self, other: Any) -> Any:
        if type(other) is StepNumber:
            start, stride = self.start + other.start, self.stride + other.stride
            return StepNumber(start, stride, self.uses) if stride else start
        if isinstance(other, INTEGERS):
            return StepNumber(self.start + other, self.stride, self.uses)
        return self._computed(operator.add, other)

    def __mul__(self, other: Any) -> Any:
        if type(other) is int:
            return StepNumber(self.start * other, self.stride * other, self.uses) if other else 0
        return self._computed(operator.mul, other)

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other if isinstance(other, INTEGERS) else self._computed(operator.sub, other)

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __bool__(self) -> bool:
        return bool(self._compared(operator.ne, 0))

    __radd__, __rmul__ = __add__, __mul__

    def _computed(self, function: Callable[..., Any], other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        self.uses.refuse("computes with the step's number in Python")
        return function(self.value, plain(other))

    def _compared(self, function: Callable[..., Any], other: Any) -> Any:
        """Compare with a number. The answer may differ at the first step, and at no other."""
        if not isinstance(other, INTEGERS):
            is_number = isinstance(other, float | Tensor)
            return self._computed(function, other) if is_number else NotImplemented
        if type(gap := self - other) is not StepNumber:
            return function(gap, 0)
        first, second = (bool(function(gap.at(step), 0)) for step in (0, 1))
        ever_ties = bool(gap.at(1) * gap.stride <= 0)
        if second != function(gap.stride, 0) or (function in _EQUALITIES and ever_ties):
            self.uses.refuse("branches on the step's number")
        self.uses.is_first_special |= first != second and self.uses.step == 0
        return bool(function(gap.value, 0))

    def __getattr__(self, name: str) -> Any:
        found = getattr(0, name)  # Libraries look for attributes that an int lacks.
        self.uses.refuse("computes with the step's number in Python")
        return getattr(int(self.value), name, found)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return func(*plain(args), **plain(kwargs or {}))


def plain(tree: Any) -> Any:
    """Return arguments with an int for each step number in them."""
    kind = type(tree)
    if kind is StepNumber:
        return tree.value
    if kind is slice:
        return slice(*plain((tree.start, tree.stop, tree.step)))
    if kind is dict:
        return {key: plain(item) for key, item in tree.items()}
    return kind(map(plain, tree)) if kind in (tuple, list) else tree


def _comparison(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self._compared(function, other)


def _escape(name: str, reason: str) -> Callable[..., Any]:
    def method(self: StepNumber, *others: Any) -> Any:
        if any(isinstance(other, Tensor) for other in others):
            return NotImplemented
        self.uses.refuse(reason)
        number = int(self.value)
        is_mixed = any(isinstance(other, float) for other in others)
        return getattr(float(number) if is_mixed else number, name)(*plain(others))

    return method


LOOKS_UP = "looks something up by the step's number"
_EQUALITIES = operator.eq, operator.ne
_ARITHMETIC = (
    "mod",
    "floordiv",
    "truediv",
    "divmod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_CONVERSIONS = ("int", "float", "abs", "pos", "invert", "round", "trunc", "floor", "ceil")

for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(StepNumber, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("index", "hash", "format", "repr", "str"):
    setattr(StepNumber, f"__{_name}__", _escape(f"__{_name}__", LOOKS_UP))
for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), *_CONVERSIONS):
    _reason = "branches on the step's number, or computes with it in Python"
    setattr(StepNumber, f"__{_name}__", _escape(f"__{_name}__", _reason))
