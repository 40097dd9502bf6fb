"""Renaming state inputs, so that Triton hands each state's output to the right input.

Triton ignores the pairs in the config when it updates a state. It sorts the inputs' names and the
outputs' names, and pairs them by position (`SequenceStates::OutputState` in its core). With h=h_out
and c=next_c it would feed h_out to c. Renaming the inputs trtrnn0_h and trtrnn1_c prevents that.
"""

from collections.abc import Mapping

import onnx_ir as ir

from trtrnn.export.graph.state_names import ALIAS_PREFIX


def sorts_into_pairs(states: Mapping[str, str]) -> bool:
    """Return whether sorting the input and the output names apart keeps each pair aligned."""
    return sorted(states) == sorted(states, key=states.__getitem__)


def input_aliases(states: Mapping[str, str]) -> dict[str, str]:
    """Return input names that sort in the order of their outputs, or {} if none are needed.

    The inputs are renamed and not the outputs, because a client never sends a state but may ask for
    one.
    """
    if sorts_into_pairs(states):
        return {}
    digits = len(str(len(states) - 1))
    ordered = sorted(states, key=states.__getitem__)
    return {name: f"{ALIAS_PREFIX}{rank:0{digits}}_{name}" for rank, name in enumerate(ordered)}


def add_aliases(model: ir.Model, aliases: Mapping[str, str]) -> None:
    """Rename these inputs. Each old name stays inside the graph, as an output may share it."""
    graph = model.graph
    for index, inner in enumerate(graph.inputs):
        if alias := aliases.get(str(inner.name)):
            outer = ir.Value(name=alias, type=inner.type, shape=inner.shape)
            graph.inputs[index] = outer
            graph.insert_before(graph[0], ir.node("Identity", [outer], outputs=[inner]))
