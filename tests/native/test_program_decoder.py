"""The core refuses each kind of invalid program, and says what is wrong with it."""

import re

import pytest

from trtrnn.cell import encoding
from trtrnn.cell.encoding import MOST_INSTRUCTIONS, MOST_ITEMS, MOST_VIEWS, MOST_WIDTH
from trtrnn.cell.program import Op
from trtrnn.native import Device, DType, Plan, TensorType, core

X, H, RESULT = 0, 1, 2


def view(value=X, offset=0, outer=1, inner=4, outer_stride=0, inner_stride=1):
    return value, offset, outer, inner, outer_stride, inner_stride


ADD = (Op.ADD, *view(X), *view(H))


def words(
    version=encoding.VERSION,
    sequences=(4,),
    states=(4,),
    constants=(),
    numbers=(),
    matrices=(),
    before=(),
    inside=(ADD,),
    after=(),
    next_states=(RESULT,),
    outputs=(RESULT,),
):
    """Write a program word by word. By default it adds up a sequence of width 4."""

    def counted(items):
        return [len(items), *(w for i in items for w in (i if isinstance(i, tuple) else [i]))]

    lists = sequences, states, constants, numbers, matrices, before, inside, after
    listed = [word for items in lists for word in counted(items)]
    return version, *listed, *next_states, *counted(outputs)


def then(*instruction, **fields):
    return words(inside=(ADD, instruction), **fields)


def joined(*views):
    return Op.JOIN, len(views), *(word for one in views for word in one)


def accept(program):
    return core().ops["CellRecurrence"].rules((program, 0))


WIDE = view(inner=MOST_WIDTH, inner_stride=0)
TOO_MANY = MOST_ITEMS + 1
REFUSALS = [
    (words(version=2), "its version is 2, but this library reads version 1"),
    ((*words(), 0, 0), "it has ended, but 2 more words follow"),
    (words()[:-1], "it ends before an output"),
    (words(sequences=()), "the number of sequences must be from 1 to 1024, got 0"),
    (words(states=()), "the number of states must be from 1 to 1024, got 0"),
    (words(outputs=()), "the number of outputs must be from 1 to 1024, got 0"),
    (words(sequences=[1] * TOO_MANY), "the number of sequences must be from 1 to 1024, got 1025"),
    (words(constants=[1] * TOO_MANY), "the number of constants must be from 0 to 1024, got 1025"),
    (words(numbers=[(0, 0)] * TOO_MANY), "the number of numbers must be from 0 to 1024"),
    (words(matrices=[(1, 1, 1, 0)] * TOO_MANY), "the number of matrices must be from 0 to 1024"),
    (words(constants=[0]), "a width must be from 1 to 4194304, got 0"),
    (words(constants=[MOST_WIDTH + 1]), "a width must be from 1 to 4194304, got 4194305"),
    (
        words(constants=[MOST_WIDTH] * 16),
        f"the total width of the values must be at most {encoding.MOST_TOTAL_WIDTH}",
    ),
    (
        then(*joined(WIDE), outputs=[3] * 17),
        f"the total width of the outputs must be at most {encoding.MOST_TOTAL_WIDTH}",
    ),
    (words(matrices=[(0, 4, 4, 0)]), "a matrix's blocks must be from 1 to"),
    (words(matrices=[(1, -4, 4, 0)]), "a matrix's inputs must be from 1 to"),
    (words(matrices=[(1, 4, 0, 0)]), "a matrix's outputs must be from 1 to"),
    (words(matrices=[(1, 4, 4, 2)]), "a matrix's transposed flag must be from 0 to 1, got 2"),
    (words(matrices=[(MOST_WIDTH,) * 3 + (0,)]), "the number of weights must be at most"),
    (
        words(matrices=[(1024, 1024, 1024, 0), (1, 1, 1, 0)]),
        f"the number of weights must be at most {encoding.MOST_WEIGHTS}",
    ),
    (
        words(inside=[ADD] * MOST_INSTRUCTIONS, after=[ADD]),
        "the number of instructions must be at most 4096, got 4097",
    ),
    (then(Op.JOIN, MOST_VIEWS - 1), "the number of views must be at most 16384, got 16385"),
    (then(Op.JOIN, 0), "the number of views must be from 1 to"),
    (then(max(Op) + 1, *view()), "an op must be from 0 to 26, got 27"),
    (then(Op.NUMBER, *view()), "an op must be from 0 to 26, got -1"),
    (then(Op.EXP, *view(3)), "a view's value must be from 0 to 2, got 3"),
    (then(Op.EXP, *view(offset=-1)), "a view's offset must be from 0 to"),
    (then(Op.EXP, *view(outer=0)), "a view's outer size must be from 1 to"),
    (then(Op.EXP, *view(inner=0)), "a view's inner size must be from 1 to"),
    (then(Op.EXP, *view(offset=1)), "a view reads elements 1 to 4 of a value of width 4"),
    (then(Op.SUM, *view(outer=2, inner=2, outer_stride=3)), "a view reads elements 0 to 4"),
    (then(*joined(view(offset=2, inner_stride=-1))), "a view reads elements -1 to 2"),
    (then(Op.EXP, *view(outer=MOST_WIDTH)), "the size of a view must be at most 4194304"),
    (then(*joined(WIDE, view())), "the width of a result must be at most 4194304, got 4194308"),
    (then(Op.EXP, *view(inner=2, inner_stride=2)), "a view's inner stride must be from 0 to 1"),
    (then(Op.MAX, *view(offset=3, inner_stride=-1)), "a view's inner stride must be from 0 to"),
    (then(Op.EXP, *view(outer_stride=-1)), "a view's outer stride must be from 0 to"),
    (
        then(Op.MUL, *view(), *view(outer=2, inner=2)),
        "elementwise views must have one shape, got (1, 4) and (2, 2)",
    ),
    (then(Op.PRODUCT, 0, *view()), "it has a product, but no matrix"),
    (
        then(Op.PRODUCT, 1, *view(), matrices=[(1, 4, 4, 0)]),
        "a product's matrix must be from 0 to 0, got 1",
    ),
    (
        then(Op.PRODUCT, 0, *view(), matrices=[(1, 3, 4, 0)]),
        "a product's lines must have the matrix's 3 inputs, got 4",
    ),
    (
        then(Op.PRODUCT, 0, *view(outer=3), matrices=[(2, 4, 4, 0)]),
        "a product's lines must divide among the 2 blocks, got 3",
    ),
    (
        then(Op.PRODUCT, 0, *view(inner_stride=0), matrices=[(1, 4, 4, 0)]),
        "a view's inner stride must be from 1 to 1, got 0",
    ),
    (
        then(Op.PRODUCT, 0, *view(outer=2), matrices=[(1, 4, MOST_WIDTH, 0)]),
        "the width of a result must be at most 4194304, got 8388608",
    ),
    (words(before=[ADD], inside=[]), "an instruction before the loop reads a state"),
    (words(next_states=[3]), "a next state must be from 0 to 2, got 3"),
    (then(Op.SUM, *view(), next_states=[3]), "a next state must have its state's width 4, got 1"),
    (words(next_states=[H]), "a next state is itself a state"),
    (words(inside=[], after=[ADD]), "a next state is computed after the loop"),
    (words(outputs=[-1]), "an output must be from 0 to 2, got -1"),
]


