"""Replacing the stock recurrent nodes of any ONNX file."""

from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from trtrnn.export.base.files import PathLike, existing_file, staging
from trtrnn.export.graph.editing import Editor, is_stock
from trtrnn.export.graph.fallbacks.attach import attach_to_graph
from trtrnn.export.graph.nodes import check_nodes, declare_outputs
from trtrnn.export.graph.opset import upgraded
from trtrnn.export.graph.stock import STOCK
from trtrnn.export.graph.stock_replacement import obstacle, replace_node, type_of
from trtrnn.export.graph.storage import external_files, read_graph, refuse_overwriting_weights, save


@dataclass(frozen=True)
class RewriteReport:
    """What `rewrite` did, by the names of the stock nodes."""

    replaced: tuple[str, ...]
    kept: dict[str, str]
    """With the reason for each."""


def rewrite(source: PathLike, target: PathLike) -> RewriteReport:
    """Write `source` to `target` with trtrnn's nodes for its LSTM, GRU and RNN nodes.

    A node that ours cannot reproduce exactly stays. If any is replaced, a file below opset 18 is
    converted to it. A failure leaves `target` as it was.
    """
    file = existing_file(source)
    proto = read_graph(file)
    check_nodes(proto)
    refuse_overwriting_weights(file, Path(target))
    with staging(target) as staged:
        data_name = _data_name(external_files(proto, file), file, Path(target))
        model, nodes = _opened(proto, file)
        if any(obstacle(node) is None for node in nodes):
            model, nodes = _opened(upgraded(proto), file)
        editor = Editor(model)
        replaced: list[str] = []
        kept: dict[str, str] = {}
        for node in nodes:
            if not node.name or node.name in (*replaced, *kept):
                node.name = editor.name(node.op_type)
            if reason := obstacle(node):
                kept[node.name] = reason
            else:
                replaced.append(node.name)
                replace_node(editor, node)
        declare_outputs(model)
        attach_to_graph(model)
        save(model, staged, data_name=data_name)
    return RewriteReport(tuple(replaced), kept)


def _opened(proto: onnx.ModelProto, file: Path) -> tuple[ir.Model, list[ir.Node]]:
    """The model, and its stock recurrent nodes, with their types."""
    model = ir.from_proto(proto)
    ir.external_data.set_base_dir(model.graph, file.parent)
    nodes = _recurrent_nodes(model)
    if any(type_of(node) is None for node in nodes):
        # On a copy, since what it infers of shapes is not always so.
        twins = _recurrent_nodes(ir.from_proto(onnx.shape_inference.infer_shapes(proto)))
        for node, twin in zip(nodes, twins, strict=True):
            if node.inputs and node.inputs[0] and (dtype := type_of(twin)):
                node.inputs[0].dtype = dtype
    return model, nodes


def _recurrent_nodes(model: ir.Model) -> list[ir.Node]:
    """A function that has one is inlined."""

    def is_recurrent(function: ir.Function) -> bool:
        nodes = list(function.all_nodes())
        called = (model.functions.get(node.op_identifier()) for node in nodes)
        return any(is_stock(n, *STOCK) for n in nodes) or any(
            map(is_recurrent, filter(None, called))
        )

    if inlined := {f.identifier() for f in model.functions.values() if is_recurrent(f)}:
        InlinePass(lambda function: function.identifier() in inlined)(model)
    return [node for node in model.graph.all_nodes() if is_stock(node, *STOCK)]


def _data_name(in_use: set[Path], source: Path, target: Path) -> str | None:
    """Weights that were apart stay apart, in a file that the source does not need."""
    if not in_use:
        return None
    name = f"{target.name}.data"
    while source.resolve() != target.resolve() and target.with_name(name).resolve() in in_use:
        name += "_"
    return name
