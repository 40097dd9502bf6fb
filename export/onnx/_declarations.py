"""Stating the types and shapes of our nodes' outputs, which a runtime cannot infer.

ONNX Runtime's TensorRT provider cuts the graph at each of our nodes. It refuses the file unless
every axis of every tensor on a cut has a size or a name.
"""

import onnx_ir as ir

from trtrnn.export._runner import UNNAMED
from trtrnn.export.onnx._axes import shape_of
from trtrnn.export.onnx._model import attributes_of
from trtrnn.native import DOMAIN, core


def declare_outputs(model: ir.Model) -> None:
    """Complete what the file says of each output of trtrnn's nodes, in subgraphs too."""
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN:
            _declare(node)


def _declare(node: ir.Node) -> None:
    op = core().nodes[node.op_type]
    # Every input of the first one's role has its type, and a weight always states its own.
    inputs = zip(node.inputs, op.inputs, strict=True)
    types = (v.dtype for v, port in inputs if v and port.role == op.inputs[0].role)
    if (dtype := next(filter(None, types), None)) is None:
        return
    _, rules = op.rules(attributes_of(ir.to_proto(node), op))
    for value, port, rule in zip(node.outputs, op.outputs, rules, strict=True):
        value.dtype = value.dtype or ir.DataType(op.dtype_of(port, dtype))
        if value.shape is None or (UNNAMED in shape_of(value) and not value.is_graph_output()):
            value.shape = ir.Shape(
                a.factor if a.input < 0 else _size(node.inputs[a.input], a.axis, a.factor)
                for a in rule.axes
            )


def _size(value: ir.Value | None, axis: int, factor: int) -> int | str:
    """Return `factor` times an axis of `value`. One that the file leaves open gets a new name."""
    assert value is not None
    size = dict(enumerate(shape_of(value))).get(axis, UNNAMED)
    if isinstance(size, int) and size >= 0:
        return factor * size
    name = size if isinstance(size, str) and size != UNNAMED else f"{value.name}_dim{axis}"
    return name if factor == 1 else f"{factor}*{name}"
