"""Finding initial states for a loop whose first step differs from the others.

With `h = None` or `if t == 0`, the first step mostly computes what later steps do, from a state
that it makes itself. Matching the two graphs finds that state, and all steps are then alike.
"""

from typing import Any

import torch
from torch import Tensor

from trtrnn.loops.body import Body, same_sequence
from trtrnn.loops.graph import Argument, Call, Extent, Operand, is_container
from trtrnn.loops.writes import positions_of
from trtrnn.ops.tracers import is_traced

_SUMS = {"add", "__add__", "__radd__"}
# These are zero if any operand is.
_PRODUCTS = {"mul", "__mul__", "__rmul__", "matmul", "__matmul__", "mm", "bmm", "linear"}


def initial_states(first: Body, steady: Body) -> dict[int, Tensor] | None:
    """Return the states from which `steady` computes what `first` did, if any are found."""
    if any(call.changed for body in (first, steady) for call in body.graph.calls):
        return None
    results, wanted = _results_of(first), _results_of(steady)
    if len(first.draws) != len(steady.draws) or len(first.collected) != len(steady.collected):
        return None
    if len(first.recording.writes) != len(steady.recording.writes):
        return None
    matcher = _Matcher(first, steady)
    if not all(
        key in results and matcher.match(value, results[key]) for key, value in wanted.items()
    ):
        return None
    return {state: matcher.initial(state) for state in steady.states}


def _results_of(body: Body) -> dict[Any, int]:
    """Return the values that later steps and later code depend on, by where the step puts them."""
    found: dict[Any, int] = dict(body.assigned)
    for growth, values, _ in body.collected:
        found |= {(growth.path, i, len(values)): v for i, v in enumerate(values)}
    found |= {(w.target, str(positions_of(w))): w.value for w in body.recording.writes}
    return found | {path: each.value for path, each in body.joined.items()}


class _Matcher:
    def __init__(self, first: Body, steady: Body) -> None:
        self._first, self._steady = first, steady
        self._made_first, self._made_steady = map(_makers, (first, steady))
        # Zero times NaN is not zero. So only an exporter takes that risk, for which a file stays
        # one node that can be streamed, and only with inputs that the first step reads too.
        self._may_drop_terms = is_traced() and all(
            any(same_sequence(first, a, steady, b) for a in first.reads) for b in steady.reads
        )
        self._bound: dict[int, Argument] = {}
        self._known: dict[tuple[int, int], bool] = {}

    def initial(self, state: int) -> Tensor:
        like, (kind, content) = self._steady.values[state], self._bound.get(state, (int, 0))
        if kind is Tensor:
            return self._first.initial(content).expand(like.shape)
        return torch.full(like.shape, content, dtype=like.dtype, device=like.device)

    def match(self, value: int, other: int) -> bool:
        """Return whether a value of the steady step can be made equal to one of the first step."""
        if (value, other) not in self._known:
            bound, known = dict(self._bound), dict(self._known)
            if not (found := self._match(value, other)):
                self._bound, self._known = bound, known
            self._known[value, other] = found
        return self._known[value, other]

    def _match(self, value: int, other: int) -> bool:
        first, steady = self._first, self._steady
        if value in steady.states:
            return self._bind(value, (Tensor, other))
        if value in steady.frames:
            source = first.recording.frames.get(other)
            if value in steady.draws:
                return (value, other) in zip(steady.draws, first.draws, strict=True)
            return source is not None and same_sequence(first, source, steady, steady.frames[value])
        if (call := self._made_steady.get(value)) is None:
            return steady.values[value] is first.values[other]
        if (twin := self._made_first.get(other)) and _are_alike(call, value, twin, other):
            bound, known = dict(self._bound), dict(self._known)
            if self._match_arguments(call.arguments, twin.arguments):
                return True
            self._bound, self._known = bound, known
        is_sum = call.name in _SUMS and len(call.operands) == 2 and not call.arguments[1][1][1]
        if not (is_sum and self._may_drop_terms):
            return False
        # The first step may leave out a term that is zero without a state.
        return first.values[other].shape == steady.values[value].shape and any(
            state is not None and self.match(kept, other) and self._bind(state, (int, 0))
            for kept, dropped in (call.operands, call.operands[::-1])
            for state in [self._factor_of(dropped)]
        )

    def _match_arguments(self, argument: Argument, other: Argument) -> bool:
        kind, content = _resolved(argument, self._steady)
        other_kind, other_content = other = _resolved(other, self._first)
        if kind is Tensor and other_kind is Tensor:
            return self.match(content, other_content)
        if kind is Tensor:
            is_number = other_kind in (int, float)
            return is_number and content in self._steady.states and self._bind(content, other)
        if is_container(kind) and is_container(other_kind):
            pairs = zip(content, other_content, strict=False)
            return len(content) == len(other_content) and all(
                self._match_arguments(*p) for p in pairs
            )
        return kind is other_kind and bool(content == other_content)

    def _bind(self, state: int, start: Argument) -> bool:
        if start[0] is Tensor:
            like, given = self._steady.values[state], self._first.values[start[1]]
            # One row may stand for the whole batch.
            row = like.shape[1:] if like.dim() > 1 else like.shape
            if given.dtype != like.dtype or given.shape not in (like.shape, row, (1, *row)):
                return False
        return self._bound.setdefault(state, start) == start

    def _factor_of(self, value: int) -> int | None:
        """Return a state that makes this value zero by being zero."""
        if value in self._steady.states:
            return value
        call = self._made_steady.get(value)
        if call is None or call.name not in _PRODUCTS or len(call.operands) > 2:
            return None
        return next((s for s in map(self._factor_of, call.operands) if s is not None), None)


def _resolved(argument: Argument, body: Body) -> Argument:
    kind, content = argument
    if kind in (Operand, Extent):
        return type(number := body.recording.numbers[content]), number
    return argument


def _makers(body: Body) -> dict[int, Call]:
    return {v: call for call in body.graph.calls for v in call.results if v not in call.operands}


def _are_alike(call: Call, value: int, twin: Call, other: int) -> bool:
    is_same_call = call.function == twin.function and call.drops_gradient == twin.drops_gradient
    return is_same_call and call.results.index(value) == twin.results.index(other)
