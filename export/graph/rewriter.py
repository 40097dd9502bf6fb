"""Replacing the recurrences of any ONNX file with trtrnn's nodes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.cell.errors import Refusal
from trtrnn.export.graph.cell_nodes import is_cell
from trtrnn.export.graph.declarations import declare_outputs
from trtrnn.export.graph.editing import Editor, inline_functions
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.layer_fusion import fuse_layers, store_weights
from trtrnn.export.graph.layer_neighbours import absorb_neighbours
from trtrnn.export.graph.layer_splitting import split_layer
from trtrnn.export.graph.layers import layer_nodes
from trtrnn.export.graph.lifting.lifter import IN_A_MAP, lift_recurrences, nodes_in_maps
from trtrnn.export.graph.lifting.scope import scope_before
from trtrnn.export.graph.lifting.shapes import Shapes, declared_shapes
from trtrnn.export.graph.lifting.stock_cells import lift_stock_node
from trtrnn.export.graph.node_checks import check_nodes
from trtrnn.export.graph.onnx_api import infer_shapes
from trtrnn.export.graph.opset import upgraded
from trtrnn.export.graph.other_recurrences import other_recurrences
from trtrnn.export.graph.precision import separate_transposes
from trtrnn.export.graph.quantization import Quantization, quantize_layer
from trtrnn.export.graph.quantized_lstm import (
    Scales,
    dequantize,
    is_quantized_lstm,
    quantized_fault,
)
from trtrnn.export.graph.queries import LAYOUT_OPS, custom_nodes, functions_containing, is_onnx_op
from trtrnn.export.graph.stock import STOCK, StockNode, type_of
from trtrnn.export.graph.stock_replacement import fits_a_layer, replace_node
from trtrnn.native import DType


@dataclass(frozen=True)
class RewriteReport:
    """What `rewrite` did, by the names of the nodes."""

    replaced: tuple[str, ...]
    """The stock nodes, loops and written-out steps that became trtrnn's nodes. With `standard`,
    trtrnn's nodes that became standard ones."""
    kept: dict[str, str]
    """The stock nodes that stay as they were, or with `standard`, the nodes of other domains that
    do, with the reason for each."""
    other_recurrences: dict[str, str] = field(default_factory=dict)
    """The loops and other recurrences that stay, with the reason for each."""
    quantization: Quantization | None = None
    """Which layers `quantize` narrowed, and their size before and after."""
    error: float | None = None
    """The largest difference from the results before, if the file was verified."""
    tolerance: float | None = None
    """The limit for that error."""
    operators: dict[str, str] = field(default_factory=dict)
    """With `standard`, what each replaced node became: LSTM, GRU, RNN, Scan or Tile."""


class Rewritten(NamedTuple):
    model: ir.Model
    report: RewriteReport
    unfused: dict[str, str]
    """The recurrent nodes that are no layer nodes, with the reason for each."""


def rewrite_model(
    model: ir.Model, *, freezes_weights: bool = False, quantizes: bool = False
) -> Rewritten:
    """Give a model trtrnn's nodes. Use only the result, since `model` is changed too.

    Each new node has the name of the node that it replaces. The nodes that an earlier release
    wrote become layer nodes too. With `freezes_weights`, a recurrence's weights become constants
    where the file lets a run override them. `quantizes` says that they will then be narrowed.
    """
    check_nodes(model)
    inline_functions(model, functions_containing(model, _is_recurrent))
    model.graph.sort()  # This also refuses a cycle, around which the passes would walk forever.
    declared = declared_shapes(model)
    model, too_old = _upgraded_if_needed(model)
    model, replaced, left = lift_recurrences(model, declared, quantizes=quantizes)
    g, shapes = Editor(model), Shapes(model, declared)
    kept: dict[str, str] = {}
    in_int8: dict[str | None, Scales] = {}
    in_maps = nodes_in_maps(model)
    for node in _typed_recurrent_nodes(model):
        if node.graph is None:  # It only gave a shape to a node that needs none now.
            continue
        if not node.name or node.name in (*replaced, *kept):
            node.name = g.name(node.op_type)
        if reason := f"it {IN_A_MAP}" if node in in_maps else _fault(node) or too_old:
            kept[node.name] = reason
            continue
        for weight in node.inputs[1:4] if freezes_weights else ():
            _freeze(model, weight)
        try:
            in_int8 |= _replace_stock_node(g, shapes, node)
            replaced.append(node.name)
        except Refusal as refusal:
            kept[node.name] = f"it {refusal}"
    for node in filter(is_cell, custom_nodes(model)) if freezes_weights else ():
        _freeze(model, node.inputs[1])
    unfused = kept | fuse_layers(model)
    g = Editor(model)
    for node in (node for node in layer_nodes(model) if node.name in in_int8):
        quantize_layer(g, node, DType.INT8, in_int8[node.name])
    others = other_recurrences(model, left)
    if replaced:
        separate_transposes(model)
    declare_outputs(model)
    attach_functions(model)
    return Rewritten(model, RewriteReport(tuple(replaced), kept, others), unfused | others)


def _upgraded_if_needed(model: ir.Model) -> tuple[ir.Model, str | None]:
    """Return the model, and why its nodes must stay. Only a plain layer makes that an error."""
    nodes = [node for node in _typed_recurrent_nodes(model) if _fault(node) is None]
    plain = (node for node in nodes if not is_quantized_lstm(node))
    if custom_nodes(model) or any(fits_a_layer(StockNode(node)) for node in plain):
        return upgraded(model), None
    try:
        return upgraded(model.clone()) if nodes else model, None
    except ValueError as error:
        return model, str(error).removesuffix(".")


def _replace_stock_node(g: Editor, shapes: Shapes, node: ir.Node) -> dict[str | None, Scales]:
    """Replace a valid node. If it was in int8, return its scales by the names of the new nodes."""
    scales, names = None, [str(node.name)]
    if is_quantized_lstm(node):
        node, scales = dequantize(g, node)
    if fits_a_layer(StockNode(node)):
        layer = replace_node(g, node)
        obstacle = store_weights(g, layer)
        absorb_neighbours(g, layer)
        if obstacle:
            split_layer(g, layer)
    else:
        with scope_before(node, g, shapes) as scope:
            names = lift_stock_node(scope, node)
    return dict.fromkeys(names, scales) if scales else {}


def _fault(node: ir.Node) -> str | None:
    return quantized_fault(node) if is_quantized_lstm(node) else StockNode(node).fault()


def _freeze(model: ir.Model, value: ir.Value | None) -> None:
    """Remove from the graph's inputs the initializers that this value only rearranges."""
    if value and value.is_initializer() and value in model.graph.inputs:
        model.graph.inputs.remove(value)
    if value and (node := value.producer()) and is_onnx_op(node, *LAYOUT_OPS, "Cast"):
        for operand in node.inputs:
            _freeze(model, operand)


def _is_recurrent(node: ir.Node) -> bool:
    return is_onnx_op(node, *STOCK) or is_quantized_lstm(node)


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
