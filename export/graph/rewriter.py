"""Replacing the LSTM, GRU and RNN nodes of any ONNX file with trtrnn's nodes."""

from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from trtrnn.export.base.files import PathLike, existing_file, staging
from trtrnn.export.graph.declarations import declare_outputs
from trtrnn.export.graph.editing import Editor, inline_functions
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.node_checks import check_nodes
from trtrnn.export.graph.onnx_api import infer_shapes
from trtrnn.export.graph.opset import upgraded
from trtrnn.export.graph.other_recurrences import other_recurrences
from trtrnn.export.graph.queries import functions_containing, is_onnx_op
from trtrnn.export.graph.stock import STOCK
from trtrnn.export.graph.stock_replacement import reason_to_keep, replace_node, type_of
from trtrnn.export.graph.storage import read_model, refuse_overwriting_weights, save, weight_files


@dataclass(frozen=True)
class RewriteReport:
    """What `rewrite` did, by the names of the nodes."""

    replaced: tuple[str, ...]
    """The stock nodes that became trtrnn's."""
    kept: dict[str, str]
    """The stock nodes that stay as they were, with the reason for each."""
    other_recurrences: dict[str, str] = field(default_factory=dict)
    """The loops and other recurrences that are no stock nodes, with the reason why each stays."""


def rewrite(source: PathLike, target: PathLike) -> RewriteReport:
    """Write `source` to `target` with trtrnn's nodes for its LSTM, GRU and RNN nodes.

    A node that trtrnn cannot reproduce exactly stays. If any node is replaced, a file below opset
    18 is converted to that opset. A failure leaves `target` as it was.
    """
    file = existing_file(source)
    model = read_model(file)
    refuse_overwriting_weights(file, Path(target))
    with staging(target) as staged:
        data_name = _data_name(weight_files(model), file, Path(target))
        model, report = rewrite_model(model)
        save(model, staged, data_name=data_name)
    return report


def rewrite_model(model: ir.Model) -> tuple[ir.Model, RewriteReport]:
    """Do what `rewrite` does, in memory. Use only the result, since `model` is changed too.

    Each new node has the name of the stock node that it replaces.
    """
    check_nodes(model)
    inline_functions(model, functions_containing(model, _is_recurrent))
    nodes = _typed_recurrent_nodes(model)
    if any(reason_to_keep(node) is None for node in nodes):
        nodes = _typed_recurrent_nodes(model := upgraded(model))
    editor = Editor(model)
    replaced: list[str] = []
    kept: dict[str, str] = {}
    for node in nodes:
        if not node.name or node.name in (*replaced, *kept):
            node.name = editor.name(node.op_type)
        if reason := reason_to_keep(node):
            kept[node.name] = reason
        else:
            replaced.append(node.name)
            replace_node(editor, node)
    declare_outputs(model)
    attach_functions(model)
    return model, RewriteReport(tuple(replaced), kept, other_recurrences(model))


def _is_recurrent(node: ir.Node) -> bool:
    return is_onnx_op(node, *STOCK)


def _typed_recurrent_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the stock recurrent nodes, after inferring the type of any that states none."""
    nodes = list(filter(_is_recurrent, model.graph.all_nodes()))
    if any(type_of(node) is None for node in nodes):
        # Only the types are taken from the inferred copy, since its shapes can be wrong.
        copies = filter(_is_recurrent, infer_shapes(model).graph.all_nodes())
        for node, copy in zip(nodes, copies, strict=True):
            if node.inputs and node.inputs[0] and (dtype := type_of(copy)):
                node.inputs[0].dtype = dtype
    return nodes


def _data_name(in_use: set[Path], source: Path, target: Path) -> str | None:
    """Name the target's weight file, or return None if the source has no external weights.

    The name avoids the source's weight files, unless the target replaces the source.
    """
    if not in_use:
        return None
    name = f"{target.name}.data"
    while source.resolve() != target.resolve() and target.with_name(name).resolve() in in_use:
        name += "_"
    return name
