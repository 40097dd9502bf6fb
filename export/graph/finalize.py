"""Completing a file from plain torch.onnx.export."""

import onnx_ir as ir

from trtrnn.export.base.files import PathLike, existing_file, replacing
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.nodes import check_nodes, custom_nodes, declare_outputs
from trtrnn.export.graph.opset import upgraded
from trtrnn.export.graph.storage import read_graph


def finalize(path: PathLike) -> None:
    """Add the fallback functions that the file's trtrnn nodes lack, so that it runs anywhere."""
    model = read_graph(existing_file(path))
    check_nodes(model)
    if custom_nodes(model):
        declare_outputs(graph := ir.from_proto(upgraded(model)))
        attach_functions(model := ir.to_proto(graph))
        with replacing(path) as file:
            file.write(model.SerializeToString())
