"""Finding the outputs that continue a model's inputs, as a stream's next state does."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from trtrnn.export.base.specs import fits
from trtrnn.export.graph.data_flow import DataFlow, copies, reads_elements
from trtrnn.export.graph.declarations import declared_shape
from trtrnn.export.graph.queries import all_nodes, is_onnx_op
from trtrnn.export.graph.recurrences import State, states_of
from trtrnn.export.graph.structure import read_structure
from trtrnn.export.graph.written_cells import written_cells

# For each input, the outputs that may be its next value. Those of one group hold the same values.
Successors = dict[str, list[list[str]]]


def find_successors(path: Path) -> Successors:
    """Return the inputs that are states by the file's data flow, with the outputs that fit each.

    An input is a state if it starts a recurrence whose final state is an output. So is a cache: an
    input to which the model appends, and of which it returns as much as came in.
    """
    model = read_structure(path)
    if not runs_forward(model):
        return {}
    flow, found = DataFlow(model), {}
    nodes = (n for n in flow.nodes if not is_onnx_op(n, "Loop") or _follows_a_size(flow, n))
    states = [state for node in nodes for state in states_of(node)]
    states += [state for cell in written_cells(flow) for state in cell.states]
    for value in flow.inputs:
        for ends in (_final_states(flow, value, states), _extensions(flow, value)):
            sources: dict[ir.Value, list[ir.Value]] = defaultdict(list)
            for end in ends:
                for output in flow.downstream(end, copies).intersection(flow.outputs):
                    sources[output].append(end)
            groups: dict[tuple[ir.Value, ...], list[str]] = defaultdict(list)
            for output in dict.fromkeys(flow.outputs):
                if output in sources and _can_feed(output, value):
                    groups[tuple(sources[output])].append(str(output.name))
            if groups:
                found[str(value.name)] = list(groups.values())
                break
    return found


def runs_forward(model: ir.Model) -> bool:
    """Return whether no layer runs backwards through time, and so has no state to hand on."""
    directions = (node.attributes.get("direction") for node in all_nodes(model))
    return all(a is None or a.value in (None, 0, "forward") for a in directions)


def _final_states(flow: DataFlow, value: ir.Value, states: list[State]) -> Iterator[ir.Value]:
    """Yield the final state of each recurrence that the value starts, or that continues such a one.

    A model that may reset its state at any step has a node for each step.
    """
    starts = [value]
    for start in starts:
        reached = flow.downstream(start, _copies_or_masks)
        for initial, final in states:
            if initial in reached and final is not None and final not in starts:
                starts.append(final)
                yield final


def _follows_a_size(flow: DataFlow, loop: ir.Node) -> bool:
    """Return whether a Loop has a step for each frame, unlike one that refines its whole input."""
    makers = (value.producer() for value in flow.upstream(loop.inputs[:1], reads_elements))
    return any(maker and is_onnx_op(maker, "Shape") for maker in makers)


def _copies_or_masks(node: ir.Node, index: int) -> bool:
    return copies(node, index) or is_onnx_op(node, "Mul")


def _extensions(flow: DataFlow, value: ir.Value) -> Iterator[ir.Value]:
    """Yield each slice of the value after something was appended to it."""
    for edge in flow.walk(value, copies):
        if edge.node and is_onnx_op(edge.node, "Concat") and edge.operand == 0:
            for later in flow.walk(edge.target, copies):
                if later.node and is_onnx_op(later.node, "Slice"):
                    yield later.target


def _can_feed(output: ir.Value, value: ir.Value) -> bool:
    shapes = declared_shape(output), declared_shape(value)
    return output.dtype == value.dtype and None not in shapes and fits(*(s or () for s in shapes))
