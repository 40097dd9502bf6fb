"""Naming the recurrences that `rewrite` has no replacement for, so that its report hides none."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import onnx_ir as ir

from trtrnn.export.graph.data_flow import DataFlow, operand, reads_elements
from trtrnn.export.graph.quantized_lstm import is_quantized_lstm
from trtrnn.export.graph.queries import all_nodes, is_onnx_op, name_of
from trtrnn.export.graph.written_cells import written_cells
from trtrnn.native import DOMAIN

_KEEPING_A_WEIGHT = ("Transpose", "Identity", "Cast", "DequantizeLinear")
_NARROW_PRODUCTS = ("MatMulInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits")
_RECURRENT_NAME = re.compile(r"LSTM|GRU|RNN|[Ll]stm|[Gg]ru|[Rr]nn|[Rr]ecurren")


def other_recurrences(model: ir.Model, left: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Return the reasons in `left`, with those of foreign operators and of other unrolled cells."""
    foreign = [
        (name_of(n), f"it is {n.domain}::{n.op_type}, which is not one of ONNX's own operators")
        for n in all_nodes(model)
        if n.domain not in ("", DOMAIN)
        and n.op_identifier() not in model.functions
        and _RECURRENT_NAME.search(n.op_type)
        and not is_quantized_lstm(n)
    ]
    found: dict[str, str] = {}
    for name, reason in (*left, *foreign, *_unrolled(DataFlow(model))):
        found[f"{name} ({len(found) + 1})" if name in found else name] = reason
    return found


def _unrolled(flow: DataFlow) -> Iterator[tuple[str, str]]:
    """Yield the first of each chain of products that share their weight, but for gated cells."""
    updates = {cell.update for cell in written_cells(flow)}
    products: dict[ir.Value, list[ir.Node]] = defaultdict(list)
    for node in flow.nodes:
        is_product = is_onnx_op(node, "MatMul", "Gemm") or node.op_type in _NARROW_PRODUCTS
        weight = operand(node, 1) if is_product else None
        while weight and (maker := weight.producer()) and is_onnx_op(maker, *_KEEPING_A_WEIGHT):
            weight = operand(maker, 0)
        if weight and ir.convenience.get_const_tensor(weight) is not None:
            products[weight].append(node)
    for weight, (first, *later) in products.items():
        ends = set() if (is_narrow := first.op_type in _NARROW_PRODUCTS) else updates
        edges = flow.walk(first.outputs[0], partial(_goes_on, ends))
        if (steps := set(later)) and any(edge.node in steps for edge in edges):
            chain = f"a chain of {1 + len(later)} products with {weight.name!r}"
            kind = "already quantized" if is_narrow else "no LSTM or GRU"
            yield name_of(first), f"it starts {chain}, as in an unrolled cell that is {kind}"


def _goes_on(ends: set[ir.Node], node: ir.Node, index: int) -> bool:
    return node not in ends and reads_elements(node, index)
