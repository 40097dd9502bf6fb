"""Making a CellLayer of a CellRecurrence, and splitting either into products and a loop."""

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.cell_nodes import LAYER, RECURRENCE, cell_of, is_cell, make_cell_node
from trtrnn.export.graph.editing import Editor, prune, replace_outputs
from trtrnn.export.graph.fallbacks.builder import Builder, Values
from trtrnn.export.graph.fallbacks.cells import hoisted
from trtrnn.export.graph.queries import is_onnx_op

_WIDE = (ir.DataType.FLOAT, ir.DataType.DOUBLE)


def fuse_cell(g: Editor, node: ir.Node) -> str | None:
    """Replace a CellRecurrence with a CellLayer, or return why it cannot be one."""
    x, weight, constants, h0 = filter(None, node.inputs)
    if (array := g.compute(weight)) is None:
        return "its weights are inputs of the graph, or are computed in it"
    if array.dtype != np.float32:
        return f"it computes in {array.dtype}, and not in float32"
    g.before(node)
    if constants.producer() and (folded := g.compute(constants)) is not None:
        constants = g.shared_weight(folded, "constants")
    weight = g.shared_weight(array, "weight_flat")
    inputs = [x, weight, g.shared_weight(np.ones(1, np.float32), "one"), constants, h0]
    name = node.name and node.name.replace(RECURRENCE, LAYER)
    replace_outputs(node, g.add(make_cell_node(LAYER, inputs, cell_of(node), name)).outputs)
    return None


def split_cell(g: Editor, node: ir.Node) -> None:
    """Replace a cell's node with standard nodes and a CellRecurrence, which takes its name."""
    x, weight, *others, constants, h0 = filter(None, node.inputs)
    cell, written = cell_of(node), Builder()
    dtype = ir.DataType.FLOAT if node.op_type == LAYER else x.dtype or weight.dtype
    if cell.weight_type:
        weight = written("Cast", weight, to=int(ir.DataType.FLOAT))
    inputs = x, weight, next(iter(others), weight), constants, h0
    outputs = hoisted(written, cell, *inputs, may_be_narrow=dtype not in _WIDE)
    _insert(g, node, written, outputs, dtype)


def _insert(
    g: Editor, node: ir.Node, written: Builder, outputs: Values, dtype: ir.DataType | None
) -> None:
    """Put the builder's nodes in place of a cell's. `dtype` is the type of their products."""
    # Each of the node's outputs needs a new value, to give its name to.
    outputs = [v if v.producer() in written.nodes else written("Identity", v) for v in outputs]
    g.before(node)
    for new in written.nodes:
        new.name = node.name if is_cell(new) else None
        g.add(new)
    replace_outputs(node, outputs)
    for new in written.nodes:
        if new.graph is not None and (is_cell(new) or is_onnx_op(new, "MatMul")):
            _settle_inputs(g, new, dtype)
    for new in reversed(written.nodes):
        prune(new.outputs[0])


def _settle_inputs(g: Editor, node: ir.Node, dtype: ir.DataType | None) -> None:
    """Store the weights of a product or a loop, and state the types that `autocast` looks for."""
    g.before(node)
    for index, value in enumerate(node.inputs):
        assert value is not None
        if index and value.producer() and (array := g.compute(value)) is not None:
            node.replace_input_with(index, g.shared_weight(array, "weight"))
            prune(value)
        elif index < 2 and dtype and value.dtype is None:
            value.dtype = dtype
