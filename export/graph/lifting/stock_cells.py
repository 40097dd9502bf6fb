"""ONNX's LSTM, GRU and RNN as programs, with every option, as ONNX Runtime computes them."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from trtrnn.cell.builder import Elements
from trtrnn.cell.errors import Refusal
from trtrnn.cell.formulas import clamp
from trtrnn.cell.program import Op
from trtrnn.export.graph.editing import replace_outputs
from trtrnn.export.graph.lifting.lowering import Fixed, Lowering, Rows
from trtrnn.export.graph.lifting.rules import ACTIVATIONS
from trtrnn.export.graph.lifting.scope import Scope
from trtrnn.export.graph.lifting.shapes import Size
from trtrnn.export.graph.lifting.writing import Written, write_cell
from trtrnn.export.graph.stock import StockNode


class StockStep:
    """One direction of a stock node. `weights` has its W, R, B and P, as values of the scope."""

    def __init__(
        self, f: Lowering, given: StockNode, direction: int, weights: Mapping[str, ir.Value | None]
    ) -> None:
        self._f, self._given, self._hidden = f, given, given.hidden
        self._gates = len(given.stock.gates)
        count = len(given.stock.activations)
        self._activations = given.activations[count * direction :]
        self._weights = {
            name: f.scope("Gather", value, (direction,))
            for name in "WRBP"
            if (value := weights[name])
        }

    def __call__(self, x: Elements, h: Elements, c: Elements | None = None) -> list[Elements]:
        """Return the next states. All tensors are (batch, width)."""
        f, gates = self._f, range(self._gates)
        if self._given.stock.name == "GRU":
            return [self._gru(x, h)]
        z = f(Op.ADD, self._product(h, "R", gates), self._product(x, "W", gates))
        z = f(Op.ADD, z, self._bias(gates, 0, 1))
        return [self._activate(0, z)] if c is None else self._lstm(z, c)

    def _lstm(self, z: Elements, c: Elements) -> list[Elements]:
        f, couples = self._f, self._given.couples_gates
        i, o, forget, g = np.split(z, 4, 1)
        if self._given.has_peepholes:
            p = f.elements(Fixed(self._weights["P"], (1, 3 * self._hidden), self._given.dtype))
            peep_i, peep_o, peep_f = np.split(p, 3, 1)
            i = self._activate(0, f(Op.ADD, f(Op.MUL, peep_i, c), i))
            forget = self._activate(0, f(Op.ADD, f(Op.MUL, peep_f, c), forget))
        else:
            gates = np.hstack([i, o] if couples else [i, o, forget])
            i, o, *rest = np.split(self._activate(0, gates), 3 - couples, 1)
            forget = rest[0] if rest else forget
        kept = f(Op.MUL, f(Op.SUB, 1, i) if couples else forget, c)
        c = f(Op.ADD, kept, f(Op.MUL, i, self._activate(1, g)))
        if self._given.has_peepholes:
            o = self._activate(0, f(Op.ADD, f(Op.MUL, peep_o, c), o))
        return [f(Op.MUL, o, self._activate(2, c, clips=False)), c]

    def _gru(self, x: Elements, h: Elements) -> Elements:
        f, both, last, cut = self._f, range(2), range(2, 3), [2 * self._hidden]
        gates, candidate = np.split(self._product(x, "W", range(3)), cut, 1)
        is_linear = bool(self._given.attributes.get("linear_before_reset"))
        own, linear = np.split(self._product(h, "R", range(3) if is_linear else both), cut, 1)
        gates = f(Op.ADD, f(Op.ADD, gates, own), self._bias(both, 0, 1))
        z, r = np.split(self._activate(0, gates), 2, 1)
        if is_linear:
            own, bias = f(Op.MUL, r, f(Op.ADD, linear, self._bias(last, 1))), self._bias(last, 0)
        else:
            own, bias = self._product(f(Op.MUL, r, h), "R", last), self._bias(last, 0, 1)
        n = self._activate(1, f(Op.ADD, f(Op.ADD, own, candidate), bias))
        return f(Op.ADD, f(Op.MUL, z, h), f(Op.MUL, f(Op.SUB, 1, z), n))

    def _activate(self, index: int, x: Elements, *, clips: bool = True) -> Elements:
        name, parameters = self._activations[index]
        if clips and (limit := self._given.clip):
            x = clamp(self._f, x, -limit, limit)
        return ACTIVATIONS[name](self._f, x, *parameters)

    def _of_gates(self, value: ir.Value, gates: range) -> ir.Value:
        bounds = (gates.start * self._hidden,), (gates.stop * self._hidden,)
        return self._f.scope("Slice", value, *bounds, (1,))

    def _product(self, x: Elements, name: str, gates: range) -> Elements:
        shape = 1, len(gates) * self._hidden, x.shape[1]
        weight = Fixed(self._of_gates(self._weights[name], gates), shape, self._given.dtype)
        return np.asarray(self._f.multiply(x[None], weight)[0])

    def _bias(self, gates: range, *halves: int) -> Fixed | float:
        """Return the sum of these halves of B, of which 0 goes with W and 1 with R."""
        if "B" not in self._weights:
            return 0
        s = self._f.scope
        chosen = s("Gather", s("Reshape", self._weights["B"], (2, -1)), halves)
        total = s("ReduceSum", self._of_gates(chosen, gates), (0,), keepdims=0)
        return Fixed(total, (len(gates) * self._hidden,), self._given.dtype)


def lift_stock_node(s: Scope, node: ir.Node) -> list[str]:
    """Replace a valid stock node with a cell for each direction, and return their names."""
    given = StockNode(node)
    x, lengths, time_axis = given.inputs["X"], given.inputs["sequence_lens"], int(given.batch_first)
    initial = [given.inputs[name] for name in ("initial_h", "initial_c")[: given.stock.states]]
    batch, weight = Size("batch", x, 1 - time_axis), s.array(given.inputs["W"])
    width = (s.shapes.dims(given.inputs["W"]) if weight is None else weight.shape)[-1]
    if not isinstance(width, int):
        raise Refusal("has weights whose size the file does not state")

    def sequence_of(key: Hashable) -> tuple[ir.Value, int]:
        if key == "x":
            return x, time_axis
        zero, one = (s.g.weight(np.array(n, np.int64)) for n in (0, 1))
        count = s("Squeeze", s("Shape", x, start=time_axis, end=time_axis + 1))
        steps = s("Unsqueeze", s("Range", zero, count, one), (1,))
        return s("Less", steps, s("Cast", lengths, to=int(ir.DataType.INT64))), 0

    def write_direction(direction: int) -> Written:
        f = Lowering(s, 2, is_dynamic=True)
        own = s.g.weight(np.array(direction, np.int64))
        starts = [value and s("Gather", value, own, axis=time_axis) for value in initial]
        old = [f.state(start, (batch, given.hidden), given.dtype).elements for start in starts]
        frame = f.frame("x", (batch, width), given.dtype).elements
        new = StockStep(f, given, direction, given.inputs)(frame, *old)
        y = new[0]
        if lengths:
            is_inside = f.frame("mask", (batch,), ir.DataType.BOOL).elements[:, None]
            y = f(Op.WHERE, is_inside, y, 0)
            new = [f(Op.WHERE, is_inside, *pair) for pair in zip(new, old, strict=True)]
        f.finish([Rows(state, given.dtype) for state in new], [Rows(y, given.dtype)])
        reverse = direction == 1 or given.direction == "reverse"
        return write_cell(f, names[direction], sequence_of, reverse=reverse)

    def stacked(values: Any, axis: int) -> ir.Value:
        parts = [s("Unsqueeze", value, (axis,)) for value in values]
        return s("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]

    names = [str(node.name), s.g.name(f"{node.name}_reverse")][: given.directions]
    cells = [write_direction(direction) for direction in range(given.directions)]
    y = stacked([cell.outputs[0] for cell in cells], 1)
    results = [s("Transpose", y, perm=[2, 0, 1, 3]) if given.batch_first else y]
    for finals in zip(*(cell.finals for cell in cells), strict=True):
        if lengths and any(initial):  # A row of length 0 ends in a zero state.
            has_steps = s("Unsqueeze", s("Cast", lengths, to=int(ir.DataType.BOOL)), (1,))
            zero = s.g.weight(np.zeros(1, given.dtype.numpy()))
            finals = tuple(s("Where", has_steps, final, zero) for final in finals)
        results.append(stacked(finals, time_axis))
    replace_outputs(node, results)
    return names
