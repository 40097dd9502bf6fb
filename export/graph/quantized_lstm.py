"""ONNX Runtime's DynamicQuantizeLSTM, which is a stock LSTM whose weights are bytes."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.export.graph.data_flow import operand
from trtrnn.export.graph.editing import Editor, replace_outputs
from trtrnn.export.graph.queries import constant
from trtrnn.export.graph.recurrences import CONTRIB_DOMAIN
from trtrnn.export.graph.stock import STOCK, StockNode

Scales = dict[str, NDArray[np.float32]]

# These are the positions of each weight, of its scale and of its zero point, by our layer's port.
_WEIGHTS = {"weight_ih": (1, 8, 9), "weight_hh": (2, 10, 11)}


def is_quantized_lstm(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (CONTRIB_DOMAIN, "DynamicQuantizeLSTM")


def quantized_fault(node: ir.Node) -> str | None:
    """Return why the node cannot be replaced, or None if it can."""
    given = StockNode(node, "LSTM")
    for name, positions in zip("WR", _WEIGHTS.values(), strict=True):
        weight, scale, zero = (constant(operand(node, i)) for i in positions)
        if weight is None or scale is None or zero is None:
            return "its weights, scales or zero points are missing, or a run may change them"
        fitting = (weight.shape[:1], weight.shape[::2]) if weight.ndim == 3 else ()
        if weight.itemsize != 1 or scale.shape not in fitting or zero.shape not in fitting:
            return "its weights, scales and zero points do not fit each other"
        if not np.isfinite(scale).all():
            return "its scales are not finite"
        given.inputs[name] = ir.val(name, const_value=ir.tensor(weight.swapaxes(1, 2)))
    return given.fault()


def dequantize(g: Editor, node: ir.Node) -> tuple[ir.Node, Scales]:
    """Replace the node with a stock LSTM. Return that, and the scales of a layer node's rows."""
    g.before(node)
    weights, scales = [], {}
    for port, positions in _WEIGHTS.items():
        weight, scale, zero = (np.asarray(constant(node.inputs[i])) for i in positions)
        directions, _, rows = weight.shape
        scale, zero = (x.reshape(directions, 1, -1).astype(np.float32) for x in (scale, zero))
        weights.append(g.weight(((weight - zero) * scale).swapaxes(1, 2), port))
        by_gate: Any = np.broadcast_to(scale, (directions, 1, rows)).reshape(directions, 4, -1)
        scales[port] = by_gate[:, STOCK["LSTM"].gates].ravel()
    inputs, count = [node.inputs[0], *weights, *node.inputs[3:8]], len(node.outputs)
    attributes = node.attributes.values()
    plain = g.add(ir.Node("", "LSTM", inputs, attributes, num_outputs=count, name=node.name))
    replace_outputs(node, plain.outputs)
    return plain, scales
