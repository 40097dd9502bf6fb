"""Writing an LSTM, GRU or Elman layer as ONNX's own operator, which runtimes have kernels for."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from trtrnn.export.graph.fallbacks.builder import Values
from trtrnn.export.graph.layers import Layout, PaddingForm, scale_of
from trtrnn.export.graph.lowering.specializer import Specializer
from trtrnn.export.graph.stock import DIRECTIONS, IDLE_CLIP, Stock

_FLOAT, _INT32, _INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
_ACTIVATIONS = {1: "Tanh", 2: "Relu"}


def obstacle(attributes: Mapping[str, int]) -> str | None:
    """Return why ONNX's operator cannot say a layer with these attributes, or None if it can."""
    if attributes.get("proj_size"):
        return "ONNX's LSTM has no projection"
    if attributes.get("activation") == 0:
        return "ONNX's RNN needs an activation that few runtimes have"
    return None


def write_stock(
    g: Specializer, stock: Stock, attributes: Mapping[str, int], inputs: Mapping[str, Value]
) -> Values:
    """Write a layer node that has these attributes and inputs, and return its outputs."""
    [x] = g.swap_leading_axes(g.attribute("batch_first"), inputs["input"])
    direction, hidden = DIRECTIONS[attributes["direction"]], attributes["hidden_size"]
    directions = 2 if direction == "bidirectional" else 1
    own: dict[str, object] = {"direction": direction, "hidden_size": hidden}
    if stock.name == "GRU":
        own["linear_before_reset"] = attributes["linear_before_reset"]
    if stock.name == "RNN":
        own["activations"] = [_ACTIVATIONS[attributes["activation"]]] * directions

    padding, form = inputs["padding"], attributes["padding_form"]
    lengths, restored = None, None
    if form != PaddingForm.MASK:
        lengths = g("Min", g("Max", padding, g.number(0, padding)), g.cast(g.size(x, 0), _INT32))
    elif not g.is_zeros(padding):
        x, lengths, restored = _compacted(g, x, padding)
    if lengths is not None:
        # With dynamic shapes, OpenVINO's kernels ignore the lengths. They refuse a node with a
        # clip, which it then runs as a loop that heeds them.
        own["clip"] = IDLE_CLIP

    initial = [inputs[name] for name in ("h0", "c0")[: stock.states]]
    rows = g("Concat", g.ints(directions), g.size(x, 1), g.ints(hidden), axis=0)
    states = [None if g.is_zeros(state) else g("Expand", state, rows) for state in initial]
    operands = [x, *_parameters(g, stock, directions, hidden, inputs), lengths, *states]
    while operands[-1] is None:
        operands.pop()
    y, *finals = g.multi_output(1 + stock.states, stock.name, *operands, **own)

    if lengths is not None:  # ONNX leaves the state of a row of length 0 open.
        empty = g("Unsqueeze", g("Equal", lengths, g.number(0, lengths)), g.ints(1))
        if form == PaddingForm.ONNX_LENGTHS:
            initial = [g.number(0, state) for state in initial]
        finals = [g("Where", empty, *pair) for pair in zip(initial, finals, strict=True)]
    layout = Layout(attributes["output_layout"])
    if restored is None:
        return _laid_out(g, y, layout, directions, hidden), *finals
    y = restored(_laid_out(g, y, Layout.TIME_FIRST, directions, hidden))
    if layout == Layout.BY_DIRECTION:
        y = g("Transpose", g("Reshape", y, g.ints(0, 0, directions, hidden)), perm=[0, 2, 1, 3])
    elif layout == Layout.BATCH_FIRST:
        y = g("Transpose", y, perm=[1, 0, 2])
    return y, *finals


def _parameters(
    g: Specializer, stock: Stock, directions: int, hidden: int, inputs: Mapping[str, Value]
) -> list[Value | None]:
    """Return W, R and B in float32, with the gates in ONNX's order."""
    count = len(stock.gates)
    order = g.ints(*map(stock.gates.index, range(count)))

    def reordered(value: Value, *columns: int) -> Value:
        blocks = g("Gather", g("Reshape", value, g.ints(directions, count, -1)), order, axis=1)
        return g("Reshape", blocks, g.ints(directions, count * hidden, *columns))

    def widened(name: str) -> Value:
        weight = g.cast(inputs[name], _FLOAT)
        if inputs[name].dtype != ir.DataType.INT8:
            return weight
        return g("Mul", weight, g("Unsqueeze", inputs[scale_of(name)], g.ints(1)))

    bias = g("Concat", reordered(inputs["bias_ih"]), reordered(inputs["bias_hh"]), axis=1)
    weights = reordered(widened("weight_ih"), -1), reordered(widened("weight_hh"), hidden)
    return [*weights, bias]


def _laid_out(g: Specializer, y: Value, layout: Layout, directions: int, hidden: int) -> Value:
    """Bring the operator's output of (time, directions, batch, hidden) into this layout."""
    if layout == Layout.BY_DIRECTION:
        return y
    if directions == 1:
        y = g("Squeeze", y, g.ints(1))
        return y if layout == Layout.TIME_FIRST else g("Transpose", y, perm=[1, 0, 2])
    perm = [0, 2, 1, 3] if layout == Layout.TIME_FIRST else [2, 0, 1, 3]
    return g("Reshape", g("Transpose", y, perm=perm), g.ints(0, 0, directions * hidden))


def _compacted(
    g: Specializer, x: Value, pad: Value
) -> tuple[Value, Value, Callable[[Value], Value]]:
    """Move each row's padded steps to its end, since ONNX's operators take only lengths.

    Return the reordered x, the lengths, and a function that puts the steps of an output back.
    """
    zero, one = (g.constant(np.array(n, np.int64)) for n in (0, 1))
    time, batch = g.size(x, 0), g.size(x, 1)
    padded = g("Expand", g.cast(pad, ir.DataType.BOOL), g("Concat", time, batch, axis=0))
    skipped = g("CumSum", g.cast(padded, _INT64), zero)
    lengths = g("Sub", time, g("ReduceSum", g.cast(padded, _INT64), g.ints(0), keepdims=0))
    steps = g("Unsqueeze", g("Range", zero, g("Squeeze", time, g.ints(0)), one), g.ints(1))
    rows = g("Range", zero, g("Squeeze", batch, g.ints(0)), one)
    # Each step's new place is among the real steps of its row, or else among the padded ones.
    places = g("Where", padded, g("Sub", g("Add", lengths, skipped), one), g("Sub", steps, skipped))
    origins = g("ScatterElements", places, places, g("Expand", steps, g("Shape", places)), axis=0)

    def gathered(sequence: Value, indices: Value) -> Value:
        flat = g("Flatten", sequence, axis=2)
        return g("Gather", flat, g("Add", g("Mul", indices, batch), rows), axis=0)

    return gathered(x, origins), g.cast(lengths, _INT32), lambda y: gathered(y, places)
