"""Replacing a Scan with a cell."""

from collections.abc import Hashable

import onnx_ir as ir

from trtrnn.export.graph.editing import replace_values
from trtrnn.export.graph.lifting.batches import lower
from trtrnn.export.graph.lifting.bodies import body_of, hoist
from trtrnn.export.graph.lifting.interpreter import run
from trtrnn.export.graph.lifting.lowering import Lowering
from trtrnn.export.graph.lifting.scope import Scope
from trtrnn.export.graph.lifting.tensors import Tensors
from trtrnn.export.graph.lifting.writing import flipped, moved_axis, write_cell
from trtrnn.export.graph.queries import is_used


def lift_scan(s: Scope, node: ir.Node, name: str) -> None:
    body, variables = body_of(node)
    hoisted, count = hoist(s.g, body, variables), len(variables)
    states = [variable for variable in variables if not variable.is_invariant]

    def listed(key: str, length: int) -> list[int]:
        return list(node.attributes.get_ints(f"scan_{key}", [0] * length))

    inputs, outputs = list(filter(None, node.inputs[count:])), node.outputs[count:]
    input_axes, backwards = (listed(f"input_{x}", len(inputs)) for x in ("axes", "directions"))
    output_axes, prepends = (listed(f"output_{x}", len(outputs)) for x in ("axes", "directions"))
    used, reverse = [i for i, value in enumerate(outputs) if is_used(value)], all(backwards)

    def trace(f: Lowering) -> None:
        t = Tensors(f, hoisted)
        t.known |= {state.value: state.as_state(t) for state in states}
        for i, (sequence, frame) in enumerate(zip(inputs, body.inputs[count:], strict=True)):
            dims = list(s.shapes.dims(sequence))
            input_axes[i] = range(len(dims))[input_axes[i]]
            del dims[input_axes[i]]
            aliases = [frame, sequence] if input_axes[i] < len(dims) else [frame]
            shape = s.shapes.completed(tuple(dims), *aliases)
            t.known[frame] = f.frame(i, shape, s.shapes.dtype(sequence))
        run(t, body)
        results = [t.rows(body.outputs[count + i]) for i in used]
        f.finish([t.rows(state.update) for state in states], results)

    def in_order(value: ir.Value, axis: int, is_reversed: int) -> ir.Value:
        return value if bool(is_reversed) == reverse else flipped(s, value, axis)

    def sequence_of(i: Hashable) -> tuple[ir.Value, int]:
        assert isinstance(i, int)
        return in_order(inputs[i], input_axes[i], backwards[i]), input_axes[i]

    f, _ = lower(s, states[0].dims(s.shapes), trace)
    cell = write_cell(f, name, sequence_of, reverse=reverse)
    results = {v.final: s.g("Identity", v.initial) for v in variables}
    results.update(zip((state.final for state in states), cell.finals, strict=True))
    for i, value, layout in zip(used, cell.outputs, f.outputs, strict=True):
        value = in_order(value, 0, prepends[i])
        results[outputs[i]] = moved_axis(s, value, layout.rank + 1, 0, output_axes[i])
    replace_values(results)
