"""The types and shapes that a graph declares for its inputs, outputs and other values."""

import numpy as np
import onnx_ir as ir

from trtrnn.export.base.specs import UNNAMED, Shape, TensorSpec
from trtrnn.export.graph.queries import attributes_of
from trtrnn.native import DOMAIN, core


def shape_of(value: ir.Value | None) -> Shape:
    """Return the value's sizes and axis names as a list, which is empty if the rank is unknown."""
    dims = value.shape if value and value.shape else ()
    return [dim if isinstance(dim, int) else dim.value or UNNAMED for dim in dims]


def declared_shape(value: ir.Value) -> Shape | None:
    """Return a tensor's shape, or None if its rank is unknown or the value is not a tensor."""
    if value.const_value is not None:
        return value.const_value.shape.numpy()
    if value.shape is None or not isinstance(value.type, ir.TensorType | None):
        return None
    # Some exporters write -1 for a dynamic axis.
    return tuple(UNNAMED if isinstance(n, int) and n < 0 else n for n in shape_of(value))


def declared_dtype(value: ir.Value) -> ir.DataType | None:
    """Return a tensor's element type, or None if it is unknown or the value is not a tensor."""
    if value.const_value is not None:
        return value.const_value.dtype
    return value.dtype if isinstance(value.type, ir.TensorType) and value.dtype else None


def input_specs(model: ir.Model) -> list[TensorSpec]:
    """Describe the inputs that a run must be given, which leaves out those with a default."""
    specs = []
    for value in model.graph.inputs:
        if (dtype := declared_dtype(value)) is None:
            raise ValueError(f"input {value.name!r} must be a tensor, got {value.type}")
        if not value.is_initializer():
            specs.append(TensorSpec(str(value.name), dtype.numpy(), declared_shape(value)))
    return specs


def output_specs(model: ir.Model) -> list[TensorSpec]:
    """Describe the outputs. One that is not a tensor, or states no type, has the type `object`."""
    specs = []
    for name, value in {str(value.name): value for value in model.graph.outputs}.items():
        dtype = known.numpy() if (known := declared_dtype(value)) else np.dtype(object)
        specs.append(TensorSpec(name, dtype, declared_shape(value)))
    return specs


def declare_outputs(model: ir.Model) -> None:
    """Fill in the missing types and shapes of the outputs of trtrnn's nodes, in subgraphs too."""
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN:
            _declare(node)


def _declare(node: ir.Node) -> None:
    op = core().nodes[node.op_type]
    # The first input may have no declared type. All inputs with its role share that type, and an
    # initializer among them always states it.
    inputs = zip(node.inputs, op.inputs, strict=True)
    types = (v.dtype for v, port in inputs if v and port.role == op.inputs[0].role)
    if (dtype := next(filter(None, types), None)) is None:
        return
    _, rules = op.rules(attributes_of(node, op))
    for value, port, rule in zip(node.outputs, op.outputs, rules, strict=True):
        value.dtype = value.dtype or ir.DataType(op.dtype_of(port, dtype))
        if value.shape is None or (UNNAMED in shape_of(value) and not value.is_graph_output()):
            value.shape = ir.Shape(
                a.factor if a.input < 0 else _size(node.inputs[a.input], a.axis, a.factor)
                for a in rule.axes
            )


def _size(value: ir.Value | None, axis: int, factor: int) -> int | str:
    """Return `factor` times an axis of `value`. An axis with no size or name gets a new name."""
    assert value is not None
    size = dict(enumerate(shape_of(value))).get(axis, UNNAMED)
    if isinstance(size, int) and size >= 0:
        return factor * size
    name = size if isinstance(size, str) and size != UNNAMED else f"{value.name}_dim{axis}"
    return name if factor == 1 else f"{factor}*{name}"
