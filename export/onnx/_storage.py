"""Writing a model, with its weights in a second file if they are too large for one."""

from pathlib import Path

import onnx_ir as ir

# A protobuf message ends at 2 GiB, and the graph needs room too.
EMBEDDED_BYTES = 2_000_000_000


def save(model: ir.Model, path: Path, *, data_name: str | None = None) -> None:
    """`data_name` asks for the second file whatever the size."""
    weights = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > EMBEDDED_BYTES:
        data_name = data_name or f"{path.name}.data"
    # ONNX would take a name that ends in .json or .txt to ask for text.
    ir.save(model, path, format="protobuf", external_data=data_name)
