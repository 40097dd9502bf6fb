"""Which of a step's calls run on whole sequences, and which in a scan."""

from collections.abc import Iterable, Sequence

from trtrnn.cell.pytorch.functions import Apply
from trtrnn.loops.graph import Call, Graph
from trtrnn.loops.operators import may_be_random
from trtrnn.loops.replay import Step
from trtrnn.loops.report import Unliftable
from trtrnn.loops.scanning import Scanner
from trtrnn.loops.whole_sequences import CELLS, NOT_IN_PROGRAMS, has_rule, state_operands

_READS_VALUES = "branches on a tensor's values, or needs them in Python"
_READS = {
    "data_ptr": "calls a native kernel",
    **dict.fromkeys(["register_hook", "retain_grad"], "has a side effect on gradients"),
    **dict.fromkeys(["__repr__", "__format__"], "has a side effect: it prints a tensor"),
}


class Plan:
    """This depends on the graph alone, so it serves every call of a loop. It holds no tensors."""

    def __init__(self, graph: Graph, lines: Sequence[str]) -> None:
        self._graph, self._states = graph, dict(graph.states)
        self.varying = _varying(graph, lines)
        """The values that may differ from step to step."""
        nexts = set(self._states.values())
        last = [v for v in graph.leftovers if v in self.varying and v not in nexts]
        self.outputs = list(dict.fromkeys([*graph.outputs, *last]))
        needed = _needed(graph.calls, [*self.outputs, *nexts])
        self.scanner: Scanner | None = None
        self.whole = [call for call in needed if not self.varying.isdisjoint(call.operands)]
        """The calls that run on whole sequences, before any scan."""
        if self._needs_no_scan(needed):
            return
        self.whole = self._hoisted(needed)
        inside = [call for call in needed if not any(call is other for other in self.whole)]
        made = {v for call in inside for v in call.results if v not in call.operands}
        read = [*(v for call in inside for v in call.operands), *self.outputs, *nexts]
        inputs = [v for v in dict.fromkeys(read) if v not in made and v not in self._states]
        sequences = {*graph.frames, *(call.results[0] for call in self.whole)}
        by_call = dict(zip(map(id, graph.calls), lines, strict=True))
        self.scanner = Scanner(
            Step(
                [(call, by_call[id(call)]) for call in inside],
                self._states,
                [v for v in inputs if v in sequences],
                [v for v in inputs if v not in sequences],
                self.outputs,
            )
        )

    def _needs_no_scan(self, calls: Sequence[Call]) -> bool:
        """Return whether each state belongs to one of torch.nn's cells, and the rest has rules."""
        sequences, states = set(self._graph.frames), dict(self._states)
        for call in calls:
            if self.varying.isdisjoint([*call.operands, *call.results]):
                continue
            if call.name in CELLS and call.operands[0] in sequences:
                own = state_operands(call)
                if not self.varying.isdisjoint(call.operands[1 + len(own) :]):
                    return False
                if tuple(states.pop(state, None) for state in own) != call.results:
                    return False
            elif not self._takes_sequences(call, sequences):
                return False
            sequences.add(call.results[0])
        return not states and sequences.issuperset(self.outputs)

    def _hoisted(self, calls: Sequence[Call]) -> list[Call]:
        """Return the calls on no state that a program lacks, or that may have no batch."""
        sequences, ranks, possible = set(self._graph.frames), self._graph.ranks, []
        for call in calls:
            if call.changed:
                break
            if self._takes_sequences(call, sequences):
                possible.append(call)
                sequences.add(call.results[0])
        wanted = [
            call.results[0]
            for call in possible
            if call.name in NOT_IN_PROGRAMS
            or any(ranks[v] < 2 for v in call.operands if v in sequences)
        ]
        return _needed(possible, wanted)

    def _takes_sequences(self, call: Call, sequences: set[int]) -> bool:
        varying = self.varying.intersection(call.operands)
        return bool(varying) and varying <= sequences and has_rule(call, varying, self._graph.ranks)


def _varying(graph: Graph, lines: Sequence[str]) -> set[int]:
    varying = {*graph.frames, *dict(graph.states)}
    for call, line in zip(graph.calls, lines, strict=True):
        is_opaque = isinstance(call.function, Apply) or may_be_random(call.name)
        if is_opaque or not varying.isdisjoint(call.operands):
            if not (call.results or call.changed):
                raise Unliftable(f"{_READS.get(call.name, _READS_VALUES)} ({call.name} at {line})")
            varying.update(call.changed, (v for v in call.results if v not in call.operands))
    return varying


def _needed(calls: Sequence[Call], values: Iterable[int]) -> list[Call]:
    needed, found = set(values), []
    for call in reversed(calls):
        if not needed.isdisjoint([*call.results, *call.changed]):
            needed.update(call.operands)
            found.append(call)
    return found[::-1]
