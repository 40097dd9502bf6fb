"""The rules for trtrnn's recurrent nodes and for running sums, whose states become the graph's."""

import dataclasses

import onnx_ir as ir

from trtrnn.cell.encoding import encode
from trtrnn.cell.program import Op, Value, View, instruction
from trtrnn.export.graph.cell_nodes import is_cell, program_of
from trtrnn.export.graph.layers import named_inputs, port_index
from trtrnn.export.graph.queries import is_used
from trtrnn.export.graph.recurrences import layer_of
from trtrnn.export.graph.streaming.conversion import Conversion
from trtrnn.export.graph.streaming.framewise import align, framewise, refuse_sizes, tracks_of
from trtrnn.export.graph.streaming.tracks import Final, Track, Why
from trtrnn.export.graph.streaming.windows import window


def recurrence(g: Conversion, node: ir.Node) -> None:
    layer, tracks = layer_of(node), tracks_of(g, node)
    if not layer or 0 not in tracks or tracks[0].axis != layer.batch_first:
        return framewise(g, node)  # Time is this node's batch, if anything.
    refuse_sizes(g, node)
    if node.attributes.get_int("direction"):
        raise g.refuse(Why.BACKWARDS)
    if layer.lengths or tracks[0].is_folded:
        raise g.refuse(Why.LENGTH if layer.lengths else Why.MOVES)
    y, *finals = node.outputs
    extra = tracks[0].extra
    slowest, ready = align(g, node, extra if any(map(is_used, finals)) else max(extra, 0))
    result = g.define(y, ready, slowest)
    initials = {name: value for name, value in named_inputs(node).items() if name.endswith("0")}
    for (name, initial), final in zip(initials.items(), finals, strict=True):
        g.obstacles[final] = Final(node) if ready >= extra else result.obstacle(Why.AHEAD)
        if not (_is_carried(g, initial) and final in g.handed_on):
            state = g.carry(name.removesuffix("0"), final, initial)
            node.replace_input_with(port_index(node, name), state.value)
            state.update(final)
    if ready < 0:
        _skip_early_frames(g, node, tracks[0], ready)
    elif ready > 0:
        _run_overlap_apart(g, node, tracks, result, [port_index(node, name) for name in initials])
    return None


def _is_carried(g: Conversion, initial: ir.Value) -> bool:
    """Return whether the model itself carries all of a state. A cell's node joins several."""
    join = initial.producer()
    return g.carried.issuperset(join.inputs if join and join.op_type == "Concat" else [initial])


def _skip_early_frames(g: Conversion, node: ir.Node, track: Track, ready: int) -> None:
    """Make a recurrence on a track that lags keep its state until frame 0 arrives."""
    x = node.inputs[0]
    assert x is not None
    early = g.is_early(track, x, ready)
    if is_cell(node):
        column = g("Concat", g("Shape", x, end=2), g.ints(1), axis=0)
        flags = g("Expand", g("CastLike", early, x), column)
        node.replace_input_with(0, g("Concat", x, flags, axis=2))
        program, flag = program_of(node), Value(Op.INPUT, 1)
        held = (
            instruction(Op.WHERE, View(flag, 0, 1, old.width, 0, 0), old.whole(), new.whole())
            for old, new in zip(program.states, program.next_states, strict=True)
        )
        sequences = (*program.sequences, flag)
        program = dataclasses.replace(program, sequences=sequences, next_states=tuple(held))
        node.attributes["program"] = ir.AttrInt64s("program", encode(program))
        return
    flags = g("Cast", g("Squeeze", early, g.ints(2)), to=int(ir.DataType.INT32))
    flags = g("Transpose", flags, perm=[1, 0]) if track.axis else flags
    [(name, mask)] = (item for item in named_inputs(node).items() if item[0].startswith("pad"))
    node.replace_input_with(port_index(node, name), g("Max", flags, g.streamed(mask)))


def _run_overlap_apart(
    g: Conversion, node: ir.Node, tracks: dict[int, Track], result: Track, ports: list[int]
) -> None:
    """Leave the last frames to a second node, since the next chunk starts before them."""
    inputs = [value and g.streamed(value) for value in node.inputs]
    for index, track in tracks.items():
        tensor = node.inputs[index]
        assert tensor is not None
        inputs[index] = g.cut(tensor, track.axis, -result.ready, None)
        node.replace_input_with(index, g.cut(tensor, track.axis, 0, -result.ready))
    for index, final in zip(ports, node.outputs[1:], strict=True):
        inputs[index] = final
    attributes = list(node.attributes.values())
    second = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs))
    y, *finals = g.add(second).outputs
    tensor = g("Concat", node.outputs[0], y, axis=result.axis)
    node.outputs[0].shape = None
    g.define(result.value, result.ready, result, tensor=tensor)
    g.substitutes.update(zip(node.outputs[1:], finals, strict=True))


def running_sum(g: Conversion, node: ir.Node) -> None:
    track, [result] = tracks_of(g, node)[0], node.outputs
    if [track.axis] != [n % len(g.measured.shape(result)) for n in g.numbers(node.inputs[1])]:
        return framewise(g, node)
    if node.attributes.get_int("reverse") or node.attributes.get_int("exclusive"):
        raise g.refuse(Why.BACKWARDS if node.attributes.get_int("reverse") else Why.MOVES)
    if track.is_folded:
        raise g.refuse(Why.MOVES)
    node.replace_input_with(0, window(g, track, track.start, track.ready, g.scalar(0, result)))
    total = g.carry("sum", track.value, None, frames=1)
    tensor = g("Add", result, total.value)
    total.update(g.cut(tensor, track.axis, -1 - track.overlap, -track.overlap or None))
    g.define(result, track.ready, track, tensor=tensor)
    return None
