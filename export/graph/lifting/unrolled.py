"""Replacing the LSTM and GRU steps that a file writes out: one alone, or a chain of equal ones."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.cell.errors import Refusal
from trtrnn.export.graph.control_flow import nodes_inside
from trtrnn.export.graph.editing import prune, replace
from trtrnn.export.graph.lifting.interpreter import run
from trtrnn.export.graph.lifting.lowering import Lowering, lower
from trtrnn.export.graph.lifting.scope import Scope
from trtrnn.export.graph.lifting.shapes import Dims
from trtrnn.export.graph.lifting.steps import Match, Step, matched, step_of
from trtrnn.export.graph.lifting.tensors import Tensors
from trtrnn.export.graph.lifting.writing import write_cell
from trtrnn.export.graph.queries import is_onnx_op, is_used
from trtrnn.export.graph.written_cells import Cell

# A node saves the cost of starting a dozen operators, and multiplies no faster than they do. So one
# step gains only while its products are short: up to 128 units in a GRU, and 110 in an LSTM.
_MOST_WEIGHTS_OF_ONE_STEP = 100_000


class Chain(NamedTuple):
    cells: list[Cell]
    step: Step
    """The nodes of one of the cells, which stand for those of all."""
    matches: list[Match]
    states: dict[ir.Value, ir.Value]
    """Maps each of the step's inputs that is a state to its next value."""


def chain_from(s: Scope, first: Cell, cells: Sequence[Cell]) -> Chain:
    """Return the longest chain that starts with this cell, which may be the cell alone."""
    results = {value for cell in cells for value in cell.results}
    owners = {node: cell for cell in cells for node in _near(cell.update)}

    def successors(cell: Cell) -> Iterator[Cell]:
        readers = (owners.get(node) for value in cell.results for node in value.consumers())
        return (reader for reader in readers if reader and reader is not cell)

    # The first step may share nodes with other layers, so the second is the pattern.
    for second in successors(first):
        step = step_of(s, second, results)
        states = {
            old: new
            for old, new in zip(first.results, second.results, strict=False)
            if old in step.inputs
        }
        chain, cell = Chain([], step, [], states), first
        while _extends(s, chain, cell):
            cell = next(successors(cell), first)
        if len(chain.cells) > 1:
            return chain
    step = step_of(s, first, results)
    states = {old: new for old, new in first.states if old and new and old in step.inputs}
    if len(states) < len(first.results):
        # An LSTM's h cannot always be told from x. The kernels take a short sequence far faster if
        # some product reads a state, so one of the two becomes a state that never changes.
        readers = (n for n in step.nodes if n in step.products or is_onnx_op(n, "Concat"))
        factors = [value for node in readers for value in node.inputs if value in step.inputs]
        states |= {value: value for value in factors[-1:] if value and value not in states}
    values = [*step.inputs, *(value for node in step.nodes for value in node.outputs)]
    return Chain([first], step, [dict(zip(values, values, strict=True))], states)


def _near(update: ir.Node) -> set[ir.Node]:
    """Return the nodes that may read the old state for an update, as in (h - n) * z + n."""
    terms = {node for node in update.predecessors() if is_onnx_op(node, "Mul")}
    factors = (node for term in terms for node in term.predecessors())
    return terms | {node for node in factors if is_onnx_op(node, "Sub")}


def _extends(s: Scope, chain: Chain, cell: Cell) -> bool:
    """Add a cell to the chain if it is its next step, and return whether it is."""
    step, states = chain.step, chain.states
    if not states or (match := matched(s, step, cell.results)) is None:
        return False
    if any(_sizes(_dims(s, match[value])) != _sizes(_dims(s, value)) for value in step.inputs):
        return False
    if chain.matches:
        if any(match[old] is not chain.matches[-1][new] for old, new in states.items()):
            return False
        # A step whose input comes from an earlier step, as a decoder's does, must wait for it.
        earlier = {each[value] for each in chain.matches for value in step.results}
        if _depend_on([match[value] for value in step.inputs if value not in states], earlier):
            return False
    chain.cells.append(cell)
    chain.matches.append(match)
    return True


def _dims(s: Scope, value: ir.Value) -> Dims:
    return s.shapes.with_width(s.shapes.dims(value), value)


def _sizes(dims: Dims) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in dims]


def _depend_on(values: list[ir.Value], sources: set[ir.Value]) -> bool:
    seen = set(values)
    for value in values:
        if node := value.producer():
            read = {x for reader in (node, *nodes_inside(node)) for x in reader.inputs if x}
            values += read - seen
            seen |= read
    return not seen.isdisjoint(sources)


def lift_chain(s: Scope, chain: Chain, name: str, *, quantizes: bool) -> None:
    _, step, matches, states = chain
    weights = [s.array(node.inputs[1]) for node in step.products]
    if not (states and weights):
        raise Refusal("shares its products with other nodes")
    if any(weight is None for weight in weights):
        raise Refusal("would be no faster as a node, since a run may change its weights")
    size = sum(weight.size for weight in weights if weight is not None)
    if len(matches) == 1 and size > _MOST_WEIGHTS_OF_ONE_STEP and not quantizes:
        raise Refusal("would be no faster as a node, unless its weights were quantized")
    made = [value for node in step.nodes for value in node.outputs]
    nodes = {match[value].producer() for match in matches for value in made if value in match}

    def is_wanted(value: ir.Value, among: Sequence[Match]) -> bool:
        twins = (match[value] for match in among if value in match)
        return any(x.is_graph_output() or not nodes.issuperset(x.consumers()) for x in twins)

    if any(is_wanted(value, matches) for value in made if value not in step.results):
        raise Refusal("would be no faster as a node, since other nodes read its gates")
    # The last step's states come from the node's own.
    finals = set(states.values())
    outputs = [v for v in step.results if is_wanted(v, matches[: -1 if v in finals else None])]
    frames = [value for value in step.inputs if value not in states]

    def trace(f: Lowering) -> None:
        t = Tensors(f, {})
        t.known |= {v: f.state(matches[0][v], _dims(s, v), s.shapes.dtype(v)) for v in states}
        t.known |= {v: f.frame(v, _dims(s, v), s.shapes.dtype(v)) for v in frames}
        run(t, step.nodes)
        f.finish(list(map(t.rows, states.values())), list(map(t.rows, outputs)))

    def shape(value: ir.Value) -> tuple[int, ...]:
        return tuple(-1 if size is None else size for size in _sizes(_dims(s, value)))

    def sequence_of(frame: Hashable) -> tuple[ir.Value, int]:
        assert isinstance(frame, ir.Value)
        if len(matches) == 1:
            return s("Unsqueeze", frame, (0,)), 0
        joined = s("Concat", *(match[frame] for match in matches), axis=0)
        return s("Reshape", joined, (len(matches), *shape(frame))), 0

    f, _ = lower(s, _dims(s, next(iter(states))), trace)
    cell = write_cell(f, name, sequence_of, reverse=False)
    results: dict[ir.Value, ir.Value] = {}
    for value, steps in zip(outputs, cell.outputs, strict=True):
        joined = s("Reshape", steps, (-1, *shape(value)[1:]))
        split = ir.node("Split", [joined], {"num_outputs": len(matches)}, num_outputs=len(matches))
        results.update(
            zip((match[value] for match in matches), s.g.add(split).outputs, strict=True)
        )
    for value, final in zip(states.values(), cell.finals, strict=True):
        if value in step.results:
            results[matches[-1][value]] = final
    for old in filter(is_used, list(results)):
        replace(old, results[old])
    prune(*results)
