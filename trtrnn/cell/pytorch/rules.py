"""How ATen's operators become instructions. Any operator not named here is decomposed by PyTorch.

The tables are keyed by name, which serves all overloads and the operators of `torch.ops.prims`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trtrnn.cell.builder import Elements, to_last_axis
from trtrnn.cell.errors import Refusal
from trtrnn.cell.formulas import clamp, log1p, negative, power, round_to_even, trunc
from trtrnn.cell.program import Op
from trtrnn.cell.pytorch.lowering import Lowering


def _is(op: Op) -> Callable[..., Elements]:
    return lambda f, *operands: f(op, *operands)


def _same(f: Lowering, x: Tensor, *_: Any, **__: Any) -> Elements:
    return f.elements(x)


def _not(f: Lowering, x: Any) -> Elements:
    return f(Op.EQUAL, x, 0)


def _truth(f: Lowering, x: Any) -> Elements:
    return f.elements(x) if getattr(x, "dtype", None) is torch.bool else f(Op.WHERE, x, 1, 0)


def _logical(op: Op) -> Callable[..., Elements]:
    return lambda f, a, b: f(op, _truth(f, a), _truth(f, b))


def _round(f: Lowering, x: Any, decimals: int = 0) -> Elements:
    return f(Op.DIV, round_to_even(f, f(Op.MUL, x, 10.0**decimals)), 10.0**decimals)


def _divide(f: Lowering, a: Any, b: Any, rounding_mode: str | None = None) -> Elements:
    ratio = f(Op.DIV, a, b)
    if rounding_mode is None:
        return ratio
    return f(Op.FLOOR, ratio) if rounding_mode == "floor" else trunc(f, ratio)


def _remainder(mode: str) -> Callable[..., Elements]:
    return lambda f, a, b: f(Op.SUB, a, f(Op.MUL, _divide(f, a, b, mode), b))


def _expm1(f: Lowering, x: Any) -> Elements:
    return f(Op.MUL, f(Op.TANH, f(Op.MUL, x, 0.5)), f(Op.ADD, f(Op.EXP, x), 1))


def _cosh(f: Lowering, x: Any) -> Elements:
    return f(Op.MUL, f(Op.ADD, f(Op.EXP, x), f(Op.EXP, negative(f, x))), 0.5)


def _atan(f: Lowering, x: Any) -> Elements:
    """Add the sine of the remaining angle, which cubes the error. Four terms reach float64's."""
    x = _clamp(f, x, -1e18, 1e18)
    cosine = power(f, f(Op.ADD, f(Op.MUL, x, x), 1), -0.5)
    angle = sine = f(Op.MUL, x, cosine)
    for _ in range(3):
        rest = f(Op.SUB, f(Op.MUL, sine, f(Op.COS, angle)), f(Op.MUL, cosine, f(Op.SIN, angle)))
        angle = f(Op.ADD, angle, rest)
    return angle


def _clamp(f: Lowering, x: Any, min: Any = None, max: Any = None) -> Elements:
    return clamp(f, x, min, max)


def converted(f: Lowering, x: Any, dtype: torch.dtype | None = None, **_: Any) -> Elements:
    """Convert a tensor. A program keeps all floating-point types at its own precision."""
    if dtype is torch.bool:
        return _truth(f, x)
    drops_fraction = dtype and not dtype.is_floating_point and x.is_floating_point()
    return trunc(f, x) if drops_fraction else f.elements(x)


