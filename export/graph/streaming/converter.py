"""Converting a graph node by node, and giving it the inputs and outputs for its new states."""

from collections.abc import Callable, Collection, Mapping

import onnx_ir as ir

from trtrnn.export.graph.control_flow import nodes_inside
from trtrnn.export.graph.data_flow import DataFlow, anything, reads_elements
from trtrnn.export.graph.editing import name_ports, prune
from trtrnn.export.graph.stream_record import StreamRecord
from trtrnn.export.graph.streaming import convolutions, framewise, recurrences, sizes, slicing
from trtrnn.export.graph.streaming.conversion import Conversion, Place
from trtrnn.export.graph.streaming.measurements import Measurements
from trtrnn.export.graph.streaming.states import State, compact, next_name, state_names
from trtrnn.export.graph.streaming.tracks import Final, Obstacle, Size, Track, Why
from trtrnn.native import DOMAIN

# The rule for each operator that reads a track. Any other takes each frame by itself.
_RULES: dict[str, Callable[[Conversion, ir.Node], None]] = {
    **dict.fromkeys(("Reshape", "Flatten"), framewise.reshape),
    "Expand": framewise.expand,
    "Resize": framewise.resize,
    "DepthToSpace": framewise.shuffle,
    "Slice": slicing.slice_,
    "Gather": slicing.gather,
    "Pad": slicing.pad,
    "Concat": slicing.concat,
    "ScatterND": slicing.scatter,
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool", "LpPool"), convolutions.convolution),
    "ConvTranspose": convolutions.transposed,
    "CumSum": recurrences.running_sum,
}


def make_streaming(
    model: ir.Model,
    measured: Measurements,
    time: Place,
    batch: Place | None,
    own_states: Mapping[str, str],
) -> tuple[StreamRecord, int]:
    """Convert a graph in place. Return the record of its new states, and its chunks' multiple.

    `own_states` pairs the inputs and outputs that the model carries itself. A recurrence or a
    cache between those gets no second state. Raise an Obstacle if the graph cannot stream, or
    Remeasure.
    """
    graph, nodes = model.graph, list(model.graph)
    g = Conversion(model, measured, time, batch, own_states)
    g.before(nodes[0])
    for value in filter(measured.time_axes, graph.inputs):
        g.define(value, 0)
    for node in nodes:
        _convert(g, node)
    _finish_outputs(g, graph, own_states.values())
    states = _add_states(model, g.states)
    record = StreamRecord(
        states={name: next_name(name) for name in states},
        initial={n: a for n, state in states.items() if (a := compact(state.initial)) is not None},
        batch_axes={n: s.batch_axis for n, s in states.items() if s.batch_axis is not None},
    )
    return record, g.multiple


def _convert(g: Conversion, node: ir.Node) -> None:
    g.before(node)
    operands = list(node.inputs)
    try:
        _apply_rule(g, node)
    except Obstacle as obstacle:
        for value in node.outputs:
            g.obstacles[value] = obstacle
            g.tracks.pop(value, None)
            g.substitutes.pop(value, None)
            sizes.fill_if_uniform(g, value)
    for index, operand in enumerate(operands):
        # A state is not worth keeping for its shape, which the value that it replaces has too.
        is_read = reads_elements(node, index) or operand in g.tracks or operand in g.obstacles
        if operand and is_read and node.inputs[index] is operand:
            node.replace_input_with(index, g.streamed(operand))
    for value in node.outputs:
        if (track := g.tracks.get(value)) and not (track.is_regular or value.is_graph_output()):
            value.shape = None


def _apply_rule(g: Conversion, node: ir.Node) -> None:
    if node.op_type in ("Shape", "Size"):
        return sizes.shape(g, node)
    read = [v for i, v in enumerate(node.inputs) if v and reads_elements(node, i)]
    captured = [v for inner in nodes_inside(node) for v in inner.inputs if v]
    found = [g.obstacles[value] for value in (*read, *captured) if value in g.obstacles]
    finals = [obstacle for obstacle in found if isinstance(obstacle, Final)]
    for obstacle in found:
        if not isinstance(obstacle, Size | Final):
            raise obstacle
    has_tracks = any(value in g.tracks for value in (*read, *captured))
    if finals and (has_tracks or any(map(g.measured.time_axes, node.outputs))):
        raise Obstacle(finals[0].node, Why.LAST)
    if captured and (has_tracks or found or not g.substitutes.keys().isdisjoint(captured)):
        raise g.refuse(Why.CONTROL)
    if has_tracks:
        rule = _RULES.get(node.op_type, framewise.framewise)
        return (recurrences.recurrence if node.domain == DOMAIN else rule)(g, node)
    if finals:
        if len(found) > len(finals):
            raise g.refuse(Why.LENGTH)
        g.obstacles.update(dict.fromkeys(node.outputs, finals[0]))
        return None
    if g.carried.intersection(read):
        g.carried.update(node.outputs)
    return sizes.from_sizes(g, node) if found else None


def _finish_outputs(g: Conversion, graph: ir.Graph, own: Collection[str]) -> None:
    """Check that a stream gives each output, and connect it to the tensor that does."""
    for index, value in enumerate(list(graph.outputs)):
        obstacle, tensor = g.obstacles.get(value), g.streamed(value)
        # A state of the model's own may count the steps.
        if obstacle and not isinstance(obstacle, Final | Size if value.name in own else Final):
            raise obstacle
        if track := g.tracks.get(value):
            tensor = _in_step(g, track)
        if tensor is not value:
            output = graph.outputs[index] = g("Identity", tensor)
            output.name, value.name = value.name, output.name
            output.type, output.shape, value.shape = value.type, value.shape, None


def _in_step(g: Conversion, track: Track) -> ir.Value:
    """Return the frames of an output that belong to this chunk."""
    if track.ready < 0:
        raise track.obstacle(Why.AHEAD)
    if track.extra:
        raise track.obstacle(Why.LONGER if track.extra > 0 else Why.SHORTER)
    if track.outer > 1:
        node = track.value.producer()
        assert node is not None
        raise Obstacle(node, Why.FOLDED)
    return g.cut(track.tensor, track.axis, 0, -track.ready or None)


def _add_states(model: ir.Model, states: list[State]) -> dict[str, State]:
    """Make ports of the states that the outputs need, and remove what nothing needs."""
    graph, flow = model.graph, DataFlow(model)
    ends: list[ir.Value | None] = list(graph.outputs)
    needed: list[State] = []
    while True:
        reached = set(flow.upstream([*ends, *(state.output for state in needed)], anything))
        if (found := [state for state in states if state.input in reached]) == needed:
            break
        needed = found
    inputs, outputs = ([str(v.name) for v in ports] for ports in (graph.inputs, graph.outputs))
    names = state_names([state.hint for state in needed], {*inputs, *outputs})
    graph.inputs.extend(state.input for state in needed)
    graph.outputs.extend(state.output for state in needed if state.output)
    prune(*(value for node in graph for value in node.outputs), *graph.initializers.values())
    graph.sort()
    name_ports(model, [*inputs, *names], [*outputs, *map(next_name, names)])
    return dict(zip(names, needed, strict=True))
