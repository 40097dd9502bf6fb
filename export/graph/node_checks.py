"""Checking trtrnn's nodes in a model against the op table, before any runtime sees them."""

import onnx_ir as ir

from trtrnn.export.base.specs import fits, shape_text
from trtrnn.export.graph.declarations import declared_dtype, declared_shape
from trtrnn.export.graph.queries import attributes_of, custom_nodes
from trtrnn.native import DOMAIN, DOMAIN_VERSION, WEIGHT_ROLE, DType, Op, core


def check_nodes(model: ir.Model) -> None:
    """Raise a ValueError for a node that the kernels would refuse.

    A fallback function checks nothing, so it would fail obscurely or compute something else.
    """
    if (version := model.opset_imports.get(DOMAIN, DOMAIN_VERSION)) != DOMAIN_VERSION:
        raise ValueError(
            f"the file uses version {version} of {DOMAIN}, and this trtrnn knows version "
            f"{DOMAIN_VERSION}. Upgrade trtrnn."
        )
    for node in custom_nodes(model):
        table = core().nodes
        try:
            if node.op_type not in table:
                raise ValueError(f"the op must be one of {list(table)}, got {node.op_type}")
            op = table[node.op_type]
            _check_counts(node, op)
            _check_attributes_and_shapes(node, op)
            _check_types(node, op)
        except ValueError as error:
            raise ValueError(f"node {node.name!r}: {error}") from None


def _check_counts(node: ir.Node, op: Op) -> None:
    for kind, values, ports in (
        ("inputs", node.inputs, op.inputs),
        ("outputs", node.outputs, op.outputs),
    ):
        names = [value.name if value else "" for value in values]
        if len(names) != len(ports) or not all(names):
            expected = [port.name for port in ports]
            raise ValueError(f"{op.name} needs the {kind} {expected}, got {names}")


def _takes_attributes_from_a_call(node: ir.Node) -> bool:
    """Return whether the node is in a function, of which each call gives it other attributes."""
    return any(attribute.is_ref() for attribute in node.attributes.values())


def _check_attributes_and_shapes(node: ir.Node, op: Op) -> None:
    if _takes_attributes_from_a_call(node):
        return
    rules, _ = op.rules(attributes_of(node, op))
    for value, port, rule in zip(filter(None, node.inputs), op.inputs, rules, strict=True):
        # Only the sizes that the attributes fix can be judged before a run.
        wanted = [axis.factor if axis.input < 0 else axis.name for axis in rule.axes]
        if (shape := declared_shape(value)) is not None and not fits(shape, wanted):
            raise ValueError(
                f"{op.name}: by the attributes, {port.name} must be {shape_text(wanted)}, "
                f"got {shape_text(shape)}"
            )


def _check_types(node: ir.Node, op: Op) -> None:
    dtypes = [declared_dtype(value) for value in filter(None, node.inputs)]
    if (first := dtypes[0]) is None:
        return
    floats: list[int] = [DType.FLOAT32]
    if not op.is_layer:
        floats += [DType.FLOAT16, DType.FLOAT64, DType.BFLOAT16]
    for dtype, port in zip(dtypes, op.inputs, strict=True):
        if port.role == WEIGHT_ROLE and _takes_attributes_from_a_call(node):
            continue
        attributes = attributes_of(node, op) if port.role == WEIGHT_ROLE else ()
        allowed = floats if port is op.inputs[0] else [op.dtype_of(port, first, attributes)]
        if dtype is not None and dtype not in allowed:
            expected = " or ".join(ir.DataType(number).name for number in allowed)
            raise ValueError(f"{op.name}: {port.name} must be {expected}, got {dtype.name}")
