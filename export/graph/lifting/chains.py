"""Joining written-out steps into a chain, in which each continues the states of the one before."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.graph.control_flow import nodes_inside
from trtrnn.export.graph.lifting.scope import Scope
from trtrnn.export.graph.lifting.steps import Match, Step, matched, step_of
from trtrnn.export.graph.queries import is_onnx_op
from trtrnn.export.graph.written_cells import Cell


class Chain(NamedTuple):
    step: Step
    """The nodes of one of the steps, which stand for those of all."""
    matches: list[Match]
    states: dict[ir.Value, ir.Value]
    """Maps each of the step's inputs that is a state to its next value."""

    @property
    def frames(self) -> list[ir.Value]:
        return [value for value in self.step.inputs if value not in self.states]

    @property
    def nodes(self) -> set[ir.Node | None]:
        return {node for match in self.matches for node in self.step.nodes_in(match)}

    def waits_for_itself(self) -> bool:
        """Return whether a step's results reach one of its own inputs through other nodes."""
        inputs = [match[value] for match in self.matches for value in self.frames]
        return _depend_on(inputs, {m[value] for m in self.matches for value in self.step.results})


def chain_from(s: Scope, first: Cell, cells: Sequence[Cell]) -> Chain:
    """Return the longest chain that goes on from this cell, which may be the cell alone."""
    results = {value for cell in cells for value in cell.results}
    owners = {node: cell for cell in cells for node in _state_readers(cell.update)}

    def successor(cell: Cell) -> Cell | None:
        readers = (owners.get(node) for value in cell.results for node in value.consumers())
        return next((reader for reader in readers if reader and reader is not cell), None)

    # Only a step's successor shows which of its inputs are states.
    if second := successor(first):
        step = step_of(s, second, results)
        links = zip(first.results, second.results, strict=False)
        chain = Chain(step, [], {old: new for old, new in links if old in step.inputs})
        cell: Cell | None = first
        while cell and chain.states and _inserts(s, chain, cell.results, len(chain.matches)):
            cell = successor(cell)
        if len(chain.matches) > 1:
            # A step that starts from zeros is not known as a cell.
            if len(chain.states) == len(step.results):
                _inserts(s, chain, [chain.matches[0][old] for old in chain.states], 0)
            return chain
    return _alone(step_of(s, first, results), first)


def _alone(step: Step, cell: Cell) -> Chain:
    states = {old: new for old, new in cell.states if old and new and old in step.inputs}
    if len(states) < len(cell.results):
        # An LSTM's h cannot always be told from x. The kernels take a short sequence far faster if
        # some product reads a state, so one of the two becomes a state that never changes.
        readers = (n for n in step.nodes if n in step.products or is_onnx_op(n, "Concat"))
        factors = [value for node in readers for value in node.inputs if value in step.inputs]
        states |= {value: value for value in factors[-1:] if value and value not in states}
    values = [*step.inputs, *(value for node in step.nodes for value in node.outputs)]
    return Chain(step, [dict(zip(values, values, strict=True))], states)


def _state_readers(update: ir.Node) -> set[ir.Node]:
    """Return the nodes that may read the old state for an update, as in (h - n) * z + n."""
    terms = {node for node in update.predecessors() if is_onnx_op(node, "Mul")}
    factors = (node for term in terms for node in term.predecessors())
    return terms | {node for node in factors if is_onnx_op(node, "Sub")}


def _inserts(s: Scope, chain: Chain, results: Sequence[ir.Value], place: int) -> bool:
    """Put the step with these results at one end of the chain if it fits, and say if it does."""
    step, matches, states = chain
    if (match := matched(s, step, results)) is None or not step.is_closed(match):
        return False
    if any(s.shapes.sizes(match[value]) != s.shapes.sizes(value) for value in step.inputs):
        return False
    if matches:
        earlier, later = (matches, [match]) if place else ([match], matches)
        if any(later[0][old] is not earlier[-1][new] for old, new in states.items()):
            return False
        # A step whose input comes from an earlier step, as a decoder's does, must wait for it.
        frames = [each[value] for each in later for value in chain.frames]
        if _depend_on(frames, {each[value] for each in earlier for value in step.results}):
            return False
    matches.insert(place, match)
    return True


def _depend_on(values: list[ir.Value], sources: set[ir.Value]) -> bool:
    seen = set(values)
    for value in values:
        if node := value.producer():
            read = {x for reader in (node, *nodes_inside(node)) for x in reader.inputs if x}
            values += read - seen
            seen |= read
    return not seen.isdisjoint(sources)
