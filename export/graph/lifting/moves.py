"""The operators that only move elements, or add zeros. They apply to arrays of anything."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.export.graph.onnx_api import evaluate_node
from trtrnn.export.graph.queries import LAYOUT_OPS, is_onnx_op

Array = NDArray[Any]

_MOVES = LAYOUT_OPS | {"Flatten", "Split", "Tile", "GatherElements", "Trilu", "Pad", "ScatterND"}


def is_move(node: ir.Node) -> bool:
    reduction = node.attributes.get_string("reduction", "none")
    return is_onnx_op(node, *_MOVES) and reduction == "none"


def data_of(node: ir.Node) -> list[ir.Value]:
    """Return the inputs whose elements a move copies. The others say where to."""
    count = {"Concat": len(node.inputs), "Pad": 3, "ScatterND": 3}.get(node.op_type, 1)
    return list(filter(None, node.inputs[: count : 1 if node.op_type == "Concat" else 2]))


def moved(
    node: ir.Node,
    data: Callable[[ir.Value], Array],
    argument: Callable[[ir.Value], Array],
    opset: int,
) -> list[Array]:
    """Return a move's outputs, by letting ONNX's evaluator move the elements' positions."""
    sources = data_of(node)
    inputs = {str(v.name): argument(v) for v in node.inputs if v and v not in sources}
    flat = np.zeros(1, np.int64)
    for value in sources:
        array = data(value)
        inputs[str(value.name)] = len(flat) + np.arange(array.size).reshape(array.shape)
        flat = np.concatenate([flat, array.ravel()])
    results = evaluate_node(node, inputs, opset)
    return [flat[positions.ravel()].reshape(positions.shape) for positions in results]
