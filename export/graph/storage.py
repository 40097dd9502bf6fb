"""Writing a model, with its weights in a second file if they are too large for one."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from trtrnn.export.graph.nodes import all_nodes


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


# A protobuf message ends at 2 GiB, and the graph needs room too.
EMBEDDED_BYTES = 2_000_000_000


def save(model: ir.Model, path: Path, *, data_name: str | None = None) -> None:
    """`data_name` asks for the second file whatever the size."""
    weights = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > EMBEDDED_BYTES:
        data_name = data_name or f"{path.name}.data"
    # ONNX would take a name that ends in .json or .txt to ask for text.
    ir.save(model, path, format="protobuf", external_data=data_name)
