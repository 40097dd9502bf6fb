"""Finding the module that each node of a file came from, by the marks that exporters leave."""

import ast
import contextlib
import itertools
import re

import onnx_ir as ir

from trtrnn.export.graph.editing import inline_functions
from trtrnn.export.graph.queries import is_fallback

_SCOPES = "pkg.torch.onnx.name_scopes"
_PATH = "trtrnn.module"


def module_paths(model: ir.Model) -> dict[ir.Node, str]:
    """Return each node's module, such as encoder.lstm, or "" if the file names none.

    This inlines the user's functions, whose nodes belong to the module of the call.
    """
    for node in model.graph.all_nodes():
        if (path := _stated_path(node)) is not None:
            node.metadata_props[_PATH] = path
    inline_functions(model, {f for f in model.functions.values() if not is_fallback(f)})
    paths: dict[ir.Node, str] = {}
    for node in reversed(list(model.graph.all_nodes())):
        of_readers = (paths[reader] for reader in node.successors() if reader in paths)
        paths[node] = node.metadata_props.get(_PATH, next(of_readers, ""))
    return paths


def path_in(name: str) -> str:
    """Return the module in a name such as encoder.lstm/LstmLayer, or /encoder/lstm/LSTM."""
    scope = name.rpartition("/")[0]
    if not scope.startswith("/"):
        return scope
    # TorchScript repeats a container's name in those of its items, as in /blocks/blocks.0/Conv.
    parts = itertools.pairwise([*scope[1:].split("/"), ""])
    return ".".join(part for part, inner in parts if not inner.startswith(f"{part}."))


def _stated_path(node: ir.Node) -> str | None:
    """Return None for a node that one of trtrnn's passes added, which serves its readers."""
    with contextlib.suppress(KeyError, IndexError, TypeError, ValueError, SyntaxError):
        return str(ast.literal_eval(node.metadata_props[_SCOPES])[-2])  # The last is the operation.
    if re.fullmatch(rf"{re.escape(node.op_type.lower())}_\d+", node.name or ""):
        return None
    return path_in(node.name or "")
