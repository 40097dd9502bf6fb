"""Replacing one of ONNX's LSTM, GRU or RNN nodes with a MatMul and one of trtrnn's nodes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.editing import Editor, prune, replace
from trtrnn.export.graph.queries import constant, is_onnx_op
from trtrnn.export.graph.stock import STOCK
from trtrnn.native import DOMAIN, core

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


def replace_node(g: Editor, node: ir.Node) -> None:
    """Replace a stock node for which `reason_to_keep` gives None."""
    given = _StockNode(node)
    op = core().nodes[given.stock.node]
    state_type = given.dtype if given.dtype == ir.DataType.DOUBLE else ir.DataType.FLOAT
    g.before(node)

    def cast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if state_type == given.dtype else g("Cast", value, to=int(dtype))

    def swapped(value: ir.Value) -> ir.Value:
        return g("Transpose", value, perm=[1, 0, 2]) if given.batch_first else value

    x, lengths = swapped(given.inputs["X"]), given.inputs["sequence_lens"]
    initial = [given.inputs[name] for name in ("initial_h", "initial_c")]
    zeros = np.zeros((given.directions, 1, given.hidden), state_type.numpy())
    weight_ih, inputs = _parameters(g, given, state_type)
    inputs["gates"] = g("MatMul", x, weight_ih)
    inputs["gates"].dtype, inputs["gates"].shape = given.dtype, _gates_shape(given)
    inputs["pad"] = _padding(g, x, lengths) if lengths else g.weight(np.zeros((1, 1), np.int32))
    for name, state in zip(("h0", "c0")[: given.stock.states], initial, strict=False):
        inputs[name] = cast(swapped(state), state_type) if state else g.weight(zeros)
    values = {
        "hidden_size": given.hidden,
        "direction": _DIRECTIONS.index(given.direction),
        "proj_size": 0,
        "linear_before_reset": int(given.attributes.get("linear_before_reset", 0) != 0),
        "activation": _ELMAN_ACTIVATIONS.get(given.activations[0]),
    }
    attributes = {spec.name: values[spec.name] for spec in op.attributes}
    custom = ir.node(
        op.name,
        [inputs[port.name] for port in op.inputs],
        attributes | {"plugin_namespace": DOMAIN},
        domain=DOMAIN,
        num_outputs=len(op.outputs),
        name=node.name,
    )
    y, *finals = g.add(custom).outputs

    for old, final, state in zip(node.outputs[1:], finals, initial, strict=False):
        if old.uses() or old.is_graph_output():
            if lengths and state:  # As in ONNX Runtime, a row of length 0 ends in a zero state.
                empty = g("Equal", lengths, g.weight(np.zeros(1, np.int32)))
                final = g("Where", g("Unsqueeze", empty, g.ints(1)), g.weight(zeros), final)
            replace(old, cast(swapped(final), given.dtype))
    _replace_sequence(g, given, node.outputs[0], y)
    prune(node.outputs[0])
    for user in (inputs["gates"].producer(), custom):
        if user and user.graph is not None:
            g.fold_inputs(user)


def _gates_shape(given: _StockNode) -> ir.Shape | None:
    """Return the shape of the input projection, or None unless X is an input of the graph.

    Files often state wrong shapes for other values.
    """
    x = given.inputs["X"]
    if not x.is_graph_input() or x.shape is None or len(x.shape) != 3:
        return None
    time, batch = (x.shape[1], x.shape[0]) if given.batch_first else x.shape[:2]
    return ir.Shape([time, batch, given.directions * len(given.stock.gates) * given.hidden])


def _parameters(
    g: Editor, given: _StockNode, state_type: ir.DataType
) -> tuple[ir.Value, dict[str, ir.Value]]:
    """Return the input projection's matrix and the other parameters, in trtrnn's gate order."""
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
        "weight_hh": reordered(given.inputs["R"], hidden),
        "bias_ih": bias(0),
        "bias_hh": bias(1),
    }
    if given.stock.name == "LSTM":
        inputs["weight_hr"] = g.weight(np.zeros((1, hidden), given.dtype.numpy()))
    return g("Transpose", reordered(given.inputs["W"], -1), perm=[1, 0]), inputs


def _padding(g: Editor, x: ir.Value, lengths: ir.Value) -> ir.Value:
    """Return a (time, batch) mask that is 1 at each step beyond its row's length."""
    zero, one = (g.weight(np.array(n, np.int64)) for n in (0, 1))
    steps = g("Range", zero, g("Gather", g("Shape", x), zero), one)
    wide = g("Cast", lengths, to=int(ir.DataType.INT64))
    beyond = g("GreaterOrEqual", g("Unsqueeze", steps, g.ints(1)), wide)
    return g("Cast", beyond, to=int(ir.DataType.INT32))


def _replace_sequence(g: Editor, given: _StockNode, old: ir.Value, y: ir.Value) -> None:
    """Replace the stock node's output Y with `y`, which is (time, batch, directions * hidden).

    Most files squeeze Y to that very shape, and such a Squeeze is dropped.
    """
    if given.directions == 1 and not given.batch_first:
        for user in old.consumers():
            axes = constant(user.inputs[-1]) if is_onnx_op(user, "Squeeze") else None
            # A subgraph's output must be made inside it, so a Squeeze there stays.
            if axes is not None and axes.tolist() in ([1], [-3]) and user.graph is old.graph:
                replace(user.outputs[0], g("Identity", y))
                inputs = list(user.inputs)
                assert user.graph is not None
                user.graph.remove(user, safe=True)
                prune(inputs[-1])
    if not old.uses() and not old.is_graph_output():
        return
    if given.directions == 1 and not given.batch_first:
        replace(old, g("Unsqueeze", y, g.ints(1)))
    else:
        split = g("Reshape", y, g.ints(0, 0, given.directions, given.hidden))
        replace(
            old, g("Transpose", split, perm=[1, 0, 2, 3] if given.batch_first else [0, 2, 1, 3])
        )
