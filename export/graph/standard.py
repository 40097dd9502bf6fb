"""Turning a model with trtrnn's nodes into one of standard operators alone, with no functions."""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from trtrnn.export.graph.branch_folding import fold_constant_branches
from trtrnn.export.graph.cell_nodes import LAYER, cell_of, is_cell
from trtrnn.export.graph.declarations import declare_outputs, declared_dtype
from trtrnn.export.graph.editing import Editor, inline_functions, make_names_unique
from trtrnn.export.graph.fallbacks.attach import attach_functions, body_of
from trtrnn.export.graph.fallbacks.builder import Values
from trtrnn.export.graph.fallbacks.cells import scanned
from trtrnn.export.graph.layer_fusion import fuse_product
from trtrnn.export.graph.layer_splitting import split_layer
from trtrnn.export.graph.layers import layer_for, layer_nodes, named_attributes
from trtrnn.export.graph.lowering.replacing import replace_node
from trtrnn.export.graph.lowering.specializer import Specializer
from trtrnn.export.graph.lowering.stock_nodes import obstacle, write_stock
from trtrnn.export.graph.node_checks import check_nodes
from trtrnn.export.graph.onnx_api import fill_in_types
from trtrnn.export.graph.precision import separate_transposes
from trtrnn.export.graph.queries import custom_nodes, is_fallback, name_of
from trtrnn.export.graph.stock import STOCK
from trtrnn.native import core

_STOCK_OF = {stock.layer: stock for stock in STOCK.values()}


def to_standard(model: ir.Model) -> dict[str, str]:
    """Replace trtrnn's nodes and every call of a function with standard operators, in place.

    Return the operator that each of trtrnn's nodes became, by the node's name. The model must be at
    opset 18 or later if it has such nodes. Their functions need not be attached.
    """
    became = use_stock_operators(model)
    g = Editor(model)
    for node in layer_nodes(model):
        if node.graph is not None and not is_cell(node):
            split_layer(g, node)
    for node in custom_nodes(model):
        if node.graph is not None:  # Otherwise only nodes that are gone read its results.
            operator = "Scan" if len(node.outputs) > 1 else "Tile"
            became[name_of(node)] = operator
            replace_node(g, node, functools.partial(_write_fallback, node), operator)
    make_names_unique(model)
    separate_transposes(model)
    used = {"", *(node.domain for node in model.graph.all_nodes())}
    for domain in model.opset_imports.keys() - used - {"ai.onnx"}:
        del model.opset_imports[domain]
    return became


def use_stock_operators(model: ir.Model) -> dict[str, str]:
    """Replace the nodes that ONNX's LSTM, GRU or RNN can say, and return which each became.

    This inlines the user's functions, and drops those of trtrnn's remaining nodes.
    """
    check_nodes(model)
    inline_functions(model, own := {f for f in model.functions.values() if not is_fallback(f)})
    model.graph.sort()  # This also refuses a cycle, around which the passes would walk forever.
    if own:
        fold_constant_branches(model)
    make_names_unique(model)  # The report goes by the nodes' names.
    _declare_types(model)
    model.functions.clear()
    g, became = Editor(model), {}
    for node in list(filter(_fits_a_stock_operator, custom_nodes(model))):
        name = name_of(node)
        if node.graph is None:
            continue
        if layer := node if node.op_type in _STOCK_OF else fuse_product(g, node):
            stock, attributes = _STOCK_OF[layer.op_type], named_attributes(layer)
            write = functools.partial(write_stock, stock=stock, attributes=attributes)
            replace_node(g, layer, write, stock.name)
            became[name] = stock.name
    return became


def foreign_nodes(model: ir.Model) -> dict[str, str]:
    """Return the nodes that `to_standard` had to leave, with the reason for each."""
    return {
        name_of(node): f"it is {node.domain}::{node.op_type}, for which the file has no function"
        for node in model.graph.all_nodes()
        if node.domain and not node.domain.startswith("ai.onnx")
    }


def _fits_a_stock_operator(node: ir.Node) -> bool:
    layer = layer_for(core().nodes[node.op_type])
    if layer is None or layer.name not in _STOCK_OF:
        return False
    # ONNX Runtime lacks these operators in float64.
    is_double = any(value and declared_dtype(value) == ir.DataType.DOUBLE for value in node.inputs)
    return not is_double and obstacle(named_attributes(node)) is None


def _declare_types(model: ir.Model) -> None:
    """State the types of our nodes' outputs, which may have to be inferred through functions."""
    declare_outputs(model)
    if any(node.outputs[0].dtype is None for node in custom_nodes(model)):
        attach_functions(model)
        fill_in_types(model)
        declare_outputs(model)


def _write_fallback(node: ir.Node, g: Specializer, inputs: dict[str, Any]) -> Values:
    if not is_cell(node):
        body: Callable[..., Values] = body_of(node.op_type)
        return body(g, **inputs)
    x, weight, *scale, constants, h0 = inputs.values()
    cell = cell_of(node)
    wide = g("CastLike", x, h0), g("CastLike", weight, h0)
    factors = scale[0] if node.op_type == LAYER and cell.is_in_int8 else None
    y, h = scanned(g, cell, *wide, constants, h0, scale=factors)
    return g("CastLike", y, x), h
