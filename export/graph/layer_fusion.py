"""Joining a MatMul and the recurrence that it feeds into one layer node."""

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.cell_layers import fuse_cell, split_cell
from trtrnn.export.graph.cell_nodes import has_work_to_hoist, is_cell
from trtrnn.export.graph.declarations import shape_of
from trtrnn.export.graph.editing import Editor, replace_outputs, rewire
from trtrnn.export.graph.layer_neighbours import absorb_neighbours
from trtrnn.export.graph.layers import (
    PACKED,
    PaddingForm,
    layer_for,
    make_node,
    named_attributes,
    named_inputs,
    port_index,
    set_attribute,
    unit_scales,
    weights_among,
)
from trtrnn.export.graph.queries import is_onnx_op
from trtrnn.export.graph.weight_sharing import share_weights
from trtrnn.native import DOMAIN, core


def fuse_layers(model: ir.Model) -> dict[str, str]:
    """Make a layer node of each recurrence that can be one. Return why each other cannot.

    A cell that cannot is split, so that its products leave its loop.
    """
    g, reasons = Editor(model), {}
    for node in list(model.graph.all_nodes()):
        op = core().plugins.get(node.op_type) if node.domain == DOMAIN else None
        if op and layer_for(op) and (reason := (fuse_cell if is_cell(node) else _fuse)(g, node)):
            reasons[node.name or node.op_type] = reason
            if has_work_to_hoist(node):
                split_cell(g, node)
    share_weights(model)
    return reasons


def store_weights(g: Editor, layer: ir.Node) -> str | None:
    """Store what the kernels pack as weights of the layer's own graph, or return why not."""
    inputs = named_inputs(layer)
    arrays = {name: g.evaluate(inputs[name]) for name in inputs if name.startswith(PACKED)}
    if reason := _obstacle(arrays):
        return reason
    g.before(layer)
    for name, array in arrays.items():
        assert array is not None
        if not (inputs[name].is_initializer() and inputs[name].graph is layer.graph):
            rewire(layer, port_index(layer, name), g.shared_weight(array, name))
        if name == "weight_ih":
            set_attribute(layer, "input_size", array.shape[1])
    return None


def _obstacle(arrays: dict[str, np.ndarray | None]) -> str | None:
    """Return why a layer node cannot have these weights, or None if it can."""
    if any(array is None for array in arrays.values()):
        return "its weights are inputs of the graph, or are computed in it"
    weight = arrays["weight_ih"]
    assert weight is not None
    if weight.dtype != np.float32:
        return f"it computes in {weight.dtype}, and not in float32"
    return None if weight.ndim == 2 and weight.size else "its input weights are no matrix"


def _fuse(g: Editor, node: ir.Node) -> str | None:
    op = layer_for(core().nodes[node.op_type])
    inputs, attributes, gates = named_inputs(node), named_attributes(node), node.inputs[0]
    assert op is not None
    assert gates is not None
    product = gates.producer()
    if not product or not is_onnx_op(product, "MatMul"):
        return "its input does not come straight from one matrix product"
    if len(gates.uses()) > 1 or gates.is_graph_output():
        return "the result of its input product has other uses"
    if attributes.get("per_step_v") or not _is_ones(g, inputs.get("dropout_mask")):
        return "it has a V for each step, or dropout"
    x, weight = product.inputs
    assert x is not None
    arrays = {name: g.evaluate(inputs[name]) for name in inputs if name.startswith(PACKED)}
    if reason := _obstacle(arrays | {"weight_ih": (matrix := g.evaluate(weight))}):
        return reason
    assert matrix is not None

    g.before(node)
    inputs |= {"input": x, "weight_ih": g.shared_weight(matrix.T, "weight_ih")}
    inputs |= unit_scales(g, inputs) | {"padding": inputs["pad"]}
    batch_first = attributes.get("batch_first", 0)
    attributes |= {
        "input_size": len(matrix),
        "weight_type": 0,
        "padding_form": PaddingForm.MASK,
        "batch_first": batch_first,
        "output_layout": batch_first,
    }
    name = node.name and node.name.replace(node.op_type, op.name)
    layer = g.add(make_node(op, inputs, attributes, name))
    replace_outputs(node, layer.outputs)
    store_weights(g, layer)
    absorb_neighbours(g, layer)
    return None


def fuse_product(g: Editor, node: ir.Node) -> ir.Node | None:
    """Replace an LSTM, GRU or Elman recurrence and its input product with a float32 layer node.

    Unlike `fuse_layers`, this takes 16-bit nodes, and weights from wherever they come. So the
    kernels may refuse the result. Return None if the gates are no product with a matrix.
    """
    op, inputs = layer_for(core().nodes[node.op_type]), named_inputs(node)
    product = inputs["gates"].producer()
    if not op or not product or not is_onnx_op(product, "MatMul"):
        return None
    x, weight = filter(None, product.inputs)
    if not _is_matrix(g, weight):
        return None
    g.before(node)
    dtype = node.outputs[0].dtype

    def wide(value: ir.Value) -> ir.Value:
        if dtype == ir.DataType.FLOAT:
            return value
        cast = g("Cast", value, to=int(ir.DataType.FLOAT))
        cast.dtype, cast.shape = ir.DataType.FLOAT, value.shape
        return cast

    inputs["weight_ih"] = g("Transpose", weight, perm=[1, 0])
    inputs |= {name: wide(inputs[name]) for name in weights_among(inputs)}
    inputs |= unit_scales(g, inputs) | {"input": wide(x), "padding": inputs["pad"]}
    # The input's size may be unknown, and nothing reads it.
    attributes = named_attributes(node) | {"input_size": 1, "padding_form": PaddingForm.MASK}
    attributes |= dict.fromkeys(("weight_type", "batch_first", "output_layout"), 0)
    name = node.name and node.name.replace(node.op_type, op.name)
    layer = g.add(make_node(op, inputs, attributes, name))
    layer.metadata_props.update(node.metadata_props)
    y, *finals = layer.outputs
    assert dtype is not None
    replace_outputs(
        node, [y if dtype == ir.DataType.FLOAT else g("Cast", y, to=int(dtype)), *finals]
    )
    absorb_neighbours(g, layer)
    return layer


def _is_matrix(g: Editor, weight: ir.Value) -> bool:
    if (node := weight.producer()) and is_onnx_op(node, "Transpose") and "perm" in node.attributes:
        return len(node.attributes.get_ints("perm", ())) == 2
    array = g.compute(weight)
    return len(shape_of(weight) if array is None else array.shape) == 2


def _is_ones(g: Editor, mask: ir.Value | None) -> bool:
    return mask is None or ((array := g.evaluate(mask)) is not None and bool((array == 1).all()))
