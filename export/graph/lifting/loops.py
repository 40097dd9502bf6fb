"""Replacing a Loop whose number of steps is known beforehand with a cell."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from trtrnn.cell.errors import Refusal
from trtrnn.export.graph.data_flow import reads_elements
from trtrnn.export.graph.editing import replace_values
from trtrnn.export.graph.lifting.batches import lower
from trtrnn.export.graph.lifting.bodies import Variable, body_of, hoist
from trtrnn.export.graph.lifting.collectors import Collector
from trtrnn.export.graph.lifting.frames import Frame
from trtrnn.export.graph.lifting.integers import STEP, Condition, Linear, NotLinear
from trtrnn.export.graph.lifting.interpreter import run
from trtrnn.export.graph.lifting.lowering import Lowering
from trtrnn.export.graph.lifting.scope import Scope
from trtrnn.export.graph.lifting.tensors import READS_OUTPUTS, Tensors, Unread
from trtrnn.export.graph.lifting.trip_counts import TripCount
from trtrnn.export.graph.lifting.writing import write_cell
from trtrnn.export.graph.queries import is_onnx_op, is_used


def lift_loop(s: Scope, node: ir.Node, name: str) -> None:
    body, variables = body_of(node)
    hoisted = hoist(s.g, body, variables)
    changing = [variable for variable in variables if not variable.is_invariant]
    counters = {v: counter for v in changing if (counter := _counter(s, v, hoisted))}
    stepping = _readers(body, {body.inputs[0], *(variable.value for variable in counters)})
    collectors = list(filter(None, (Collector.of(variable, stepping) for variable in changing)))
    others = {*counters, *(collector.variable for collector in collectors)}
    if not (states := [variable for variable in changing if variable not in others]):
        raise Refusal("carries no state, and so is no recurrence")
    wanted = [collector for collector in collectors if is_used(collector.variable.final)]
    scanned = zip(node.outputs[len(variables) :], body.outputs[1 + len(variables) :], strict=True)
    stacked = {final: value for final, value in scanned if is_used(final)}

    def trace(f: Lowering) -> tuple[TripCount, list[tuple[int, Linear]]]:
        t = Tensors(f, hoisted)
        for value, item in ((body.inputs[0], STEP), (body.inputs[1], Condition())):
            t.known[value] = np.full([1] * len(value.shape or ()), item, object)
        for variable, counter in counters.items():
            t.known[variable.value] = np.full(s.integers(variable.initial).shape, counter, object)
        for variable, update in collectors:
            is_filled = update.op_type == "ScatterND"
            t.known[variable.value] = (
                Unread(variable.dims(s.shapes)) if is_filled else Refusal(READS_OUTPUTS)
            )
        t.known |= {state.value: state.as_state(t) for state in states}
        run(t, body)
        count, frames = TripCount.of(t, node, body), [collector.frame(t) for collector in wanted]
        updates = [t.rows(state.update) for state in states]
        outputs = [*(rows for rows, _ in frames), *map(t.rows, stacked.values())]
        if not f.frames:  # The node takes its number of steps from a sequence.
            f.frame(None, (), updates[0].dtype)
        f.finish(updates, outputs)
        return count, [place for _, place in frames]

    f, (count, places) = lower(s, states[0].dims(s.shapes), trace)

    def sequence_of(frame: Hashable) -> tuple[ir.Value, int]:
        if not isinstance(frame, Frame):
            zero = ir.tensor(np.zeros(1, s.shapes.dtype(states[0].initial).numpy()))
            return s("ConstantOfShape", s("Unsqueeze", count.value(s), (0,)), value=zero), 0
        tensor, axis, position = frame
        if count.is_all_of(s.shapes.dims(tensor)[axis], position):
            return tensor, axis
        return s("Gather", tensor, count.positions(s, position), axis=axis), axis

    cell = write_cell(f, name, sequence_of, reverse=False)
    results = {v.final: s.g("Identity", v.initial) for v in variables}
    results.update(zip((state.final for state in states), cell.finals, strict=True))
    results.update(zip(stacked, cell.outputs[len(wanted) :], strict=True))
    for variable, counter in counters.items():
        final = s("Reshape", count.after(s, counter), s.integers(variable.initial).shape)
        results[variable.final] = s.g("Cast", final, to=int(s.shapes.dtype(variable.initial)))
    for i, collector in enumerate(wanted):
        results |= collector.results(s, cell.outputs[i], f.outputs[i], places[i], count)
    replace_values(results)


def _counter(s: Scope, variable: Variable, hoisted: dict[ir.Value, ir.Value]) -> Linear | None:
    """Return an integer's value at each step, if each step adds a constant to it."""
    node = variable.update.producer()
    if not (node and is_onnx_op(node, "Add", "Sub") and variable.value in variable.operands):
        return None
    others = [hoisted.get(x, x) for x in variable.operands if x is not variable.value]
    change = s.array(others[0]) if len(others) == 1 else None
    if change is None or change.size != 1 or change.dtype.kind != "i":
        return None
    if node.op_type == "Sub" and variable.operands[0] is not variable.value:
        return None
    try:
        start = s.integers(variable.initial)
    except NotLinear:
        return None
    stride = change.item() * (1 if node.op_type == "Add" else -1)
    return start.item() + Linear(stride=stride) if start.size == 1 else None


def _readers(body: ir.Graph, values: set[ir.Value]) -> set[ir.Value]:
    """Add to these values all that the body computes from their elements."""
    for node in body:
        if any(x in values and reads_elements(node, i) for i, x in enumerate(node.inputs)):
            values.update(node.outputs)
    return values
