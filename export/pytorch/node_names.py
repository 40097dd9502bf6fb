"""Naming each node after the path of the module that made it, as in encoder.rnn/LstmRecurrence."""

import ast
import collections
from collections.abc import Callable

import onnx_ir as ir


def name_nodes(model: ir.Model, path_of: Callable[[ir.Node], str | None]) -> None:
    """Name the nodes. One whose path is unknown, as after an optimizer, takes its consumer's."""
    nodes = list(model.graph.all_nodes())
    paths: dict[ir.Node, str] = {}
    for node in reversed(nodes):
        inherited = (paths[user] for user in node.successors() if user in paths)
        path = path_of(node)
        paths[node] = next(inherited, "") if path is None else path
    counts: collections.Counter[str] = collections.Counter()
    for node in nodes:
        name = f"{paths[node]}/{node.op_type}".lstrip("/")
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1


def recorded_path(node: ir.Node) -> str | None:
    """Return the path that `torch.onnx.export` recorded, without that of our wrapper."""
    # The last scope is the operation's own name.
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
    return str(scopes[-1]).partition(".")[2] if scopes else None
