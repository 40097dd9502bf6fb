"""Reading and writing ONNX files, and the external files that may hold their weights."""

import gc
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from trtrnn.export.base.files import write_error
from trtrnn.export.graph.onnx_api import MOST_SHAPE_ELEMENTS
from trtrnn.export.graph.outline import deserialize_outline
from trtrnn.export.graph.stock import STOCK
from trtrnn.export.graph.tensor_checks import check_tensor, external_range

# A protobuf message cannot exceed 2 GiB, and the graph needs some of that room.
EMBEDDED_BYTES = 2_000_000_000

# These are the keys of `model.meta` under which reading a file notes facts about it.
_WEIGHT_FILES, _DTYPES = "trtrnn.weight_files", "trtrnn.dtypes"


def read_model(path: Path) -> ir.Model:
    """Read a whole model, for editing. External weights stay on disk until they are used."""
    proto, files = _parse(path)
    # onnx_ir would silently drop sparse initializers.
    if any(graph.sparse_initializer for graph in _graphs_in(proto)):
        raise ValueError(
            f"{path} cannot be edited or built, because sparse initializers are not supported. "
            "Store them as dense tensors."
        )
    return _deserialized(proto, files, path)


def read_without_weights(path: Path) -> ir.Model:
    """Read a model's graph with only its small tensors' values. It cannot be run or saved.

    Unlike `read_model`, this takes a file with maps or sparse initializers, and leaves those out.
    """
    proto, files = _parse(path)
    for _, tensor in _tensors_in(proto):
        if math.prod(tensor.dims) > MOST_SHAPE_ELEMENTS:
            empty = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            tensor.CopyFrom(empty)
    for graph in _graphs_in(proto):
        for info in (*graph.input, *graph.value_info, *graph.output):
            if not info.type.HasField("tensor_type"):
                info.ClearField("type")
        graph.initializer.extend(
            onnx.TensorProto(name=s.values.name, data_type=s.values.data_type, dims=[0])
            for s in graph.sparse_initializer
        )
    return _deserialized(proto, files, path)


def _deserialized(proto: onnx.ModelProto, files: set[Path], path: Path) -> ir.Model:
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:  # Each enclosing graph and node wraps the error once more.
            cause = cause.__cause__
        if isinstance(cause, NotImplementedError):
            raise ValueError(f"{path} cannot be edited with onnx_ir: {cause}") from error
        raise ValueError(f"{path} is not a valid ONNX model: {cause}") from error
    if files:
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            ir.external_data.set_base_dir(graph, path.parent)
    model.meta[_WEIGHT_FILES] = files
    return model


def read_outline(path: Path, keep: Callable[[str], bool] = STOCK.__contains__) -> ir.Model:
    """Read enough of a model to check and describe it, much faster than `read_model` does.

    The outline has the model's opsets, inputs, outputs and functions, and no weights. Its nodes are
    the custom ones, the calls of functions, those whose operator `keep` accepts (by default LSTM,
    GRU and RNN), and the If, Loop and Scan nodes around any of these. They have their numeric and
    string attributes and their inputs' types and shapes, but they are not connected to each other.
    So an outline cannot be edited, run or saved.
    """
    proto, files = _parse(path)
    try:
        outline = deserialize_outline(proto, keep)
    except TypeError as error:  # Protobuf gives bytes for a name that is not valid UTF-8.
        raise ValueError(f"{path} is not a valid ONNX model: {error}") from error
    graph = proto.graph
    values = (*graph.input, *graph.value_info, *graph.output)
    dtypes = {value.type.tensor_type.elem_type for value in values}
    outline.meta[_DTYPES] = dtypes | {tensor.data_type for tensor in graph.initializer}
    outline.meta[_WEIGHT_FILES] = files
    return outline


def weight_files(model: ir.Model) -> set[Path]:
    """Return the external weight files of a model from `read_model` or `read_outline`."""
    return set(model.meta[_WEIGHT_FILES])


def declared_dtypes(outline: ir.Model) -> set[int]:
    """Return the element types in the main graph of the file that `read_outline` read."""
    return set(outline.meta[_DTYPES])


