"""Finding the inputs and outputs that carry a streaming model's state."""

import re
from collections.abc import Mapping, Sequence

from trtrnn.export.base.specs import TensorSpec, fits, is_batch, shape_text
from trtrnn.export.tools.triton.state_aliases import without_alias

# The parts in which a state's input and output names differ: h and next_h, h_in and h_out, c0 and
# cn.
_AFFIXES = re.compile(r"^(next|new|prev|in|out)_|_(next|new|prev|in|out)$|(?<=^[hc])_?[0n]$")
_STATE_NAME = re.compile(r"^[hc]x?(_?\d+)*$|state|hidden|cell|memory", re.IGNORECASE)


def find_states(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> dict[str, str]:
    """Guess which inputs are states, and return the name of the output that feeds each.

    A state has the same type and shape as an input and as an output, and no time axis. Names that
    differ only by an affix, such as h and next_h, are paired first. Then the inputs that are named
    like states are paired in order with the remaining outputs of their type and shape.
    """
    has_time = any(spec.shape and not is_timeless(spec) for spec in inputs)
    unpaired = [spec for spec in outputs if is_timeless(spec)]
    states: dict[str, str] = {}

    def same_spec(spec: TensorSpec, others: Sequence[TensorSpec]) -> list[TensorSpec]:
        return [other for other in others if (other.dtype, other.shape) == (spec.dtype, spec.shape)]

    for spec in inputs:
        stem = _AFFIXES.sub("", without_alias(spec.name))
        for output in [o for o in same_spec(spec, unpaired) if _AFFIXES.sub("", o.name) == stem][
            :1
        ]:
            states[spec.name] = output.name
            unpaired.remove(output)
    # If no input has a time axis, then data is shaped like a state, and pairing in order is unsafe.
    named = [spec for spec in inputs if _STATE_NAME.search(without_alias(spec.name))]
    rest = [spec for spec in named if has_time and spec.name not in states]
    for spec in rest:
        peers, candidates = same_spec(spec, rest), same_spec(spec, unpaired)
        if len(peers) == len(candidates):
            states[spec.name] = candidates[peers.index(spec)].name
        elif candidates:
            raise ValueError(
                f"cannot tell how the inputs {[s.name for s in peers]} pair with the outputs "
                f"{[s.name for s in candidates]}. Give --state INPUT=OUTPUT, or --stateless."
            )
    return states if len(states) < len(inputs) else {}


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
