"""Making Triton hand each state's output to the right input.

Triton ignores the pairs in the config when it updates a state. It sorts the inputs' names and the
outputs' names, and pairs them by position (`SequenceStates::OutputState` in its core).
"""

import re
from collections.abc import Mapping

import onnx_ir as ir

_PREFIX = "trtrnn"


def sorts_into_pairs(states: Mapping[str, str]) -> bool:
    return sorted(states) == sorted(states, key=states.__getitem__)


def input_aliases(states: Mapping[str, str]) -> dict[str, str]:
    """Return names for the inputs that sort as their outputs do, or none if their own names do.

    It is the inputs that change, since a client never sends a state and may ask for one.
    """
    if sorts_into_pairs(states):
        return {}
    digits = len(str(len(states) - 1))
    ordered = sorted(states, key=states.__getitem__)
    return {name: f"{_PREFIX}{rank:0{digits}}_{name}" for rank, name in enumerate(ordered)}


def without_alias(name: str) -> str:
    """Return an input's name as it was exported, for an engine built from a repository's file."""
    return re.sub(rf"^{_PREFIX}\d+_", "", name)


def add_aliases(model: ir.Model, aliases: Mapping[str, str]) -> None:
    """Rename these inputs. The old name stays inside the graph, where an output may have it too."""
    graph = model.graph
    for index, inner in enumerate(graph.inputs):
        if alias := aliases.get(str(inner.name)):
            outer = ir.Value(name=alias, type=inner.type, shape=inner.shape)
            graph.inputs[index] = outer
            graph.insert_before(graph[0], ir.node("Identity", [outer], outputs=[inner]))
