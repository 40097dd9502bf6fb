"""Pairing the inputs that are a stream's states with the outputs that continue them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

from trtrnn.export.base.specs import TensorSpec, is_batch, shape_text
from trtrnn.export.graph.state_flow import Successors, can_feed, signal_of
from trtrnn.export.graph.state_names import (
    names_a_cache,
    names_a_recurrent_state,
    names_a_state,
    stem,
)
from trtrnn.export.graph.stream_clues import StreamClues


class AmbiguousStates(ValueError):
    """Several pairings are possible. The message lacks the way out, which is the caller's."""

    def __init__(self, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__(f"cannot tell how the inputs {inputs} pair with the outputs {outputs}.")


def find_pairs(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], clues: StreamClues
) -> dict[str, str]:
    """Find the inputs that are states, and return the name of the output that feeds each.

    A record decides alone. Otherwise the data flow decides where it shows a pair. Names settle the
    rest, such as the state of an ungated cell in plain operators, which looks like any other input.
    """
    if clues.record:
        return dict(clues.record.states)
    if clues.runs_backwards:
        return {}
    successors = {s.name: clues.successors[s.name] for s in inputs if s.name in clues.successors}
    states = _by_data_flow(successors)
    signal = signal_of(inputs, outputs, clues.time_axes, successors)
    states |= _by_name(
        [spec for spec in inputs if spec.name not in (*states, signal)],
        [spec for spec in outputs if spec.name not in states.values()],
        clues,
        has_time=any(spec.shape and not is_timeless(spec) for spec in inputs),
    )
    for name, groups in successors.items():
        if name not in states and (free := [o for o in chain(*groups) if o not in states.values()]):
            raise AmbiguousStates([name], free)
    if len(states) == len(inputs):
        return {}
    return {spec.name: states[spec.name] for spec in inputs if spec.name in states}


def _by_data_flow(successors: Successors) -> dict[str, str]:
    """Pair each input that has the name of a possible next value, or whose next one is certain."""
    states: dict[str, str] = {}
    for name, groups in successors.items():
        free = (output for output in chain(*groups) if output not in states.values())
        if named := [output for output in free if stem(output) == stem(name)]:
            states[name] = named[0]
    while True:
        left = {
            name: [group for group in groups if set(group).isdisjoint(states.values())]
            for name, groups in successors.items()
            if name not in states
        }
        claims = Counter(output for groups in left.values() for output in chain(*groups))
        # A cell often returns h twice: first as its result, which the client must get.
        certain = {
            name: groups[0][-1]
            for name, groups in left.items()
            if len(groups) == 1 and all(claims[output] == 1 for output in groups[0])
        }
        if not certain:
            return states
        states |= certain


def _by_name(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    clues: StreamClues,
    *,
    has_time: bool,
) -> dict[str, str]:
    """Guess the pairs among tensors that have the same type and shape.

    Names that differ only by an affix, such as h and next_h, are paired first. Then the inputs that
    are named like states are paired with the only output that they can become, or else in order.
    """
    unpaired, states = list(outputs), dict[str, str]()

    def alike(spec: TensorSpec, others: Sequence[TensorSpec]) -> list[TensorSpec]:
        same = [other for other in others if (other.dtype, other.shape) == (spec.dtype, spec.shape)]
        return same if spec.shape == () or is_timeless(spec) else []

    def pair(spec: TensorSpec, output: TensorSpec) -> None:
        states[spec.name] = output.name
        unpaired.remove(output)

    for spec in inputs:
        fitting = [o for o in unpaired if can_feed(o, spec)] if _is_named(spec, clues) else []
        for output in (*alike(spec, unpaired), *fitting):
            if stem(output.name) == stem(spec.name):
                pair(spec, output)
                break
    named = [spec for spec in inputs if spec.name not in states and _is_named(spec, clues)]
    claims = Counter(output for spec in named for output in clues.dependents.get(spec.name, ()))
    for spec in named:
        found = [o for o in alike(spec, unpaired) if o.name in clues.dependents.get(spec.name, ())]
        if len(found) == 1 and claims[found[0].name] == 1 and len(unpaired) > 1:
            pair(spec, found[0])
    # If no input has a time axis, then data is shaped like a state, and pairing in order is unsafe.
    rest = [
        s for s in inputs if has_time and s.name not in states and names_a_recurrent_state(s.name)
    ]
    for spec in rest:
        peers, candidates = alike(spec, rest), alike(spec, unpaired)
        if candidates and len(peers) == len(candidates):
            states[spec.name] = candidates[peers.index(spec)].name
        elif candidates:
            raise AmbiguousStates([s.name for s in peers], [s.name for s in candidates])
    return states


def _is_named(spec: TensorSpec, clues: StreamClues) -> bool:
    """Return whether the input is named like a state. A sequence of hidden states is data."""
    is_sequence = spec.name in clues.time_axes and not names_a_cache(spec.name)
    return names_a_state(spec.name) and not is_sequence


def is_timeless(spec: TensorSpec) -> bool:
    """Return whether the tensor has axes, and none of them is dynamic except the batch."""
    return bool(spec.shape) and all(isinstance(a, int) or is_batch(a) for a in spec.shape or ())


def check_pairs(
    states: Mapping[str, str], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> None:
    """Raise unless each pair joins an input to a matching output of its own."""
    ins, outs = ({spec.name: spec for spec in side} for side in (inputs, outputs))
    for name, output in states.items():
        if name not in ins or output not in outs:
            raise ValueError(
                f"a state must pair one of the inputs {list(ins)} with one of the outputs "
                f"{list(outs)}, got {name}={output}"
            )
        if not can_feed(outs[output], ins[name]):
            specs = ins[name], outs[output]
            found = " and ".join(f"{s.dtype} {shape_text(s.shape or ())}" for s in specs)
            raise ValueError(f"the state {name}={output} must have one type and shape, got {found}")
    if len(set(states.values())) < len(states):
        raise ValueError(f"each state must have an output of its own, got {dict(states)}")


def unpaired_states(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    clues: StreamClues,
    states: Mapping[str, str],
) -> dict[str, list[str]]:
    """Return the other inputs that look like states, each with the outputs that may continue it."""
    if clues.record:
        return {name: [out] for name, out in clues.record.states.items() if name not in states}
    known = {*states, *clues.successors, *clues.starters}
    signal = signal_of(inputs, outputs, clues.time_axes, known)
    free = [spec for spec in outputs if spec.name not in states.values()]
    found = {}
    for spec in (spec for spec in inputs if spec.name not in (*states, signal)):
        fitting = [output.name for output in free if can_feed(output, spec)]
        following = [o for o in chain(*clues.successors.get(spec.name, ())) if o in fitting]
        mixed = [o for o in clues.dependents.get(spec.name, ()) if o in fitting]
        # With one output left, that is the model's result.
        is_mixed = mixed and len(free) > 1 and spec.name not in clues.time_axes
        if following or is_mixed or spec.name in clues.starters or _is_named(spec, clues):
            found[spec.name] = following or mixed or fitting
    return found
