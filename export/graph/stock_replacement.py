"""Replacing one of ONNX's LSTM, GRU or RNN nodes with one of trtrnn's layer nodes."""

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.editing import Editor, remove, replace
from trtrnn.export.graph.layers import Layout, PaddingForm, make_node, unit_scales
from trtrnn.export.graph.queries import is_used
from trtrnn.export.graph.stock import DIRECTIONS, StockNode
from trtrnn.native import core

_ELMAN_ACTIVATIONS = {"tanh": 1, "relu": 2}


def fits_a_layer(given: StockNode) -> bool:
    """Return whether a layer node has this node's equations. Any other needs a program."""
    names = tuple(activation.name for activation in given.activations)
    usual = [(name,) for name in _ELMAN_ACTIVATIONS] if given.stock.name == "RNN" else []
    return not (given.has_peepholes or given.clip is not None or given.couples_gates) and any(
        names == each * given.directions for each in (given.stock.activations, *usual)
    )


def replace_node(g: Editor, node: ir.Node) -> ir.Node:
    """Replace a valid stock node that fits a layer, and return the layer node.

    That node keeps the stock node's type and takes its weights from wherever they come, so it may
    have to be split before it can run.
    """
    given = StockNode(node)
    state_type = given.dtype if given.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    g.before(node)

    def cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if state_type == given.dtype else g("Cast", value, to=int(dtype))

    def swapped(value: ir.Value) -> ir.Value:
        return g("Transpose", value, perm=[1, 0, 2]) if given.batch_first else value

    x, lengths = given.inputs["X"], given.inputs["sequence_lens"]
    x.dtype = given.dtype
    inputs = _parameters(g, given, state_type) | {"input": x}
    inputs["padding"] = lengths or g.weight(np.zeros((1, 1), np.int32))
    initial = [given.inputs[name] for name in ("initial_h", "initial_c")[: given.stock.states]]
    zeros = np.zeros((given.directions, 1, given.hidden), state_type.numpy())
    for name, state in zip(("h0", "c0"), initial, strict=False):
        inputs[name] = cast(swapped(state), state_type) if state else g.weight(zeros)
    # A row of length 0 keeps its initial state, which differs from ONNX's only if it is not zero.
    form = PaddingForm.ONNX_LENGTHS if any(initial) else PaddingForm.LENGTHS
    attributes = {
        "input_size": 0,  # This is known once the weights are.
        "hidden_size": given.hidden,
        "direction": DIRECTIONS.index(given.direction),
        "proj_size": 0,
        "linear_before_reset": int(given.attributes.get("linear_before_reset", 0) != 0),
        "activation": _ELMAN_ACTIVATIONS.get(given.activations[0].name, 0),
        "weight_type": 0,
        "padding_form": form if lengths else PaddingForm.MASK,
        "batch_first": int(given.batch_first),
        "output_layout": Layout.BATCH_FIRST if given.batch_first else Layout.BY_DIRECTION,
    }
    layer = g.add(make_node(core().layers[given.stock.layer], inputs, attributes, node.name))
    layer.metadata_props.update(node.metadata_props)  # A profile finds the node's module there.
    y, *finals = layer.outputs

    for old, final in zip(node.outputs[1:], finals, strict=False):
        if is_used(old):
            replace(old, cast(swapped(final), given.dtype))
    if node.outputs and is_used(node.outputs[0]):
        if given.batch_first:
            y = g("Reshape", y, g.ints(0, 0, given.directions, given.hidden))
        replace(node.outputs[0], y)
    remove(node)
    return layer


def _parameters(g: Editor, given: StockNode, state_type: ir.DataType) -> dict[str, ir.Value]:
    """Return the weights and the biases, in trtrnn's order of the gates."""
    directions, hidden, gates = given.directions, given.hidden, given.stock.gates
    rows = directions * len(gates) * hidden

    def reordered(value: ir.Value, *columns: int) -> ir.Value:
        blocks = g("Reshape", value, g.ints(directions, len(gates), -1))
        return g("Reshape", g("Gather", blocks, g.ints(*gates), axis=1), g.ints(rows, *columns))

    def bias(half: int) -> ir.Value:
        if given.inputs["B"] is None:
            return g.weight(np.zeros(rows, state_type.numpy()))
        bounds = (g.ints(rows // directions * n) for n in (half, half + 1))
        value = reordered(g("Slice", given.inputs["B"], *bounds, g.ints(1)))
        return value if state_type == given.dtype else g("Cast", value, to=int(state_type))

    inputs = {
        "weight_ih": reordered(given.inputs["W"], -1),
        "weight_hh": reordered(given.inputs["R"], hidden),
        "bias_ih": bias(0),
        "bias_hh": bias(1),
    }
    if given.stock.name == "LSTM":
        inputs["weight_hr"] = g.weight(np.zeros((1, hidden), given.dtype.numpy()))
    return inputs | unit_scales(g, inputs)
