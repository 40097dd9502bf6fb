"""Moving matrix products out of the loop over time.

A product is far faster on many steps at once. Elementwise work is not: outside the loop it would
only write and read a whole sequence more, which for a state with two axes is very large. So it
leaves the loop only together with a product.
"""

from typing import NamedTuple

from trtrnn.cell.program import Op, Program, Value, ancestors


class Phases(NamedTuple):
    """A program's instructions, by when they run."""

    before: list[Value]
    """These depend on no state."""
    inside: list[Value]
    after: list[Value]
    """These feed no state."""


def phases(program: Program) -> Phases:
    stateful = set(program.states)
    for value in program.instructions:
        if not stateful.isdisjoint(value.operands):
            stateful.add(value)
    products = [value for value in program.instructions if _gains_from_hoisting(value)]
    early = set(ancestors((value for value in products if value not in stateful), program.inputs))
    late = (set(products) & stateful) - set(ancestors(program.next_states, program.inputs))
    result = Phases([], [], [])
    for value in program.instructions:
        if not late.isdisjoint(value.operands):
            late.add(value)
        phase = (
            result.before if value in early else result.after if value in late else result.inside
        )
        phase.append(value)
    return result


def _gains_from_hoisting(value: Value) -> bool:
    # A matrix that is applied along a second axis is small beside the values that it multiplies.
    return value.matrix is not None and value.views[0].outer == value.matrix.blocks


def loop_of(program: Program) -> Program:
    """Return the part of a program that runs inside the loop.

    Its sequences are among the program's sequences and the results from before the loop. Its
    outputs are what the instructions after the loop read, and the program's other outputs.
    """
    before, _, after = phases(program)
    sequences = (*program.sequences, *before)
    outside, fixed = {*sequences, *after}, set(program.constants)
    read = [
        operand
        for value in after
        for operand in value.operands
        if operand not in fixed and (operand.op != Op.NUMBER or operand in program.inputs)
    ]
    outputs = tuple(dict.fromkeys(v for v in (*program.outputs, *read) if v not in outside))
    return Program(
        sequences,
        program.states,
        program.constants,
        program.matrices,
        program.next_states,
        outputs or (Value(Op.NUMBER, 1),),
    ).pruned()
