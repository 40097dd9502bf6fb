"""Reading and making layer nodes, which hold a whole layer: a matrix product and a recurrence.

A port or an attribute of a layer means the same as the one of that name in its recurrence.
"""

from collections.abc import Mapping
from enum import IntEnum

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.editing import Editor
from trtrnn.native import DOMAIN, Op, core

# The kernels pack the inputs whose names start like this once, if they are constants.
PACKED = ("weight_", "scale_", "bias_")

# ONNX Runtime does not tell a node in a subgraph that an outer weight is constant, so this does.
CONSTANT_WEIGHTS = "constant_weights"


class PaddingForm(IntEnum):
    """The values of the attribute padding_form, which says what the input `padding` holds."""

    MASK = 0
    LENGTHS = 1
    ONNX_LENGTHS = 2
    """These are lengths too, but a row of length 0 ends in a zero state."""


class Layout(IntEnum):
    """The values of the attribute output_layout."""

    TIME_FIRST = 0
    BATCH_FIRST = 1
    BY_DIRECTION = 2
    """This is (time, directions, batch, size), which only LSTM, GRU and Elman have."""


def recurrence_of(layer: Op) -> Op:
    return core().nodes[layer.name.replace("Layer", "Recurrence")]


def layer_for(recurrence: Op) -> Op | None:
    return core().layers.get(recurrence.name.replace("Recurrence", "Layer"))


def layer_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the layer nodes of the main graph and its subgraphs."""
    return [n for n in model.graph.all_nodes() if n.domain == DOMAIN and n.op_type in core().layers]


def port_index(node: ir.Node, name: str) -> int:
    """Return the position of an input of one of trtrnn's nodes."""
    return [port.name for port in core().nodes[node.op_type].inputs].index(name)


def named_inputs(node: ir.Node) -> dict[str, ir.Value]:
    """Return the inputs of one of trtrnn's nodes, by the names of their ports."""
    ports = zip(core().nodes[node.op_type].inputs, node.inputs, strict=True)
    return {port.name: value for port, value in ports if value is not None}


def named_attributes(node: ir.Node) -> dict[str, int]:
    """Return the integer attributes of one of trtrnn's nodes, with defaults for those it omits."""
    return {
        spec.name: node.attributes[spec.name].as_int() if spec.name in node.attributes else default
        for spec in core().nodes[node.op_type].attributes
        if not spec.is_list and isinstance(default := spec.default or 0, int)
    }


def set_attribute(node: ir.Node, name: str, value: int) -> None:
    node.attributes[name] = ir.AttrInt64(name, int(value))


def make_node(
    op: Op, inputs: Mapping[str, ir.Value], attributes: Mapping[str, int], name: str | None
) -> ir.Node:
    """Return a node that takes those of the inputs and attributes that its op has."""
    values: dict[str, int | str] = {spec.name: int(attributes[spec.name]) for spec in op.attributes}
    if not op.is_layer:  # Without this, TensorRT would build the function and ignore the plugin.
        values["plugin_namespace"] = DOMAIN
    ports = [inputs[port.name] for port in op.inputs]
    return ir.node(op.name, ports, values, domain=DOMAIN, num_outputs=len(op.outputs), name=name)


def scale_of(weight: str) -> str:
    """Return the name of the port that scales a weight's rows, such as scale_ih for weight_ih."""
    return weight.replace("weight_", "scale_")


def weights_among(inputs: Mapping[str, ir.Value]) -> list[str]:
    return [name for name in inputs if name.startswith("weight_")]


def unit_scales(g: Editor, inputs: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
    """Return the scales of floating-point weights, which are never read."""
    one = g.shared_weight(np.ones(1, np.float32), "one")
    return dict.fromkeys(map(scale_of, weights_among(inputs)), one)
