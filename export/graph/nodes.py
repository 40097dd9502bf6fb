"""Reading an ONNX file, and finding and checking trtrnn's nodes in it."""

from collections.abc import Iterable, Iterator, Mapping

import onnx
import onnx_ir as ir

from trtrnn.export.base.specs import UNNAMED, Shape, fits, shape_text
from trtrnn.export.graph.ports import declared_shapes, declared_types, shape_of
from trtrnn.native import DOMAIN, DOMAIN_VERSION, Attributes, DType, Op, core


def default_opset(model: onnx.ModelProto) -> int:
    return max((e.version for e in model.opset_import if e.domain in ("", "ai.onnx")), default=0)


def custom_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in all_nodes(model) if node.domain == DOMAIN]


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of subgraphs and functions too."""
    for owner in (model.graph, *model.functions):
        yield from nested_nodes(owner.node)


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nested_nodes(attribute.g.node)


def attributes_of(node: onnx.NodeProto, op: Op) -> Attributes:
    given = {attribute.name: attribute for attribute in node.attribute}

    def value(name: str, is_list: bool) -> int | tuple[int, ...]:
        found = given.get(name, onnx.AttributeProto())
        if is_list:
            return tuple(found.ints)
        return found.i if found.type == onnx.AttributeProto.INT else ()

    return tuple(value(spec.name, spec.is_list) for spec in op.attributes)


def check_nodes(model: onnx.ModelProto) -> None:
    """Refuse a node that the core would, since a fallback function checks nothing."""
    for opset in model.opset_import:
        if opset.domain == DOMAIN and opset.version != DOMAIN_VERSION:
            raise ValueError(
                f"the file uses version {opset.version} of {DOMAIN}, and this trtrnn knows version "
                f"{DOMAIN_VERSION}. Upgrade trtrnn."
            )
    shapes, types = declared_shapes(model), declared_types(model)
    for node in custom_nodes(model):
        try:
            _check_node(node, shapes)
            _check_types(node, types)
        except ValueError as error:
            raise ValueError(f"node {node.name!r}: {error}") from None


def _check_node(node: onnx.NodeProto, shapes: Mapping[str, Shape]) -> None:
    table = core().nodes
    if node.op_type not in table:
        raise ValueError(f"the op must be one of {list(table)}, got {node.op_type}")
    op = table[node.op_type]
    for kind, names, ports in (
        ("inputs", node.input, op.inputs),
        ("outputs", node.output, op.outputs),
    ):
        if len(names) != len(ports) or not all(names):
            expected = [port.name for port in ports]
            raise ValueError(f"{op.name} needs the {kind} {expected}, got {list(names)}")
    rules, _ = op.rules(attributes_of(node, op))
    for name, port, rule in zip(node.input, op.inputs, rules, strict=True):
        # Only the sizes that the attributes fix can be judged before a run.
        wanted = [axis.factor if axis.input < 0 else axis.name for axis in rule.axes]
        if name in shapes and not fits(shapes[name], wanted):
            raise ValueError(
                f"{op.name}: by the attributes, {port.name} must be {shape_text(wanted)}, "
                f"got {shape_text(shapes[name])}"
            )


def _check_types(node: onnx.NodeProto, types: Mapping[str, int]) -> None:
    op, first = core().nodes[node.op_type], types.get(node.input[0])
    if not first:
        return
    text = onnx.TensorProto.DataType.Name
    floats = [dtype for dtype in DType if dtype != DType.INT32]
    for name, port in zip(node.input, op.inputs, strict=True):
        allowed = floats if port is op.inputs[0] else [op.dtype_of(port, first)]
        if types.get(name) and types[name] not in allowed:
            expected = " or ".join(map(text, allowed))
            raise ValueError(f"{op.name}: {port.name} must be {expected}, got {text(types[name])}")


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
