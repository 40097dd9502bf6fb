"""How ONNX's operators become instructions.

A rule takes the lowering, the node's inputs and its attributes, and returns the result's elements.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from trtrnn.cell import formulas
from trtrnn.cell.builder import Elements, to_last_axis
from trtrnn.cell.errors import Refusal
from trtrnn.cell.formulas import clamp, negative, softplus
from trtrnn.cell.program import Op
from trtrnn.export.graph.lifting import products
from trtrnn.export.graph.lifting.lowering import Fixed, Lowering

Rule = Callable[..., Elements]


def _is(op: Op) -> Rule:
    return lambda f, *operands: f(op, *operands)


def _folds(op: Op) -> Rule:
    return lambda f, *operands: functools.reduce(
        functools.partial(f, op), map(f.elements, operands)
    )


def _affine(f: Lowering, x: Any, alpha: float, beta: float) -> Elements:
    return f(Op.ADD, f(Op.MUL, x, alpha), beta)


def _hard_sigmoid(f: Lowering, x: Any, alpha: float = 0.2, beta: float = 0.5) -> Elements:
    return clamp(f, _affine(f, x, alpha, beta), 0, 1)


def _leaky_relu(f: Lowering, x: Any, alpha: Any = 0.01) -> Elements:
    return f(Op.WHERE, f(Op.LESS, x, 0), f(Op.MUL, x, alpha), x)


def _elu(f: Lowering, x: Any, alpha: float = 1) -> Elements:
    return f(Op.WHERE, f(Op.LESS, x, 0), _affine(f, f(Op.EXP, x), alpha, -alpha), x)


def _selu(f: Lowering, x: Any, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Elements:
    return f(Op.MUL, _elu(f, x, alpha), gamma)


def _gelu(f: Lowering, x: Any, approximate: str = "none") -> Elements:
    if approximate == "tanh":
        cubic = f(Op.MUL, x, _affine(f, f(Op.MUL, x, x), 0.044715, 1))
        curve = f(Op.TANH, f(Op.MUL, cubic, math.sqrt(2 / math.pi)))
    else:
        curve = f(Op.ERF, f(Op.MUL, x, math.sqrt(0.5)))
    return f(Op.MUL, x, _affine(f, curve, 0.5, 0.5))


def _power(f: Lowering, x: Any, y: Any) -> Elements:
    number = f.number_in(y) if isinstance(y, Fixed) else None
    x, y = np.broadcast_arrays(f.elements(x), f.elements(y))
    return formulas.power(f, x, y if number is None else number)


def _cast(f: Lowering, x: Any, to: int, **_: Any) -> Elements:
    """Convert a tensor. A program keeps all floating-point types at its own precision."""
    target = ir.DataType(to)
    if target == x.dtype or x.dtype == ir.DataType.BOOL:
        return f.elements(x)
    if target == ir.DataType.BOOL:
        return f(Op.WHERE, x, 1, 0)
    if target.bitwidth < (16 if target.is_floating_point() else 32):
        raise Refusal(f"rounds a tensor to {target.name.lower()}")
    drops_fraction = target.is_integer() and x.dtype.is_floating_point()
    return formulas.trunc(f, x) if drops_fraction else f.elements(x)


def _dropout(f: Lowering, x: Any, ratio: Any = None, training: Any = None, **_: Any) -> Elements:
    if training is not None and f.elements(training).any():
        raise Refusal("draws random numbers")
    return f.elements(x)


def _reduced(f: Lowering, op: Op, x: Any, axes: list[int]) -> Elements:
    """Reduce these axes to size 1."""
    elements = f.elements(x)
    return np.expand_dims(f.reduce(op, to_last_axis(elements, axes)), axes)


def _sum(f: Lowering, x: Any, axes: list[int]) -> Elements:
    return _reduced(f, Op.SUM, x, axes)


def _max(f: Lowering, x: Any, axes: list[int]) -> Elements:
    return _reduced(f, Op.MAX, x, axes)


def _mean(f: Lowering, x: Any, axes: list[int]) -> Elements:
    return f(Op.DIV, total := _sum(f, x, axes), f.elements(x).size // total.size)


def _reduction(reduce: Rule) -> Rule:
    def rule(
        f: Lowering, x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Elements:
        given = f.scope.array(axes.value) if isinstance(axes, Fixed) else None
        if axes is not None and given is None:
            raise Refusal("reduces axes that a run chooses")
        listed = [] if given is None else given.ravel().tolist()
        if not (listed or noop_with_empty_axes):
            listed = list(range(f.elements(x).ndim))
        result = reduce(f, x, listed)
        return result if keepdims else result.squeeze(tuple(listed))

    return rule


def _softmax(f: Lowering, x: Any, axis: int = -1) -> Elements:
    weights = f(Op.EXP, f(Op.SUB, x, _max(f, x, [axis])))
    return f(Op.DIV, weights, _sum(f, weights, [axis]))


def _log_softmax(f: Lowering, x: Any, axis: int = -1) -> Elements:
    shifted = f(Op.SUB, x, _max(f, x, [axis]))
    return f(Op.SUB, shifted, f(Op.LOG, _sum(f, f(Op.EXP, shifted), [axis])))


def _axes_from(f: Lowering, x: Any, axis: int) -> list[int]:
    return list(range(f.elements(x).ndim))[axis:]


def _rms_norm(
    f: Lowering, x: Any, scale: Any, *, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Elements:
    square = _mean(f, f(Op.MUL, x, x), _axes_from(f, x, axis))
    return f(Op.MUL, f(Op.MUL, x, formulas.power(f, f(Op.ADD, square, epsilon), -0.5)), scale)


def _layer_norm(f: Lowering, x: Any, scale: Any, bias: Any = None, **given: Any) -> Elements:
    centred = f(Op.SUB, x, _mean(f, x, _axes_from(f, x, given.get("axis", -1))))
    return f(Op.ADD, _rms_norm(f, centred, scale, **given), bias or 0)


def _batch_norm(
    f: Lowering, x: Any, *weights: Any, epsilon: float = 1e-5, training_mode: int = 0, **_: Any
) -> Elements:
    if training_mode:
        raise Refusal("normalizes over the batch")
    shape = (-1, *[1] * (f.elements(x).ndim - 2))
    scale, bias, mean, variance = (f.elements(weight).reshape(shape) for weight in weights)
    factor = f(Op.DIV, scale, f(Op.SQRT, f(Op.ADD, variance, epsilon)))
    return f(Op.ADD, f(Op.MUL, f(Op.SUB, x, mean), factor), bias)


PREDICATES: dict[str, Rule] = {
    "Less": _is(Op.LESS),
    "LessOrEqual": _is(Op.LESS_EQUAL),
    "Equal": _is(Op.EQUAL),
    "Greater": lambda f, a, b: f(Op.LESS, b, a),
    "GreaterOrEqual": lambda f, a, b: f(Op.LESS_EQUAL, b, a),
    "IsNaN": lambda f, x: f(Op.EQUAL, f(Op.EQUAL, x, x), 0),
}

RULES: dict[str, Rule] = {
    **{op.name.title(): _is(op) for op in Op if Op.EXP <= op <= Op.DIV or op == Op.WHERE},
    **PREDICATES,
    "Sum": _folds(Op.ADD),
    "Max": _folds(Op.MAXIMUM),
    "Min": _folds(Op.MINIMUM),
    "Mean": lambda f, *operands: f(Op.DIV, _folds(Op.ADD)(f, *operands), len(operands)),
    "Not": lambda f, x: f(Op.SUB, 1, x),
    "And": _is(Op.MUL),
    "Or": _is(Op.MAXIMUM),
    "Xor": lambda f, a, b: f(Op.ABS, f(Op.SUB, a, b)),
    "Neg": negative,
    "Reciprocal": lambda f, x: f(Op.DIV, 1, x),
    "Pow": _power,
    "Tan": lambda f, x: f(Op.DIV, f(Op.SIN, x), f(Op.COS, x)),
    "Sign": lambda f, x: f(Op.SUB, f(Op.LESS, 0, x), f(Op.LESS, x, 0)),
    "Ceil": lambda f, x: negative(f, f(Op.FLOOR, negative(f, x))),
    "Round": formulas.round_to_even,
    "Clip": clamp,
    "Cast": _cast,
    "CastLike": lambda f, x, like, **_: _cast(f, x, like.dtype),
    "Dropout": _dropout,
    "Relu": lambda f, x: clamp(f, x, 0),
    "LeakyRelu": _leaky_relu,
    "PRelu": _leaky_relu,
    "ThresholdedRelu": lambda f, x, alpha=1: f(Op.WHERE, f(Op.LESS, alpha, x), x, 0),
    "Elu": _elu,
    "Celu": lambda f, x, alpha=1: f(Op.MUL, _elu(f, f(Op.DIV, x, alpha)), alpha),
    "Selu": _selu,
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda f, x: f(Op.MUL, x, _hard_sigmoid(f, x, 1 / 6)),
    "Swish": lambda f, x, alpha=1: f(Op.MUL, x, f(Op.SIGMOID, f(Op.MUL, x, alpha))),
    "Mish": lambda f, x: f(Op.MUL, x, f(Op.TANH, softplus(f, x))),
    "Softplus": softplus,
    "Softsign": lambda f, x: f(Op.DIV, x, f(Op.ADD, f(Op.ABS, x), 1)),
    "ReduceSum": _reduction(_sum),
    "ReduceMean": _reduction(_mean),
    "ReduceMax": _reduction(_max),
    "ReduceMin": _reduction(lambda f, x, axes: negative(f, _max(f, negative(f, x), axes))),
    "ReduceL1": _reduction(lambda f, x, axes: _sum(f, f(Op.ABS, x), axes)),
    "ReduceL2": _reduction(lambda f, x, axes: f(Op.SQRT, _sum(f, f(Op.MUL, x, x), axes))),
    "ReduceSumSquare": _reduction(lambda f, x, axes: _sum(f, f(Op.MUL, x, x), axes)),
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "BatchNormalization": _batch_norm,
    "MatMul": products.matmul,
    "Gemm": products.gemm,
    "Einsum": products.einsum,
}

# The stock recurrent nodes may have these activations too, which are no operators.
ACTIVATIONS: dict[str, Rule] = {
    **{name.lower(): rule for name, rule in RULES.items()},
    "affine": _affine,
    "scaledtanh": lambda f, x, alpha, beta: f(Op.MUL, f(Op.TANH, f(Op.MUL, x, beta)), alpha),
}
