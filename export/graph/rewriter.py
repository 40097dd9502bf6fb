"""Replacing the LSTM, GRU and RNN nodes of any ONNX file with trtrnn's nodes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.graph.declarations import declare_outputs
from trtrnn.export.graph.editing import Editor, inline_functions
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.layer_fusion import fuse_layers, store_weights
from trtrnn.export.graph.layer_neighbours import absorb_neighbours
from trtrnn.export.graph.layer_splitting import split_layer
from trtrnn.export.graph.node_checks import check_nodes
from trtrnn.export.graph.onnx_api import infer_shapes
from trtrnn.export.graph.opset import upgraded
from trtrnn.export.graph.other_recurrences import other_recurrences
from trtrnn.export.graph.precision import separate_transposes
from trtrnn.export.graph.quantization import Quantization
from trtrnn.export.graph.queries import LAYOUT_OPS, custom_nodes, functions_containing, is_onnx_op
from trtrnn.export.graph.stock import STOCK
from trtrnn.export.graph.stock_replacement import reason_to_keep, replace_node, type_of


@dataclass(frozen=True)
class RewriteReport:
    """What `rewrite` did, by the names of the nodes."""

    replaced: tuple[str, ...]
    """The stock nodes that became trtrnn's."""
    kept: dict[str, str]
    """The stock nodes that stay as they were, with the reason for each."""
    other_recurrences: dict[str, str] = field(default_factory=dict)
    """The loops and other recurrences that are no stock nodes, with the reason why each stays."""
    quantization: Quantization | None = None
    """Which layers `quantize` narrowed, and their size before and after."""
    error: float | None = None
    """The largest difference from the float32 results, if the file was narrowed and verified."""
    tolerance: float | None = None
    """The limit for that error."""


class Rewritten(NamedTuple):
    model: ir.Model
    report: RewriteReport
    unfused: dict[str, str]
    """The recurrent nodes that are no layer nodes, with the reason for each."""


def rewrite_model(model: ir.Model, *, freezes_weights: bool = False) -> Rewritten:
    """Give a model trtrnn's nodes. Use only the result, since `model` is changed too.

    Each new node has the name of the stock node that it replaces. The nodes that an earlier
    release wrote become layer nodes too. With `freezes_weights`, a stock node's weights become
    constants where the file lets a run override them.
    """
    check_nodes(model)
    inline_functions(model, functions_containing(model, _is_recurrent))
    nodes = _typed_recurrent_nodes(model)
    if any(reason_to_keep(node) is None for node in nodes) or custom_nodes(model):
        nodes = _typed_recurrent_nodes(model := upgraded(model))
    editor = Editor(model)
    replaced: list[str] = []
    kept: dict[str, str] = {}
    for node in nodes:
        if not node.name or node.name in (*replaced, *kept):
            node.name = editor.name(node.op_type)
        if reason := reason_to_keep(node):
            kept[node.name] = reason
        else:
            replaced.append(node.name)
            for weight in node.inputs[1:4] if freezes_weights else ():
                _freeze(model, weight)
            layer = replace_node(editor, node)
            obstacle = store_weights(editor, layer)
            absorb_neighbours(editor, layer)
            if obstacle:
                split_layer(editor, layer)
    unfused = kept | fuse_layers(model)
    others = other_recurrences(model)
    if replaced:
        separate_transposes(model)
    declare_outputs(model)
    attach_functions(model)
    return Rewritten(model, RewriteReport(tuple(replaced), kept, others), unfused | others)


def _freeze(model: ir.Model, value: ir.Value | None) -> None:
    """Remove from the graph's inputs the initializers that this value only rearranges."""
    if value and value.is_initializer() and value in model.graph.inputs:
        model.graph.inputs.remove(value)
    if value and (node := value.producer()) and is_onnx_op(node, *LAYOUT_OPS, "Cast"):
        for operand in node.inputs:
            _freeze(model, operand)


def _is_recurrent(node: ir.Node) -> bool:
    return is_onnx_op(node, *STOCK)


def _typed_recurrent_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the stock recurrent nodes, after inferring the type of any that states none."""
    nodes = list(filter(_is_recurrent, model.graph.all_nodes()))
    if any(type_of(node) is None for node in nodes):
        # Only the types are taken from the inferred copy, since its shapes can be wrong.
        copies = filter(_is_recurrent, infer_shapes(model).graph.all_nodes())
        for node, copy in zip(nodes, copies, strict=True):
            if node.inputs and node.inputs[0] and (dtype := type_of(copy)):
                node.inputs[0].dtype = dtype
    return nodes
