"""The fallback functions of LSTM, GRU and Elman, in which each step multiplies h by a matrix."""

from collections.abc import Callable, Sequence
from functools import partial

from onnx_ir import Value

from trtrnn.export.graph.fallbacks.builder import Builder, Values

Step = Callable[..., Values]


def _recurrence(
    g: Builder,
    attribute: str,
    steps: Sequence[Step],
    gates: Value,
    parameters: Values,
    states: Values,
    pad: Value,
) -> Values:
    """Run `states = step(x, *states, *parameters)` over time, and return y and the final states.

    `x` is one step of `gates`, and the first state is h. `parameters` have the directions stacked
    along their first axis, and `step` gets those of one direction. The value of `attribute` is an
    index into `steps`. Each of them gets its own loop, since TensorRT refuses a branch on a
    constant inside a loop.
    """
    # ONNX Runtime's Scan needs the ranks of its inputs, and a file with branches may not give them.
    gates, *states = (g("Reshape", x, g.ints(0, 0, 0)) for x in (gates, *states))
    pad = g("Reshape", pad, g.ints(0, 0))
    batch, directions = g.size(gates, 1), g.size(states[0], 0)
    padded = g.mask_over_time(g.padding_mask(pad), gates)
    states = [g("Expand", s, g("Concat", g.ints(1), batch, g.ints(1), axis=0)) for s in states]
    indices = [g.ints(0), g("Sub", directions, g.ints(1))]

    def part(x: Value, axis: int, direction: int) -> Value:
        size = g("Div", g.size(x, axis), directions)
        start = g("Mul", size, indices[direction])
        return g("Slice", x, start, g("Add", start, size), g.ints(axis))

    # These slices stay outside every branch. When ONNX Runtime folds a branch, it loses the values
    # in it that only a loop reads.
    by_direction = [[part(p, 0, direction) for p in parameters] for direction in range(2)]

    def scan(step: Step, direction: int, *, reverse: bool) -> Values:
        def body(*values: Value) -> Values:
            *previous, is_padding, x = values
            updated = step(x, *previous, *by_direction[direction])
            pairs = zip(previous, updated, strict=True)
            return *(g.unless_padded(is_padding, *pair) for pair in pairs), updated[0]

        initial = [g("Squeeze", part(s, 0, direction), g.ints(0)) for s in states]
        *finals, y = g.scan(body, initial, [padded, part(gates, 2, direction)], reverse=reverse)
        return y, *(g("Unsqueeze", final, g.ints(0)) for final in finals)

    def join(first: Value, second: Value, axis: int) -> Value:
        # The slice does nothing if this branch is taken. Otherwise it gives the result the same
        # shape as the branch that is.
        end = g("Mul", g.size(first, axis), directions)
        return g("Slice", g("Concat", first, second, axis=axis), g.ints(0), end, g.ints(axis))

    def widened(x: Value, axis: int) -> Value:
        # The Tile does nothing if this branch is taken. Otherwise it gives the result the shape
        # that two directions have.
        counts = [directions if i == axis else g.ints(1) for i in range(3)]
        return g("Tile", x, g("Concat", *counts, axis=0))

    def run(step: Step) -> Values:
        forward, reverse = (partial(scan, step, reverse=flag) for flag in (False, True))
        axes = [2] + [0] * len(states)
        return g.choose(
            "direction",
            lambda: list(map(widened, forward(0), axes)),
            lambda: list(map(widened, reverse(0), axes)),
            lambda: list(map(join, forward(0), reverse(1), axes)),
        )

    width = g("Mul", directions, g.size(states[0], 2))
    y, *finals = g.unless_empty(
        g("Equal", g.size(gates, 0), g.ints(0)),
        lambda: (g("Slice", gates, g.ints(0), width, g.ints(2)), *states),
        lambda: g.choose(attribute, *(partial(run, step) for step in steps)),
    )
    return g("Where", padded, g.number(0, like=y), y), *finals


def _biased(g: Builder, gates: Value, bias: Value) -> Value:
    return g("Add", g("CastLike", gates, bias), bias)


def lstm(
    g: Builder,
    *,
    gates: Value,
    weight_hh: Value,
    bias_ih: Value,
    bias_hh: Value,
    h0: Value,
    pad: Value,
    c0: Value,
    weight_hr: Value,
) -> Values:
    def step(
        x: Value, h: Value, c: Value, weight: Value, projection: Value, *, projected: bool
    ) -> Values:
        i, f, candidate, o = g.split(g("Gemm", h, weight, x, transB=1), 4, axis=1)
        c = g("Add", g("Mul", g("Sigmoid", f), c), g("Mul", g("Sigmoid", i), g("Tanh", candidate)))
        h = g("Mul", g("Sigmoid", o), g("Tanh", c))
        if projected:
            return g("Gemm", h, projection, transB=1), c
        return g("Slice", h, g.ints(0), size, g.ints(1)), c

    # The Slice above, and the Expand of weight_hr's placeholder below, only keep the shapes valid
    # in whichever step is not taken.
    size = g.size(h0, 2)
    rows = g("Concat", g("Mul", g.size(h0, 0), size), g.ints(1), axis=0)
    weights = [g("CastLike", weight_hh, h0), g("Expand", g("CastLike", weight_hr, h0), rows)]
    steps = [partial(step, projected=flag) for flag in (False, True)]
    biased = _biased(g, gates, g("Add", bias_ih, bias_hh))
    y, h, c = _recurrence(g, "proj_size", steps, biased, weights, [h0, c0], pad)
    return g("CastLike", y, gates), h, c


def gru(
    g: Builder,
    *,
    gates: Value,
    weight_hh: Value,
    bias_ih: Value,
    bias_hh: Value,
    h0: Value,
    pad: Value,
) -> Values:
    def step(
        x: Value, h: Value, weight: Value, bias: Value, *, linear_before_reset: bool
    ) -> Values:
        def product(state: Value) -> Values:
            return g.split(g("Gemm", state, weight, bias, transB=1), 3, axis=1)

        (x_r, x_z, x_n), (h_r, h_z, h_n) = g.split(x, 3, axis=1), product(h)
        r, z = g("Sigmoid", g("Add", x_r, h_r)), g("Sigmoid", g("Add", x_z, h_z))
        recurrent = g("Mul", r, h_n) if linear_before_reset else product(g("Mul", r, h))[2]
        return [g.lerp(g("Tanh", g("Add", x_n, recurrent)), h, z)]

    steps = [partial(step, linear_before_reset=flag) for flag in (False, True)]
    parameters = [g("CastLike", weight_hh, h0), bias_hh]
    biased = _biased(g, gates, bias_ih)
    y, h = _recurrence(g, "linear_before_reset", steps, biased, parameters, [h0], pad)
    return g("CastLike", y, gates), h


def elman(
    g: Builder,
    *,
    gates: Value,
    weight_hh: Value,
    bias_ih: Value,
    bias_hh: Value,
    h0: Value,
    pad: Value,
) -> Values:
    def step(x: Value, h: Value, weight: Value, *, activation: str) -> Values:
        return [g(activation, g("Gemm", h, weight, x, transB=1))]

    steps = [partial(step, activation=name) for name in ("Identity", "Tanh", "Relu")]
    biased = _biased(g, gates, g("Add", bias_ih, bias_hh))
    y, h = _recurrence(g, "activation", steps, biased, [g("CastLike", weight_hh, h0)], [h0], pad)
    return g("CastLike", y, gates), h
