"""Naming the recurrences that `rewrite` has no replacement for, so that its report hides none."""

import re
from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from trtrnn.export.graph.control_flow import nodes_inside
from trtrnn.export.graph.data_flow import DataFlow, carried, operand, reads_elements
from trtrnn.export.graph.queries import is_fallback, is_onnx_op
from trtrnn.export.graph.recurrences import CONTRIB_DOMAIN
from trtrnn.export.graph.written_cells import written_cells
from trtrnn.native import DOMAIN

_LEFT = "and only LSTM, GRU and RNN nodes can be replaced"
_KEEPING_A_WEIGHT = ("Transpose", "Identity", "Cast")
_RECURRENT_NAME = re.compile(r"LSTM|GRU|RNN|[Ll]stm|[Gg]ru|[Rr]nn|[Rr]ecurren")


def other_recurrences(model: ir.Model) -> dict[str, str]:
    """Return each loop, foreign recurrent operator and written-out cell, with why it stays."""
    # The loops in trtrnn's own functions are the fallbacks of nodes that are already replaced.
    functions = [function for function in model.functions.values() if not is_fallback(function)]
    places = [(model.graph, ""), *((f.graph, f" in the function {f.name}") for f in functions)]
    reasons = [
        (_name_of(node) + place, reason)
        for graph, place in places
        for node in graph.all_nodes()
        if (reason := _reason(model, node))
    ]
    found: dict[str, str] = {}
    for name, reason in (*reasons, *_written_out(model)):
        found[f"{name} ({len(found) + 1})" if name in found else name] = reason
    return found


def _name_of(node: ir.Node) -> str:
    output = next((value.name for value in node.outputs if value.name), "")
    return node.name or f"the {node.op_type} that computes {output!r}"


def _reason(model: ir.Model, node: ir.Node) -> str | None:
    if is_onnx_op(node, "Scan", "Loop"):
        if not carried(node):
            return f"it is a {node.op_type} that carries no state, and so is no recurrence"
        if any(inner.domain == DOMAIN for inner in nodes_inside(node)):
            return f"it is a {node.op_type}, and only the recurrent nodes inside it can be replaced"
        return f"it is a {node.op_type} over a cell in plain operators, {_LEFT}"
    is_foreign = node.domain not in ("", DOMAIN) and node.op_identifier() not in model.functions
    if is_foreign and _RECURRENT_NAME.search(node.op_type):
        if (node.domain, node.op_type) == (CONTRIB_DOMAIN, "DynamicQuantizeLSTM"):
            return "it is a quantized LSTM. Rewrite the float file with --quantize int8"
        return f"it is {node.domain}::{node.op_type}, which is not one of ONNX's own operators"
    return None


def _written_out(model: ir.Model) -> list[tuple[str, str]]:
    """Return the cells in plain operators: the unrolled ones, or else the single steps."""
    flow = DataFlow(model)
    loops = (node for node in flow.nodes if is_onnx_op(node, "Scan", "Loop"))
    in_loops = {inner for node in loops for inner in nodes_inside(node)}
    # Each step of an unrolled cell would be found as a single one too.
    return list(_unrolled(flow)) or [
        (_name_of(cell.update), f"it is part of one {cell.kind} step in plain operators, {_LEFT}")
        for cell in written_cells(flow)
        if cell.update not in in_loops
    ]


def _unrolled(flow: DataFlow) -> Iterator[tuple[str, str]]:
    """Yield the first of each chain of matrix products that share their weight."""
    products: dict[ir.Value, list[ir.Node]] = defaultdict(list)
    for node in flow.nodes:
        weight = operand(node, 1) if is_onnx_op(node, "MatMul", "Gemm") else None
        while weight and (maker := weight.producer()) and is_onnx_op(maker, *_KEEPING_A_WEIGHT):
            weight = operand(maker, 0)
        if weight and ir.convenience.get_const_tensor(weight) is not None:
            products[weight].append(node)
    for weight, (first, *later) in products.items():
        steps, edges = set(later), flow.walk(first.outputs[0], reads_elements)
        if steps and any(edge.node in steps for edge in edges):
            chain = f"a chain of {1 + len(later)} products with {weight.name!r}"
            yield _name_of(first), f"it starts {chain}, as in an unrolled cell, {_LEFT}"
