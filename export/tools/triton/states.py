"""Finding the inputs and outputs that carry a streaming model's state."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NoReturn

from trtrnn.export.base.specs import TensorSpec, fits, is_batch, shape_text
from trtrnn.export.graph.state_flow import Successors
from trtrnn.export.tools.triton.state_aliases import without_alias

# The parts in which a state's input and output names differ: h and next_h, h_in and h_out, c0 and
# cn, past_key and present_key.
_AFFIXES = re.compile(
    r"^(next|new|prev|in|out)_|_(next|new|prev|in|out)$|(?<=^[hc])_?[0n]$|^(past|present)"
)
_STATE_NAME = re.compile(r"^[hc]x?(_?\d+)*$|state|hidden|cell|memory", re.IGNORECASE)


def find_states(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], successors: Successors
) -> dict[str, str]:
    """Find the inputs that are states, and return the name of the output that feeds each.

    The data flow decides where it shows a pair. Names settle the rest, such as the state of an
    ungated cell in plain operators, which looks like any other input.
    """
    successors = {
        spec.name: successors[spec.name]
        for spec in inputs
        if spec.name in successors and _can_start_from_zero(spec)
    }
    states = _by_data_flow(successors)
    states |= _by_name(
        [spec for spec in inputs if spec.name not in states],
        [spec for spec in outputs if spec.name not in states.values()],
        has_time=any(spec.shape and not is_timeless(spec) for spec in inputs),
    )
    for name, groups in successors.items():
        if name not in states and (free := [o for o in chain(*groups) if o not in states.values()]):
            _refuse_to_choose([name], free)
    if len(states) == len(inputs):
        return {}
    return {spec.name: states[spec.name] for spec in inputs if spec.name in states}


def _can_start_from_zero(spec: TensorSpec) -> bool:
    """Return whether the server can make a first state, which needs every size but the batch."""
    shape = spec.shape or ()
    # One dynamic axis before the features is a state's batch, whatever the file calls it.
    dynamic = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
    return is_timeless(spec) or (len(dynamic) == 1 and dynamic[0] < len(shape) - 1)


def _by_data_flow(successors: Successors) -> dict[str, str]:
    """Pair each input whose next value is certain, or that has the name of one that is possible."""
    states: dict[str, str] = {}
    claims = Counter(output for groups in successors.values() for output in chain(*groups))
    for name, groups in successors.items():
        free = [output for output in chain(*groups) if output not in states.values()]
        if named := [output for output in free if _stem(output) == _stem(name)]:
            states[name] = named[0]
        elif len(groups) == 1 and all(claims[output] == 1 for output in groups[0]):
            # A cell often returns h twice: first as its result, which the client must get.
            states[name] = groups[0][-1]
    return states


def _by_name(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], *, has_time: bool
) -> dict[str, str]:
    """Guess the pairs among tensors that have the same type and shape, and no time axis.

    Names that differ only by an affix, such as h and next_h, are paired first. Then the inputs that
    are named like states are paired in order with the remaining outputs of their type and shape.
    """
    unpaired = [spec for spec in outputs if is_timeless(spec)]
    states: dict[str, str] = {}

    def same_spec(spec: TensorSpec, others: Sequence[TensorSpec]) -> list[TensorSpec]:
        return [other for other in others if (other.dtype, other.shape) == (spec.dtype, spec.shape)]

    for spec in inputs:
        if named := [o for o in same_spec(spec, unpaired) if _stem(o.name) == _stem(spec.name)]:
            states[spec.name] = named[0].name
            unpaired.remove(named[0])
    # If no input has a time axis, then data is shaped like a state, and pairing in order is unsafe.
    named = [spec for spec in inputs if _STATE_NAME.search(without_alias(spec.name))]
    rest = [spec for spec in named if has_time and spec.name not in states]
    for spec in rest:
        peers, candidates = same_spec(spec, rest), same_spec(spec, unpaired)
        if len(peers) == len(candidates):
            states[spec.name] = candidates[peers.index(spec)].name
        elif candidates:
            _refuse_to_choose([s.name for s in peers], [s.name for s in candidates])
    return states


def _stem(name: str) -> str:
    return _AFFIXES.sub("", without_alias(name))


def _refuse_to_choose(inputs: Sequence[str], outputs: Sequence[str]) -> NoReturn:
    raise ValueError(
        f"cannot tell how the inputs {inputs} pair with the outputs {outputs}. "
        "Give --state INPUT=OUTPUT, or --stateless."
    )


def is_timeless(spec: TensorSpec) -> bool:
    """Return whether the tensor has axes, and none of them is dynamic except the batch."""
    return bool(spec.shape) and all(isinstance(a, int) or is_batch(a) for a in spec.shape or ())


def check_states(
    states: Mapping[str, str], inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> None:
    """Raise unless each of the user's pairs joins an input to a matching output of its own."""
    ins, outs = ({spec.name: spec for spec in side} for side in (inputs, outputs))
    for name, output in states.items():
        if name not in ins or output not in outs:
            raise ValueError(
                f"a state must pair one of the inputs {list(ins)} with one of the outputs "
                f"{list(outs)}, got {name}={output}"
            )
        first, second = ins[name], outs[output]
        if first.dtype != second.dtype or not fits(first.shape or (), second.shape or ()):
            found = " and ".join(f"{s.dtype} {shape_text(s.shape or ())}" for s in (first, second))
            raise ValueError(f"the state {name}={output} must have one type and shape, got {found}")
    if len(set(states.values())) < len(states):
        raise ValueError(f"each state must have an output of its own, got {dict(states)}")
    if states and len(states) == len(ins):
        raise ValueError("a request must have an input, and here every input is a state")
