"""The specification of the native interpreters, in NumPy and float64."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.cell.program import Op, Program, Value

Array = NDArray[Any]

_RULES: dict[Op, Callable[..., Any]] = {
    Op.JOIN: lambda *views: np.hstack([v.reshape(len(v), math.prod(v.shape[1:])) for v in views]),
    Op.SUM: lambda a: a.sum(-1),
    Op.MAX: lambda a: a.max(-1),
    Op.EXP: np.exp,
    Op.LOG: np.log,
    Op.SQRT: np.sqrt,
    Op.TANH: np.tanh,
    Op.SIGMOID: lambda a: 1 / (1 + np.exp(-a)),
    Op.ERF: np.vectorize(math.erf, otypes=[float]),
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.FLOOR: np.floor,
    Op.ABS: np.abs,
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.MAXIMUM: np.maximum,
    Op.MINIMUM: np.minimum,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.EQUAL: np.equal,
    Op.SIGMOID_GRAD: lambda a, b: a * b * (1 - b),
    Op.TANH_GRAD: lambda a, b: a * (1 - b * b),
    Op.MUL_ADD: lambda a, b, c: a * b + c,
    Op.WHERE: lambda a, b, c: np.where(a != 0, b, c),
}


@np.errstate(all="ignore")
def run(
    program: Program, x: Array, weight: Array, constants: Array, h0: Array, *, reverse: bool = False
) -> tuple[Array, Array]:
    """Return the outputs and the final states. The arrays are those of a CellRecurrence node."""
    steps, batch, _ = x.shape
    flat = np.split(weight.astype(float), np.cumsum([m.size for m in program.matrices], dtype=int))
    matrices = {
        m: part.reshape(m.shape) if m.transposed else part.reshape(m.shape).swapaxes(1, 2)
        for m, part in zip(program.matrices, flat, strict=False)
    }

    def split(values: Sequence[Value], joined: Array) -> dict[Value, Array]:
        rows = np.broadcast_to(joined.astype(float), (batch, joined.shape[1]))
        ends = np.cumsum([value.width for value in values], dtype=int)
        return dict(zip(values, np.split(rows, ends, 1), strict=False))

    def compute(value: Value, known: dict[Value, Array]) -> Array:
        views = [known[view.value][:, view.indices()] for view in value.views]
        if value.op == Op.NUMBER:
            return np.full(batch, value.number)
        if m := value.matrix:
            lines = value.views[0].outer // m.blocks
            product: Array = views[0].reshape(batch, m.blocks, lines, m.inputs) @ matrices[m]
            return product
        return np.asarray(_RULES[value.op](*views))

    y = np.empty((steps, batch, sum(value.width for value in program.outputs)))
    h = np.broadcast_to(h0.astype(float), (batch, h0.shape[1]))
    for t in reversed(range(steps)) if reverse else range(steps):
        known = split(program.sequences, x[t]) | split(program.states, h)
        known |= split(program.constants, constants)
        for value in program.values:
            if value not in known:
                known[value] = compute(value, known).reshape(batch, value.width).astype(float)
        y[t] = np.hstack([known[value] for value in program.outputs])
        h = np.hstack([known[value] for value in program.next_states])
    return y, h
