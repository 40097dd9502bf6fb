"""Replacing the LSTM and GRU steps that a file writes out: one alone, or a chain of equal ones."""

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from trtrnn.cell.errors import Refusal
from trtrnn.export.graph.editing import replace_values
from trtrnn.export.graph.lifting.batches import lower
from trtrnn.export.graph.lifting.chains import Chain
from trtrnn.export.graph.lifting.interpreter import run
from trtrnn.export.graph.lifting.lowering import Lowering
from trtrnn.export.graph.lifting.scope import Scope
from trtrnn.export.graph.lifting.shapes import Dims
from trtrnn.export.graph.lifting.steps import Match
from trtrnn.export.graph.lifting.tensors import Tensors
from trtrnn.export.graph.lifting.writing import merged_steps, write_cell

# A node saves the cost of starting a dozen operators, and multiplies no faster than they do. So one
# step gains only while its products are short: up to 128 units in a GRU, and 110 in an LSTM.
_MOST_WEIGHTS_OF_ONE_STEP = 100_000


def lift_chain(s: Scope, chain: Chain, name: str, *, quantizes: bool) -> None:
    _check_gain(s, chain, quantizes=quantizes)
    if chain.waits_for_itself():
        raise Refusal("has other operators between its new state and its output")
    (step, matches, states), nodes, count = chain, chain.nodes, len(chain.matches)

    def is_wanted(value: ir.Value, among: Sequence[Match]) -> bool:
        twins = (match[value] for match in among)
        return any(x.is_graph_output() or not nodes.issuperset(x.consumers()) for x in twins)

    # The last step's states are the node's final ones.
    finals = set(states.values())
    outputs = [v for v in step.results if is_wanted(v, matches[: -1 if v in finals else None])]

    def dims(value: ir.Value) -> Dims:
        return s.shapes.completed(s.shapes.dims(value), value)

    def trace(f: Lowering) -> None:
        t = Tensors(f, {})
        t.known |= {v: f.state(matches[0][v], dims(v), s.shapes.dtype(v)) for v in states}
        t.known |= {v: f.frame(v, dims(v), s.shapes.dtype(v)) for v in chain.frames}
        run(t, step.nodes)
        f.finish(list(map(t.rows, states.values())), list(map(t.rows, outputs)))

    def sequence_of(frame: Hashable) -> tuple[ir.Value, int]:
        assert isinstance(frame, ir.Value)
        if count == 1:
            return s("Unsqueeze", frame, (0,)), 0
        sizes, frames = s.shapes.sizes(frame), [match[frame] for match in matches]
        joined = s("Concat", *(x if sizes else s("Unsqueeze", x, (0,)) for x in frames), axis=0)
        return s("Reshape", joined, (count, *sizes)), 0

    f, _ = lower(s, dims(next(iter(states))), trace)
    cell = write_cell(f, name, sequence_of, reverse=False)
    results: dict[ir.Value, ir.Value] = {}
    for value, steps, layout in zip(outputs, cell.outputs, f.outputs, strict=True):
        parts: Sequence[ir.Value] = [s("Squeeze", steps, (0,))]
        if count > 1:
            joined = merged_steps(s, steps, layout, 0)
            split = ir.node("Split", [joined], {"num_outputs": count}, num_outputs=count)
            parts = s.g.add(split).outputs
        results.update(zip((match[value] for match in matches), parts, strict=True))
    for value, final in zip(states.values(), cell.finals, strict=True):
        if value in step.results:
            results[matches[-1][value]] = final
    replace_values(results)


def _check_gain(s: Scope, chain: Chain, *, quantizes: bool) -> None:
    step, matches, states = chain
    weights = [s.array(node.inputs[1]) for node in step.products]
    if not (states and weights and step.is_closed(matches[0])):
        raise Refusal("would be no faster as a node, since other nodes read its gates")
    if any(weight is None for weight in weights):
        raise Refusal("would be no faster as a node, since a run may change its weights")
    size = sum(weight.size for weight in weights if weight is not None)
    if len(matches) == 1 and size > _MOST_WEIGHTS_OF_ONE_STEP and not quantizes:
        raise Refusal("would be no faster as a node, unless its weights were quantized")
