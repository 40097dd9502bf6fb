"""Functions that programs have no instruction for, in terms of those that they have."""

import math
from collections.abc import Callable
from typing import Any

from trtrnn.cell.builder import Elements
from trtrnn.cell.program import Op

Apply = Callable[..., Elements]
"""Applies an elementwise instruction to elements, numbers, or the caller's own kind of tensor."""

# Whole exponents up to this size are multiplied out, which is faster and keeps the base's sign.
_LARGEST_MULTIPLIED_POWER = 16


def negative(f: Apply, x: Any) -> Elements:
    return f(Op.MUL, x, -1)


def clamp(f: Apply, x: Any, low: Any = None, high: Any = None) -> Elements:
    x = f(Op.MUL, x, 1) if low is None else f(Op.MAXIMUM, x, low)
    return x if high is None else f(Op.MINIMUM, x, high)


def trunc(f: Apply, x: Any) -> Elements:
    whole = f(Op.FLOOR, f(Op.ABS, x))
    return f(Op.WHERE, f(Op.LESS, x, 0), negative(f, whole), whole)


def round_to_even(f: Apply, x: Any) -> Elements:
    rest = f(Op.SUB, x, low := f(Op.FLOOR, x))
    is_odd = f(Op.LESS, f(Op.FLOOR, half := f(Op.MUL, low, 0.5)), half)
    return f(Op.ADD, low, f(Op.WHERE, f(Op.EQUAL, rest, 0.5), is_odd, f(Op.LESS, 0.5, rest)))


def power(f: Apply, x: Any, y: Any) -> Elements:
    if isinstance(y, int | float) and abs(y) <= _LARGEST_MULTIPLIED_POWER and (2 * y) % 1 == 0:
        if y < 0:
            return f(Op.DIV, 1, power(f, x, -y))
        if y in (0, 0.5, 1):
            return f(Op.SQRT, x) if y == 0.5 else f(Op.MUL, x, 1) if y else f(Op.WHERE, x, 1, 1)
        return f(Op.MUL, power(f, x, half := y // 2 or 1), power(f, x, y - half))
    if isinstance(x, int | float) and x > 0:
        return f(Op.EXP, f(Op.MUL, y, math.log(x)))
    size = f(Op.EXP, f(Op.MUL, y, f(Op.LOG, f(Op.ABS, x))))
    # A negative base gives NaN, unless the exponent is whole.
    parity = f(Op.SUB, y, f(Op.MUL, f(Op.FLOOR, f(Op.MUL, y, 0.5)), 2))
    sign = f(Op.WHERE, parity, f(Op.WHERE, f(Op.EQUAL, parity, 1), -1, math.nan), 1)
    return f(Op.WHERE, y, f(Op.MUL, size, f(Op.WHERE, f(Op.LESS, x, 0), sign, 1)), 1)


def log1p(f: Apply, x: Any) -> Elements:
    """Correct log(1 + x) for the rounding of the sum, where x is small enough for it to matter."""
    plain = f(Op.LOG, total := f(Op.ADD, x, 1))
    error = f(Op.DIV, f(Op.SUB, f(Op.SUB, total, 1), x), total)
    return f(Op.WHERE, f(Op.LESS, f(Op.ABS, x), 0.5), f(Op.SUB, plain, error), plain)


def softplus(f: Apply, x: Any) -> Elements:
    return f(Op.ADD, clamp(f, x, 0), log1p(f, f(Op.EXP, negative(f, f(Op.ABS, x)))))
