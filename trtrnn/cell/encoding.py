"""A program as a list of 32-bit integers, which is how nodes store it and the kernels read it.

docs/nodes.md describes the format. The core's decoder is the judge of what is valid.
"""

import struct
from collections.abc import Iterable, Sequence

from trtrnn.cell.hoisting import phases
from trtrnn.cell.program import Matrix, Op, Program, Value, View, instruction

VERSION = 1

# The core has the same limits.
MOST_INSTRUCTIONS = 4096
MOST_VIEWS = 16384
MOST_ITEMS = 1024
"""The most sequences, states, constants, numbers, matrices or outputs."""
MOST_WIDTH = 1 << 22
"""The most elements in one value or view."""
MOST_TOTAL_WIDTH = 1 << 26
MOST_WEIGHTS = 1 << 30

Words = tuple[int, ...]

_DOUBLE, _HALVES = struct.Struct(">d"), struct.Struct(">ii")


def encode(program: Program) -> Words:
    before, inside, after = phases(program)
    # The kernels update the states one by one, so none may be read from another.
    copies = {
        value: instruction(Op.JOIN, value.whole())
        for value in program.next_states
        if value in program.states
    }
    inside += copies.values()
    numbers = [v for v in program.values if v.op == Op.NUMBER and v not in program.inputs]
    inputs = program.sequences, program.states, program.constants
    order = [value for group in (*inputs, numbers, before, inside, after) for value in group]
    index = {value: i for i, value in enumerate(order)}

    def words_of(value: Value) -> list[int]:
        words = [int(value.op)]
        if value.op == Op.JOIN:
            words.append(len(value.views))
        if value.matrix:
            words.append(program.matrices.index(value.matrix))
        return words + [word for view in value.views for word in (index[view.value], *view[1:])]

    return (
        VERSION,
        *(word for group in inputs for word in _counted([value.width] for value in group)),
        *_counted(_HALVES.unpack(_DOUBLE.pack(value.number)) for value in numbers),
        *_counted((m.blocks, m.inputs, m.outputs, int(m.transposed)) for m in program.matrices),
        *(word for phase in (before, inside, after) for word in _counted(map(words_of, phase))),
        *(index[copies.get(value, value)] for value in program.next_states),
        *_counted([index[value]] for value in program.outputs),
    )


def _counted(items: Iterable[Sequence[int]]) -> list[int]:
    listed = list(items)
    return [len(listed), *(word for item in listed for word in item)]


def decode(words: Sequence[int]) -> Program:
    """Return the program of words that the core has accepted."""
    take = iter(words[1:]).__next__
    sequences, states, constants = (
        tuple(Value(Op.INPUT, take()) for _ in range(take())) for _ in range(3)
    )
    values = [*sequences, *states, *constants]
    for _ in range(take()):
        values.append(Value(Op.NUMBER, 1, number=_DOUBLE.unpack(_HALVES.pack(take(), take()))[0]))
    matrices = tuple(Matrix(take(), take(), take(), bool(take())) for _ in range(take()))
    for _ in range(3):
        for _ in range(take()):
            op = Op(take())
            count = take() if op == Op.JOIN else op.arity
            matrix = matrices[take()] if op == Op.PRODUCT else None
            views = [View(values[take()], *(take() for _ in range(5))) for _ in range(count)]
            values.append(instruction(op, *views, matrix=matrix))
    next_states = tuple(values[take()] for _ in states)
    outputs = tuple(values[take()] for _ in range(take()))
    return Program(sequences, states, constants, matrices, next_states, outputs)
