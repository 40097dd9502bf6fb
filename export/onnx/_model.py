"""Reading an ONNX file, and finding and checking trtrnn's nodes in it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from trtrnn.export._runner import InputSpec
from trtrnn.native import DOMAIN, DOMAIN_VERSION, Attributes, Op, core


def read_graph(path: Path) -> onnx.ModelProto:
    """The model, without any weights that it keeps in other files."""
    try:
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"{path} is not an ONNX file, or is cut short") from error
    if not model.graph.output:
        raise ValueError(f"{path} is not an ONNX file, or is empty")
    return model


def input_specs(model: onnx.ModelProto) -> list[InputSpec]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [_input_spec(value) for value in model.graph.input if value.name not in weights]


def _input_spec(value: onnx.ValueInfoProto) -> InputSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        raise ValueError(
            f"input {value.name!r} must be a tensor, got {value.type.WhichOneof('value')}"
        )
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return InputSpec(value.name, dtype, shape if tensor.HasField("shape") else None)


def custom_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in _walk(model.graph.node) if node.domain == DOMAIN]


def _walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _walk(attribute.g.node)


def attributes_of(node: onnx.NodeProto, op: Op) -> Attributes:
    given = {attribute.name: attribute for attribute in node.attribute}

    def value(name: str, is_list: bool) -> int | tuple[int, ...]:
        found = given.get(name, onnx.AttributeProto())
        if is_list:
            return tuple(found.ints)
        return found.i if found.type == onnx.AttributeProto.INT else ()

    return tuple(value(*spec) for spec in op.attributes)


def check_nodes(model: onnx.ModelProto) -> None:
    """Refuse a node that the core would, since a fallback function checks nothing."""
    for opset in model.opset_import:
        if opset.domain == DOMAIN and opset.version != DOMAIN_VERSION:
            raise ValueError(
                f"the file uses version {opset.version} of {DOMAIN}, and this trtrnn knows version "
                f"{DOMAIN_VERSION}. Upgrade trtrnn."
            )
    table = core().nodes
    for node in custom_nodes(model):
        where = f"node {node.name!r}"
        if node.op_type not in table:
            raise ValueError(f"{where}: the op must be one of {list(table)}, got {node.op_type}")
        op = table[node.op_type]
        for kind, names, ports in (
            ("inputs", node.input, op.inputs),
            ("outputs", node.output, op.outputs),
        ):
            if len(names) != len(ports) or not all(names):
                expected = [port.name for port in ports]
                raise ValueError(
                    f"{where}: {op.name} needs the {kind} {expected}, got {list(names)}"
                )
        try:
            op.rules(attributes_of(node, op))
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
