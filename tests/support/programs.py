"""Programs to test the interpreters with: random ones, and a few cells that are built by hand."""

import itertools

import numpy as np

from trtrnn.cell.program import Matrix, Op, Program, Value, View, instruction

SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33)
# Rounding may take these ops' results across a jump, so they only get operands that are exact.
JUMPS = (Op.FLOOR, Op.LESS, Op.LESS_EQUAL, Op.EQUAL)
_OPS = [*(op for op in Op if op >= 0), *[Op.JOIN, Op.PRODUCT] * 3, Op.SUM, Op.ADD, Op.MUL]


def given(width):
    return Value(Op.INPUT, width)


def number(value):
    return Value(Op.NUMBER, 1, number=value)


def piece(value, offset, size):
    return View(value, offset, 1, size, 0, 1)


def apply(op, *operands):
    """Apply an elementwise op to views and to whole values. A value of width 1 broadcasts."""
    views = [x.whole() if isinstance(x, Value) else x for x in operands]
    _, _, outer, inner, _, _ = max(views, key=lambda view: view.size)
    return instruction(
        op, *(v if v.size > 1 else View(v.value, v.offset, outer, inner, 0, 0) for v in views)
    )


def product(value, matrix):
    """Multiply all of a value by a matrix."""
    lines = View(value, 0, value.width // matrix.inputs, matrix.inputs, matrix.inputs, 1)
    return instruction(Op.PRODUCT, lines, matrix=matrix)


def lstm(inputs, hidden):
    """Return an LSTM. Its matrices are PyTorch's two, and its constant is the sum of the biases."""
    x, h, c, bias = given(inputs), given(hidden), given(hidden), given(4 * hidden)
    weight_ih, weight_hh = Matrix(1, inputs, 4 * hidden), Matrix(1, hidden, 4 * hidden)
    gates = apply(Op.ADD, apply(Op.ADD, product(x, weight_ih), bias), product(h, weight_hh))
    i, f, g, o = (
        apply(op, piece(gates, k * hidden, hidden))
        for k, op in enumerate([Op.SIGMOID, Op.SIGMOID, Op.TANH, Op.SIGMOID])
    )
    next_c = apply(Op.MUL_ADD, f, c, apply(Op.MUL, i, g))
    next_h = apply(Op.MUL, o, apply(Op.TANH, next_c))
    return Program((x,), (h, c), (bias,), (weight_ih, weight_hh), (next_h, next_c), (next_h,))


def gated_unit(inputs, hidden):
    """Return a cell with a product before the loop, two dependent ones in it, and one after it."""
    x, h = given(inputs), given(hidden)
    matrices = into, gate, candidate, out = (
        Matrix(1, inputs, 2 * hidden),
        Matrix(1, hidden, hidden),
        Matrix(1, hidden, hidden, transposed=True),
        Matrix(1, hidden, inputs),
    )
    both = product(x, into)
    f = apply(Op.SIGMOID, apply(Op.ADD, piece(both, 0, hidden), product(h, gate)))
    reset = product(apply(Op.MUL, f, h), candidate)
    new = apply(Op.TANH, apply(Op.ADD, piece(both, hidden, hidden), reset))
    next_h = apply(Op.MUL_ADD, f, apply(Op.SUB, new, h), h)
    y = apply(Op.ADD, product(next_h, out), x)
    return Program((x,), (h,), (), matrices, (next_h,), (y, f))


def leaky_sum(width):
    """Return a cell that is purely elementwise."""
    x, h, decay = given(width), given(width), given(width)
    next_h = apply(Op.MUL_ADD, apply(Op.SIGMOID, decay), h, x)
    return Program((x,), (h,), (decay,), (), (next_h,), (apply(Op.TANH, next_h),))


def selective_scan(channels, modes):
    """Return a scan in the style of Mamba, whose state is (channels, modes)."""
    x, step, b, c = given(channels), given(channels), given(modes), given(modes)
    h, a = given(channels * modes), given(channels * modes)

    def spread(value, outer_stride, inner_stride):
        return View(value, 0, channels, modes, outer_stride, inner_stride)

    # The square keeps the decay below 1 for any inputs.
    rate = apply(Op.MUL, spread(step, 1, 0), spread(a, modes, 1))
    decay = apply(Op.EXP, apply(Op.MUL, apply(Op.MUL, rate, rate), number(-1.0)))
    drive = apply(Op.MUL, spread(apply(Op.MUL, step, x), 1, 0), spread(b, 0, 1))
    next_h = apply(Op.MUL_ADD, decay, h, drive)
    y = instruction(
        Op.SUM, spread(apply(Op.MUL, spread(next_h, modes, 1), spread(c, 0, 1)), modes, 1)
    )
    return Program((x, step, b, c), (h,), (a,), (), (next_h,), (y,))


def random_program(seed, *, length=14, sizes=SIZES, ops=_OPS):
    """Return a valid program with about `length` instructions.

    On the arrays of `random_arrays` its values stay moderate, and rounding errors grow slowly.
    """
    return _Generator(np.random.default_rng(seed), sizes).program(length, ops)


def random_arrays(program, steps, batch, seed=0, *, shared=False):
    """Return x, weight, constants and h0 for `reference.run`, in float64.

    Every type holds their elements exactly. If `shared`, the constants and h0 have only one row.
    """
    random, rows = np.random.default_rng(seed), 1 if shared else batch

    def draw(*shape):
        return random.integers(-32, 33, shape) / 32

    weights = [draw(m.size) / 2 ** (m.inputs.bit_length() // 2) for m in program.matrices]
    return (
        draw(steps, batch, width_of(program.sequences)),
        np.concatenate([*weights, []]),
        draw(rows, width_of(program.constants)),
        draw(rows, width_of(program.states)),
    )


def width_of(values):
    return sum(value.width for value in values)


class _Generator:
    def __init__(self, random, sizes):
        self.random, self.sizes, self.matrices = random, sizes, []
        self.sequences, self.states, self.constants = (
            tuple(given(self.size() * self.pick([1, 1, 4])) for _ in range(random.integers(*count)))
            for count in [(1, 4), (1, 4), (0, 3)]
        )
        self.exact = [*self.sequences, *self.constants, number(self.pick([0.0, 0.5, -0.75]))]
        self.values = [*self.exact]

    def program(self, length, ops):
        # The first instructions read no state, and the last feed none.
        self.add(length // 4, ops)
        self.values += self.states
        self.add(length // 2, ops)
        next_states = tuple(self.next_state(state) for state in self.states)
        self.values += next_states
        self.add(length // 4, ops)
        read = {operand for value in self.values for operand in value.operands}
        unread = [value for value in self.values if value.views and value not in read]
        outputs = (*unread, *(self.pick(self.values) for _ in range(self.pick([1, 2, 4]))))
        matrices = tuple(self.matrices)
        return Program(self.sequences, self.states, self.constants, matrices, next_states, outputs)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def size(self):
        return self.pick(self.sizes)

    def recent(self):
        return self.pick(self.values[-self.pick([1, 3, 100]) :])

    def shape(self, value):
        """Return (outer, inner), usually for a view of the whole value."""
        if self.random.random() < 0.3:
            return self.pick([1, self.size()]), self.size()
        outer = self.pick([n for n in range(1, min(value.width, 40) + 1) if value.width % n == 0])
        return (outer, value.width // outer) if value.width < 2000 else (1, self.size())

    def view(self, value, outer, inner, inner_strides=(0, 1)):
        """Return a view with random strides, and with one of these inner strides."""
        if outer * inner == value.width and 1 in inner_strides and self.random.random() < 0.6:
            return View(value, 0, outer, inner, inner, 1)
        outer_strides = [0, 1, inner, inner + 2, *([-1, -inner] if -1 in inner_strides else [])]
        choices = []
        for across, along in itertools.product(outer_strides, inner_strides):
            reaches = (outer - 1) * across, (inner - 1) * along
            low, spare = -sum(min(r, 0) for r in reaches), value.width - sum(map(abs, reaches))
            if spare > 0:
                view = View(
                    value, low + int(self.random.integers(spare)), outer, inner, across, along
                )
                choices += [view] * (1 + 2 * bool(across) + 2 * bool(along))
        return self.pick(choices)

    def any_view(self, value, outer, inner):
        return self.view(value, outer, inner, (0, 1, 2, outer, -1))

    def add(self, count, ops):
        for _ in range(count):
            self.values.append(self.instruction(self.pick(ops)))

    def instruction(self, op):
        first = self.pick(self.exact) if op in JUMPS else self.recent()
        outer, inner = self.shape(first)
        if op == Op.JOIN:
            values = [first, *(self.recent() for _ in range(self.pick([0, 1, 2])))]
            return instruction(op, *(self.any_view(value, *self.shape(value)) for value in values))
        if op in (Op.SUM, Op.MAX):
            result = instruction(op, self.view(first, outer, inner, (0, 1, 2, outer)))
            return apply(Op.MUL, result, number(1 / inner)) if op == Op.SUM else result
        if op == Op.PRODUCT:
            return self.product(first, self.pick([1, 1, outer]), min(inner, first.width))
        values = [first, *(self.recent() for _ in range(op.arity - 1))]
        if op in JUMPS:
            values[1:] = [self.pick(self.exact)] * (op.arity - 1)
        elif op == Op.WHERE:
            values[0] = self.instruction(self.pick(JUMPS))
        elif op in (Op.LOG, Op.SQRT, Op.DIV):
            values[-1] = apply(Op.ADD, apply(Op.ABS, values[-1]), number(1.0))
        elif op in (Op.EXP, Op.SIGMOID_GRAD, Op.TANH_GRAD):
            values[-1] = apply(Op.TANH, values[-1])
        return instruction(op, *(self.view(value, outer, inner) for value in values))

    def product(self, value, lines, inputs):
        fitting = [m for m in self.matrices if m.inputs == inputs and lines % m.blocks == 0]
        if not fitting or self.random.random() < 0.5:
            blocks = self.pick([lines, self.pick([n for n in (1, 2, 3) if lines % n == 0])])
            fitting = [Matrix(blocks, inputs, self.size(), self.pick([False, True]))]
            self.matrices += fitting
        view = self.view(value, lines, inputs, (1,))
        return instruction(Op.PRODUCT, view, matrix=self.pick(fitting))

    def next_state(self, state):
        if self.random.random() < 0.2:
            inputs = (*self.exact, *self.states)
            return self.pick([value for value in inputs if value.width == state.width])
        # A state that is squashed and damped forgets its rounding errors.
        drive = instruction(Op.JOIN, self.any_view(self.recent(), 1, state.width))
        kept = self.pick([state, self.recent()])
        damped = apply(Op.MUL, apply(Op.TANH, drive), number(0.25))
        return apply(Op.MUL_ADD, self.view(kept, 1, state.width), number(0.125), damped)
