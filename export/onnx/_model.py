"""Reading an ONNX file, and finding and checking trtrnn's nodes in it."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from trtrnn.export._runner import UNNAMED, InputSpec, Shape, fits, shape_text
from trtrnn.native import DOMAIN, DOMAIN_VERSION, Attributes, DType, Op, core


def read_graph(path: Path) -> onnx.ModelProto:
    """The model, without any weights that it keeps in other files."""
    try:
        model = onnx.load_model(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"{path} is not an ONNX file, or is cut short") from error
    # The opsets come after the graph, so a file that is cut between two fields lacks them.
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"{path} is not an ONNX file, or is empty or cut short")
    external_files(model, path)
    return model


def external_files(model: onnx.ModelProto, path: Path) -> set[Path]:
    """Those that hold the weights of the model at `path`. Each must be there, and whole."""
    attributes = [attribute for node in all_nodes(model) for attribute in node.attribute]
    graphs = [model.graph, *(attribute.g for attribute in attributes)]
    ends: dict[Path, int] = {}
    for tensor in (*(t for g in graphs for t in g.initializer), *(a.t for a in attributes)):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entry = {pair.key: pair.value for pair in tensor.external_data}
            file = path.parent / entry.get("location", "")
            end = int(entry.get("offset") or 0) + int(entry.get("length") or 0)
            ends[file] = max(ends.get(file, 0), end)
    for file, end in ends.items():
        if not file.is_file():
            raise FileNotFoundError(f"{path} keeps its weights in {file}, which is missing")
        if (size := file.stat().st_size) < end:
            raise ValueError(f"{path} needs {end} bytes of weights in {file}, which has {size}")
    return {file.resolve() for file in ends}


def refuse_overwriting_weights(path: Path, *targets: Path | None) -> None:
    """`path` may be any file. Only an ONNX model keeps weights in others."""
    if not (existing := {t.resolve() for t in targets if t and t.exists()}):
        return
    try:
        in_use = external_files(read_graph(path), path)
    except ValueError:
        return
    for file in existing & in_use:
        raise ValueError(f"the output would overwrite {file}, which holds the weights of {path}")


def default_opset(model: onnx.ModelProto) -> int:
    return max((e.version for e in model.opset_import if e.domain in ("", "ai.onnx")), default=0)


def declared_shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    """Of those tensors of the main graph that state one."""
    graph = model.graph
    typed = [(v.name, v.type.tensor_type) for v in (*graph.input, *graph.value_info, *graph.output)]
    shapes = {name: tuple(map(_size, t.shape.dim)) for name, t in typed if t.HasField("shape")}
    return shapes | {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dim.dim_param or UNNAMED


def input_specs(model: onnx.ModelProto) -> list[InputSpec]:
    weights, shapes = {tensor.name for tensor in model.graph.initializer}, declared_shapes(model)
    specs = []
    for value in model.graph.input:
        if not value.type.tensor_type.elem_type:
            kind = value.type.WhichOneof("value")
            raise ValueError(f"input {value.name!r} must be a tensor, got {kind}")
        if value.name not in weights:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            specs.append(InputSpec(value.name, dtype, shapes.get(value.name)))
    return specs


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

    return tuple(value(*spec) for spec in op.attributes)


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


def declared_types(model: onnx.ModelProto) -> dict[str, int]:
    graph = model.graph
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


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
