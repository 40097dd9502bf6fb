"""Replacing one of ONNX's LSTM, GRU or RNN nodes with one of trtrnn's layer nodes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.editing import Editor, remove, replace
from trtrnn.export.graph.layers import Layout, PaddingForm, make_node, unit_scales
from trtrnn.export.graph.queries import constant, is_used
from trtrnn.export.graph.stock import STOCK
from trtrnn.native import core

_INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_DIRECTIONS = ("forward", "reverse", "bidirectional")
_ELMAN_ACTIVATIONS = {"tanh": 1, "relu": 2}


class _StockNode:
    """A stock node's inputs and attributes, with their defaults."""

    def __init__(self, node: ir.Node) -> None:
        self.stock = STOCK[node.op_type]
        self.inputs: dict[str, Any] = dict.fromkeys(_INPUTS) | dict(
            zip(_INPUTS, node.inputs, strict=False)
        )
        self.attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        self.direction = self.attributes.get("direction", "forward")
        self.directions = 2 if self.direction == "bidirectional" else 1
        self.batch_first = bool(self.attributes.get("layout", 0))
        default = self.stock.activations * self.directions
        given = self.attributes.get("activations") or default
        self.activations = tuple(name.lower() for name in given[: len(default)])

        self.dtype: Any = type_of(node)
        shape = self.inputs["R"] and self.inputs["R"].shape
        self.hidden: Any = self.attributes.get("hidden_size", shape[-1] if shape else None)


def type_of(node: ir.Node) -> ir.DataType | None:
    """Return a stock node's floating-point type, or None if none of its tensors states one."""
    inputs = zip(_INPUTS, node.inputs, strict=False)
    floats = [value for name, value in inputs if value and name != "sequence_lens"]
    known = [ir.convenience.get_const_tensor(v) or v for v in (*floats, *node.outputs)]
    return next((value.dtype for value in known if value.dtype), None)


def reason_to_keep(node: ir.Node) -> str | None:
    """Return why trtrnn's node would not give this node's results, or None if it would."""
    given = _StockNode(node)
    if given.inputs["P"] and ((p := constant(given.inputs["P"])) is None or p.any()):
        return "it has peepholes"
    if "clip" in given.attributes:
        return "it clips its gates"
    if given.attributes.get("input_forget"):
        return "it couples the input and forget gates"
    allowed = [(name,) for name in _ELMAN_ACTIVATIONS] if node.op_type == "RNN" else []
    if given.activations not in [a * given.directions for a in (given.stock.activations, *allowed)]:
        return f"its activations are {', '.join(given.attributes['activations'])}"
    if given.direction not in _DIRECTIONS:
        return f"its direction is {given.direction!r}"
    if not all(given.inputs[name] for name in "XWR"):
        return "it lacks an input"
    if given.dtype is None or not isinstance(given.hidden, int):
        return "the file does not state its type or its hidden size"
    return _weight_mismatch(given)


def _weight_mismatch(given: _StockNode) -> str | None:
    rows = len(given.stock.gates) * given.hidden
    for name, start in (("W", (rows,)), ("R", (rows, given.hidden)), ("B", (2 * rows,))):
        expected, array = (given.directions, *start), constant(given.inputs[name])
        if array is not None and array.shape[: len(expected)] != expected:
            return f"its {name} is {array.shape}, which does not fit its attributes"
    return None


def replace_node(g: Editor, node: ir.Node) -> ir.Node:
    """Replace a stock node for which `reason_to_keep` gives None, and return the layer node.

    That node keeps the stock node's type and takes its weights from wherever they come, so it may
    have to be split before it can run.
    """
    given = _StockNode(node)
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
        "direction": _DIRECTIONS.index(given.direction),
        "proj_size": 0,
        "linear_before_reset": int(given.attributes.get("linear_before_reset", 0) != 0),
        "activation": _ELMAN_ACTIVATIONS.get(given.activations[0], 0),
        "weight_type": 0,
        "padding_form": form if lengths else PaddingForm.MASK,
        "batch_first": int(given.batch_first),
        "output_layout": Layout.BATCH_FIRST if given.batch_first else Layout.BY_DIRECTION,
    }
    layer = g.add(make_node(core().layers[given.stock.layer], inputs, attributes, node.name))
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


def _parameters(g: Editor, given: _StockNode, state_type: ir.DataType) -> dict[str, ir.Value]:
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