# These take the lowering and the operator's arguments, and return the result's elements.
ELEMENTWISE: dict[str, Callable[..., Elements]] = {
    **{
        op.name.lower(): _is(op)
        for op in Op
        if Op.EXP <= op <= Op.ABS or op in (Op.MUL, Op.MAXIMUM, Op.MINIMUM, Op.WHERE)
    },
    **dict.fromkeys(["clone", "alias_copy", "lift_fresh_copy"], _same),
    **dict.fromkeys(["_to_copy", "convert_element_type"], converted),
    **dict.fromkeys(["sign", "sgn"], lambda f, x: f(Op.SUB, f(Op.LESS, 0, x), f(Op.LESS, x, 0))),
    "add": lambda f, a, b, alpha=1: f(Op.ADD, a, f(Op.MUL, b, alpha)),
    "sub": lambda f, a, b, alpha=1: f(Op.SUB, a, f(Op.MUL, b, alpha)),
    "rsub": lambda f, a, b, alpha=1: f(Op.SUB, b, f(Op.MUL, a, alpha)),
    "div": _divide,
    "floor_divide": lambda f, a, b: _divide(f, a, b, "floor"),
    "remainder": _remainder("floor"),
    "fmod": _remainder("trunc"),
    "neg": negative,
    "reciprocal": lambda f, x: f(Op.DIV, 1, x),
    "rsqrt": lambda f, x: power(f, x, -0.5),
    "pow": power,
    "exp2": lambda f, x: power(f, 2, x),
    "expm1": _expm1,
    "log1p": log1p,
    "log2": lambda f, x: f(Op.DIV, f(Op.LOG, x), math.log(2)),
    "log10": lambda f, x: f(Op.DIV, f(Op.LOG, x), math.log(10)),
    "tan": lambda f, x: f(Op.DIV, f(Op.SIN, x), f(Op.COS, x)),
    "atan": _atan,
    "atanh": lambda f, x: f(Op.MUL, f(Op.SUB, log1p(f, x), log1p(f, negative(f, x))), 0.5),
    "cosh": _cosh,
    "sinh": lambda f, x: f(Op.MUL, f(Op.TANH, x), _cosh(f, x)),
    "erfc": lambda f, x: f(Op.SUB, 1, f(Op.ERF, x)),
    "ceil": lambda f, x: negative(f, f(Op.FLOOR, negative(f, x))),
    "trunc": trunc,
    "round": _round,
    "relu": lambda f, x: _clamp(f, x, 0),
    **dict.fromkeys(["clamp", "clamp_min"], _clamp),
    "hardtanh": lambda f, x, low=-1, high=1: _clamp(f, x, low, high),
    "clamp_max": lambda f, x, high: _clamp(f, x, None, high),
    "masked_fill": lambda f, x, mask, value: f(Op.WHERE, mask, value, x),
    "lt": _is(Op.LESS),
    "le": _is(Op.LESS_EQUAL),
    "eq": _is(Op.EQUAL),
    "gt": lambda f, a, b: f(Op.LESS, b, a),
    "ge": lambda f, a, b: f(Op.LESS_EQUAL, b, a),
    "ne": lambda f, a, b: _not(f, f(Op.EQUAL, a, b)),
    "isnan": lambda f, x: _not(f, f(Op.EQUAL, x, x)),
    "logical_not": _not,
    "logical_and": _logical(Op.MUL),
    "logical_or": _logical(Op.MAXIMUM),
    "logical_xor": lambda f, a, b: f(Op.ABS, _logical(Op.SUB)(f, a, b)),
    "sigmoid_backward": _is(Op.SIGMOID_GRAD),
    "tanh_backward": _is(Op.TANH_GRAD),
    "copy": lambda f, target, source, *_: converted(f, source, target.dtype),
    "fill": lambda f, _, value: f.elements(value),
    "zero": lambda f, _: f.number(0),
}

# On booleans these are the operators that they map to. On integers the bitwise ones have no rule.
ON_BOOLEANS = {
    **{f"bitwise_{name}": f"logical_{name}" for name in ("not", "and", "or", "xor")},
    "add": "logical_or",
}


def _axes(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.dim()))


def _sum(f: Lowering, result: Tensor, x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Any:
    return f.sum(x, _axes(x, dim), result)


def _amax(f: Lowering, result: Tensor, x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Any:
    return f.reduce(Op.MAX, to_last_axis(f.elements(x), _axes(x, dim))).reshape(result.shape)


def _matmul(f: Lowering, result: Tensor, a: Tensor, b: Tensor) -> Elements | None:
    return f.matmul(a, b, result)


# These take the result too. They return None for a gradient that is summed over the batch.
REDUCTIONS: dict[str, Callable[..., Elements | None]] = {
    "sum": _sum,
    "amax": _amax,
    "mm": _matmul,
    "bmm": _matmul,
}

# These only move elements or add zeros, so they are run on the elements themselves.
MOVES = {
    *("cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "constant_pad_nd"),
    *("slice_backward", "select_backward", "diagonal_backward", "slice_scatter", "select_scatter"),
    *("reflection_pad1d", "replication_pad1d"),
}
# So are these, whose tensors after the first are indices.
SELECTIONS = {"index", "index_select", "gather", "take"}

LOWERED = {*ELEMENTWISE, *REDUCTIONS, *MOVES, *SELECTIONS}


def moved(f: Lowering, func: Any, name: str, args: Sequence[Any], kwargs: Any) -> Elements:
    def as_data(tensor: Tensor) -> Tensor:
        return torch.from_numpy(np.array(f.elements(tensor)))

    if name in SELECTIONS:
        args = as_data(args[0]), *args[1:]
    elif name == "constant_pad_nd":
        args = as_data(args[0]), args[1], int(f.number(args[2] if len(args) > 2 else 0))
    else:
        args = pytree.tree_map_only(Tensor, as_data, args)
    return np.asarray(func(*args, **kwargs))


def check_indices(f: Lowering, indices: Any) -> None:
    for index in pytree.tree_leaves(indices):
        if isinstance(index, Tensor) and (f.has_rows(index) or f.weights.is_computed(index)):
            raise Refusal(
                "indexes by a tensor whose values may change. Index by a list, or use "
                "torch.where, or look the values up for the whole sequence beforehand"
            )