@pytest.mark.parametrize(("program", "message"), REFUSALS, ids=[text for _, text in REFUSALS])
def test_an_invalid_program_is_refused(program, message):
    start = r"CellRecurrence: the program is invalid at word \d+: "
    with pytest.raises(ValueError, match=start + re.escape(message)):
        accept(program)


def test_every_truncation_is_refused():
    program = then(
        Op.PRODUCT, 0, *view(), matrices=[(1, 4, 4, 0)], numbers=[(0, 0)], next_states=[3]
    )
    accept(program)
    for length in range(1, len(program)):
        with pytest.raises(ValueError, match=f"at word {length - 1}: it ends before"):
            accept(program[:length])


def test_a_word_must_fit_32_bits():
    with pytest.raises(ValueError, match="attribute program must be from -2147483648 to"):
        accept(words(numbers=[(0, 1 << 31)]))


def test_a_program_at_the_limits_is_accepted():
    chain = [(Op.MUL_ADD, *view(i + 1) * 3) for i in range(MOST_INSTRUCTIONS - 1)]
    last = joined(*(view(i) for i in range(MOST_INSTRUCTIONS)), view(), view(), view())
    outputs = [MOST_INSTRUCTIONS + 1] * MOST_ITEMS
    _, (y, _) = accept(words(inside=[*chain, last], outputs=outputs))
    assert y.axes[2].factor == MOST_ITEMS * 4 * (MOST_INSTRUCTIONS + 3)


def test_an_int8_layer_refuses_sums_that_could_overflow():
    layer, program = core().ops["CellLayer"], words(matrices=[(1, 65537, 1, 0)])
    layer.rules((program, 0, 1))
    with pytest.raises(ValueError, match="a matrix must have at most 65536 inputs, got 65537"):
        layer.rules((program, 0, 2))


def test_a_layer_refuses_the_gpu():
    x, h0 = TensorType(DType.FLOAT32, (2, 3, 4)), TensorType(DType.FLOAT32, (3, 4))
    with pytest.raises(ValueError, match="a layer runs only on the CPU"):
        Plan(core().ops["CellLayer"], (words(), 0, 0), [x, None, None, None, h0], Device.CUDA)
