"""Moving trtrnn's nodes out of If branches, so that the If only selects among their results."""

import onnx_ir as ir

from trtrnn.export.graph.control_flow import (
    condition_dependencies,
    enclosing_nodes,
    move_before,
    nodes_inside,
    subgraphs,
)
from trtrnn.export.graph.editing import Editor
from trtrnn.export.graph.queries import LAYOUT_OPS, constant, is_onnx_op
from trtrnn.native import DOMAIN

# These operators may run even though their branch is not taken: a layer's input projection, and
# cheap operators that cannot fail on any value. Anything else, such as a convolutional encoder,
# could cost more than the plugin saves.
_SPECULATIVE_OPS = LAYOUT_OPS | {
    *("MatMul", "Gemm", "Add", "Sub", "Mul", "Neg", "Relu", "Sigmoid", "Tanh"),
    *("Cast", "CastLike", "Constant", "ConstantOfShape", "Range", "Shape", "Split"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Where"),
}


def hoist_nodes(model: ir.Model) -> list[ir.Node]:
    """Move trtrnn's nodes from If branches to the main graph, and return the nodes that moved.

    The model's names must be unique. A node does not leave a loop. Nor does it leave a branch whose
    condition reads a shape, since that condition may be what keeps its inputs' shapes valid.
    """
    editor, around = Editor(model), enclosing_nodes(model)
    nested = [node for node, owners in around.items() if node.domain == DOMAIN and owners]
    hoisted = [node for node in nested if _hoist(model, editor, node)]
    # TensorRT-RTX 1.7 fails on an If inside an If unless they hold a loop. So an inner If that has
    # lost its recurrence moves out too.
    emptied = {owner for node in hoisted for owner in around[node][1:]}
    for node in reversed(around):
        if node in emptied:
            _hoist(model, editor, node)
    return hoisted


def _hoist(model: ir.Model, editor: Editor, node: ir.Node) -> bool:
    around = enclosing_nodes(model)
    if not (owners := around[node]):
        return True
    for owner in owners:
        if not is_onnx_op(owner, "If") or condition_dependencies(model, owner).shapes:
            return False
    needed = _nested_ancestors(node, model.graph)
    if not all(other.domain == DOMAIN or _is_speculative(other) for other in needed):
        return False
    for owner in owners:
        _copy_outputs(editor, owner)
    move_before(owners[0], [other for other in around if other in needed])
    return True


def _nested_ancestors(node: ir.Node, main: ir.Graph) -> set[ir.Node]:
    """Return the node and the nodes outside the main graph that it or its subgraphs depend on."""
    found, pending = {node}, [node]
    while pending:
        readers = {(last := pending.pop()), *nodes_inside(last)}
        earlier = {n for reader in readers for n in reader.predecessors() if n.graph is not main}
        pending += earlier - readers - found
        found.update(pending)
    return found


def _is_speculative(node: ir.Node) -> bool:
    if is_onnx_op(node, "If"):
        return all(map(_is_speculative, nodes_inside(node)))
    if is_onnx_op(node, "Gather"):  # A computed index may be valid only in its own branch.
        return constant(node.inputs[1]) is not None
    return is_onnx_op(node, *_SPECULATIVE_OPS)


def _copy_outputs(editor: Editor, branching: ir.Node) -> None:
    """End each branch with Identity nodes, so that it computes its outputs after others move."""
    for graph in subgraphs(branching):
        for index, value in enumerate(list(graph.outputs)):
            last = value.producer()
            if last is None or not is_onnx_op(last, "Identity") or value.uses():
                copy = ir.val(editor.name("output"), type=value.type, shape=value.shape)
                graph.append(ir.node("Identity", [value], outputs=[copy]))
                graph.outputs[index] = copy