def _parse(path: Path) -> tuple[onnx.ModelProto, set[Path]]:
    try:
        proto = onnx.load_model(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"{path} is not an ONNX file, or is cut short") from error
    # The opsets come after the graph, so a file that is cut between two fields lacks them.
    if not proto.graph.output or not proto.opset_import:
        raise ValueError(f"{path} is not an ONNX file, or is empty or cut short")
    for name, tensor in _tensors_in(proto):
        try:
            check_tensor(tensor)
        except ValueError as error:
            raise ValueError(f"{path} is damaged: its tensor {name!r} {error}") from None
    return proto, _checked_weight_files(proto, path)


def _checked_weight_files(proto: onnx.ModelProto, path: Path) -> set[Path]:
    """Return the files that hold external weights, or raise if one is missing or too short."""
    ends: dict[Path, tuple[int, str]] = {}
    for name, tensor in _tensors_in(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            location, offset, length = external_range(tensor)
            file = path.parent / location
            ends[file] = max(ends.get(file, (0, "")), (offset + length, name))
    for file, (end, name) in ends.items():
        if not file.is_file():
            raise FileNotFoundError(f"{path} keeps its weights in {file}, which is missing")
        if (size := file.stat().st_size) < end:
            raise ValueError(
                f"{path} needs {end} bytes of weights in {file}, which has {size}, so its tensor "
                f"{name!r} is cut short"
            )
    return {file.resolve() for file in ends}


def _graphs_in(proto: onnx.ModelProto) -> list[onnx.GraphProto]:
    """Return the main graph and every subgraph, including those inside functions."""
    attributes = (a for node in _nodes_in(proto.graph, *proto.functions) for a in node.attribute)
    return [proto.graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))]


def _tensors_in(proto: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    """Yield every tensor with its name, which for a Constant is that of the node's output."""
    yield from ((tensor.name, tensor) for tensor in proto.graph.initializer)
    for node in _nodes_in(proto.graph, *proto.functions):
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield next(iter(node.output), node.name), attribute.t
            elif attribute.HasField("g"):
                yield from ((tensor.name, tensor) for tensor in attribute.g.initializer)


def _nodes_in(*owners: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """Yield every node, including the nodes of subgraphs."""
    for owner in owners:
        for node in owner.node:
            yield node
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from _nodes_in(attribute.g)


def refuse_overwriting_weights(path: Path, *targets: Path | None) -> None:
    """Raise if a target holds external weights of `path`, which need not be an ONNX file."""
    if not (existing := {t.resolve() for t in targets if t and t.exists()}):
        return
    try:
        _, in_use = _parse(path)
    except ValueError:
        return
    for file in existing & in_use:
        raise ValueError(f"the output would overwrite {file}, which holds the weights of {path}")


def data_name_for(model: ir.Model, source: Path, target: Path) -> str | None:
    """Name the weight file for a copy of a model, or return None if it has no external weights.

    The name avoids the source's weight files, unless the target replaces the source.
    """
    if not (in_use := weight_files(model)):
        return None
    name = f"{target.name}.data"
    while source.resolve() != target.resolve() and target.with_name(name).resolve() in in_use:
        name += "_"
    return name


def save(model: ir.Model, path: Path, *, data_name: str | None = None) -> None:
    """Write a model, with its weights in a second file if they are too large for one.

    If `data_name` is given, the weights go to the file of that name whatever their size.
    """
    weights = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > EMBEDDED_BYTES:
        data_name = data_name or f"{path.name}.data"
    begun: list[str | None] = []
    try:
        ir.save(
            model,
            path,
            format="protobuf",  # Otherwise a name that ends in .json or .txt would get text.
            external_data=data_name,
            callback=lambda tensor, _: begun.append(tensor.name),
        )
    except OSError as error:
        if not begun or path.exists():  # The model's own file is written after the weights.
            raise
        raise write_error(f"the tensor {begun[-1]!r} to {data_name}", error) from None


def serialized(model: ir.Model) -> bytes:
    """Return the bytes of the model's file, in which external weights remain references."""
    return bytes(ir.serde.serialize_model(model).SerializeToString())


def edited_bytes(path: Path, edit: Callable[[ir.Model], None]) -> bytes:
    """Return the bytes of the file after `edit`, and keep no other copy of its weights."""
    edit(model := read_model(path))
    proto = ir.serde.serialize_model(model)
    del model
    gc.collect()  # Nodes and values refer to each other, so `del` alone frees nothing.
    return bytes(proto.SerializeToString())
