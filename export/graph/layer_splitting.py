"""Splitting a layer node into a MatMul and a recurrence, which GPUs and other types need.

The result computes what the layer's fallback function does, with only the nodes that this layer's
attributes call for.
"""

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.cell_layers import split_cell
from trtrnn.export.graph.cell_nodes import has_work_to_hoist, is_cell
from trtrnn.export.graph.declarations import declared_shape
from trtrnn.export.graph.editing import Editor, remove, replace
from trtrnn.export.graph.layers import (
    Layout,
    PaddingForm,
    layer_nodes,
    make_node,
    named_attributes,
    named_inputs,
    recurrence_of,
    scale_of,
    weights_among,
)
from trtrnn.export.graph.queries import is_used
from trtrnn.native import WEIGHT_TYPES, DType, core

_BOTH_DIRECTIONS = 2


def nodes_to_split(model: ir.Model) -> list[ir.Node]:
    """Return the layer nodes, and the cells whose loops hold products that can leave them."""
    return [*layer_nodes(model), *filter(has_work_to_hoist, model.graph.all_nodes())]


def split_layers(model: ir.Model) -> bool:
    """Split those nodes, with narrow weights widened to float32. Return whether there was one."""
    g, nodes = Editor(model), nodes_to_split(model)
    for node in nodes:
        split_layer(g, node)
    return bool(nodes)


def split_layer(g: Editor, node: ir.Node) -> None:
    """Replace a layer node with standard nodes and a recurrence, which takes its name."""
    (split_cell if is_cell(node) else _split)(g, node)


def _split(g: Editor, node: ir.Node) -> None:
    op = recurrence_of(core().layers[node.op_type])
    inputs, attributes = named_inputs(node), named_attributes(node)
    directions = 2 if attributes["direction"] == _BOTH_DIRECTIONS else 1
    g.before(node)

    if (weight_type := WEIGHT_TYPES[attributes["weight_type"]]) != DType.FLOAT32:
        for name in weights_among(inputs):
            scale = inputs[scale_of(name)] if weight_type == DType.INT8 else None
            inputs[name] = _widened(g, inputs[name], scale)
    x, batch_first = inputs["input"], attributes["batch_first"]
    if batch_first and not any(spec.name == "batch_first" for spec in op.attributes):
        x, batch_first = _swapped(g, x), 0
        if "x" in inputs:
            inputs["x"] = x if inputs["x"] is inputs["input"] else _swapped(g, inputs["x"])
    gates = inputs[op.inputs[0].name] = g(
        "MatMul", x, g("Transpose", inputs["weight_ih"], perm=[1, 0])
    )
    padding, form = inputs["padding"], attributes["padding_form"]
    inputs["pad"] = padding if form == PaddingForm.MASK else _mask(g, x, batch_first, padding)
    if "v" in inputs:  # An SRU's recurrence has two more inputs, which get no effect here.
        width = directions * attributes["hidden_size"]
        inputs["v_step"] = g.weight(np.zeros((1, 1, 2 * width), np.float32))
        inputs["dropout_mask"] = g.weight(np.ones((1, width), np.float32))
    recurrence = g.add(make_node(op, inputs, attributes | {"per_step_v": 0}, node.name))
    _declare_gates(gates, recurrence, inputs["input"], swapped=x is not inputs["input"])

    y, *finals = recurrence.outputs
    for old, final in zip(node.outputs[1:], finals, strict=True):
        if is_used(old):
            replace(old, _emptied(g, final, padding) if form == PaddingForm.ONNX_LENGTHS else final)
    if is_used(node.outputs[0]):
        size = attributes.get("proj_size") or attributes["hidden_size"]
        layout = Layout(attributes["output_layout"])
        if layout == Layout.BY_DIRECTION:
            y = _by_direction(g, y, directions, size)
        elif layout != batch_first:
            y = _swapped(g, y)
        replace(node.outputs[0], y)
    remove(node)
    for user in (gates.producer(), recurrence):
        assert user is not None
        g.fold_inputs(user)


def _widened(g: Editor, weight: ir.Value, scale: ir.Value | None) -> ir.Value:
    if scale is None:
        return g("Cast", weight, to=int(ir.DataType.FLOAT))
    values, factors = g.evaluate(weight), g.evaluate(scale)
    if values is not None and factors is not None:
        return g.shared_weight(values * factors[:, None], "weight")
    return g("Mul", _widened(g, weight, None), g("Unsqueeze", scale, g.ints(1)))


def _swapped(g: Editor, x: ir.Value) -> ir.Value:
    swapped = g("Transpose", x, perm=[1, 0, 2])
    swapped.type = ir.TensorType(x.dtype) if x.dtype else None
    return swapped


def _mask(g: Editor, x: ir.Value, time_axis: int, lengths: ir.Value) -> ir.Value:
    """Return a (time, batch) mask that is 1 at each step beyond its row's length."""
    zero, one, axis = (g.weight(np.array(n, np.int64)) for n in (0, 1, time_axis))
    steps = g("Range", zero, g("Gather", g("Shape", x), axis), one)
    wide = g("Cast", lengths, to=int(ir.DataType.INT64))
    beyond = g("GreaterOrEqual", g("Unsqueeze", steps, g.ints(1)), wide)
    return g("Cast", beyond, to=int(ir.DataType.INT32))


def _emptied(g: Editor, state: ir.Value, lengths: ir.Value) -> ir.Value:
    """Return the state with zeros in the rows of length 0."""
    empty = g("Unsqueeze", g("Equal", lengths, g.weight(np.zeros(1, np.int32))), g.ints(1))
    return g("Where", empty, g("CastLike", g.weight(np.zeros(1, np.float32)), state), state)


def _by_direction(g: Editor, y: ir.Value, directions: int, size: int) -> ir.Value:
    if directions == 1:
        return g("Unsqueeze", y, g.ints(1))
    return g("Transpose", g("Reshape", y, g.ints(0, 0, directions, size)), perm=[0, 2, 1, 3])


def _declare_gates(gates: ir.Value, recurrence: ir.Node, x: ir.Value, *, swapped: bool) -> None:
    """State the product's type, and its shape if x is an input of the graph.

    Files often state wrong shapes for other values.
    """
    gates.dtype = x.dtype or ir.DataType.FLOAT
    if x.is_graph_input() and x.shape is not None and len(declared_shape(x) or ()) == 3:
        op = core().nodes[recurrence.op_type]
        rules, _ = op.rules(tuple(named_attributes(recurrence).values()))
        gates.shape = ir.Shape(
            [x.shape[int(swapped)], x.shape[int(not swapped)], rules[0].axes[2].factor]
        )
