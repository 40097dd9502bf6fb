"""The fallback functions of SRU, ForgetMult and QRNN, whose states update elementwise."""

from collections.abc import Callable

from onnx_ir import Value

from trtrnn.export.graph.fallbacks.builder import Builder, Values


def _recurrence(
    g: Builder, advance: Callable[..., Value], c0: Value, sequences: Values, padded: Value
) -> Values:
    """Run `c = advance(c, *inputs)` over the sequences, as the `direction` attribute says.

    Return the final state, the states before each step, and the states after each step. Only the
    state's update is inside the loop, since each operator there costs a call at every step.
    """
    sequence = sequences[0]
    state = g("Expand", c0, g("Concat", g.size(sequence, 1), g.size(sequence, 2), axis=0))
    masks = g.mask_over_time(padded, sequence)

    def step(c: Value, is_padding: Value, *inputs: Value) -> Values:
        after = g.unless_padded(is_padding, c, advance(c, *inputs))
        return after, c, after

    def scan(state: Value, *sequences: Value, reverse: bool) -> Values:
        return g.scan(step, [state], [masks, *sequences], reverse=reverse)

    def both() -> Values:
        first, second = zip(
            g.split(state, 2, axis=-1), *(g.split(x, 2, axis=-1) for x in sequences), strict=True
        )
        pairs = zip(scan(*first, reverse=False), scan(*second, reverse=True), strict=True)
        return [g("Concat", *pair, axis=-1) for pair in pairs]

    return g.unless_empty(
        g("Equal", g.size(sequence, 0), g.ints(0)),
        lambda: (state, sequence, sequence),
        lambda: g.choose(
            "direction",
            lambda: scan(state, *sequences, reverse=False),
            lambda: scan(state, *sequences, reverse=True),
            both,
        ),
    )


def sru(
    g: Builder,
    *,
    u: Value,
    x: Value,
    v: Value,
    v_step: Value,
    bias: Value,
    c0: Value,
    pad: Value,
    scale: Value,
    dropout_mask: Value,
) -> Values:
    wide, zero, padded = g("CastLike", u, v), g.number(0, like=v), g.padding_mask(pad)
    # TensorRT checks untaken branches too, so no branch may assume that u interleaves
    # three values for each unit, or four.
    stride = g("Add", g.ints(3), g("Div", g.attribute("skip"), g.ints(2)))
    u0, u1, u2 = (g.deinterleave(wide, g.ints(k), stride) for k in range(3))
    [s] = g.choose(
        "skip",
        lambda: [g("Expand", zero, g("Shape", u0))],
        lambda: [g("Expand", g("Mul", g("CastLike", x, v), scale), g("Shape", u0))],
        lambda: [g.deinterleave(wide, g("Sub", stride, g.ints(1)), stride)],
    )
    b_f, b_r = g.split(bias, 2, axis=0)
    v_extra = g("CastLike", v_step, v)
    [v_extra] = g.choose(
        "per_step_v", lambda: [g("Expand", zero, g("Shape", v_extra))], lambda: [v_extra]
    )
    v_f, v_r = (
        g("Add", constant, g.deinterleave(v_extra, g.ints(k), g.ints(2)))
        for k, constant in enumerate(g.split(v, 2, axis=0))
    )

    def gate(weight: Value, c: Value, offset: Value) -> Value:
        return g("Sigmoid", g("Add", g("Mul", weight, c), offset))

    def advance(c: Value, candidate: Value, weight: Value, offset: Value) -> Value:
        return g.lerp(candidate, c, gate(weight, c, offset))

    c, before, after = _recurrence(
        g, advance, c0, [u0, g.over_time(v_f, u), g("Add", u1, b_f)], padded
    )
    [activated] = g.choose(
        "activation", lambda: [after], lambda: [g("Tanh", after)], lambda: [g("Relu", after)]
    )
    r = g("Mul", dropout_mask, gate(v_r, before, g("Add", u2, b_r)))
    return g("CastLike", g("Where", padded, zero, g.lerp(s, activated, r)), u), c


def _time_major(g: Builder, *sequences: Value) -> Values:
    """Swap the first two axes if `batch_first` is set. A second call swaps them back."""
    return g.swap_leading_axes(g.attribute("batch_first"), *sequences)


def _pool(g: Builder, x: Value, f: Value, c0: Value, padded: Value) -> Values:
    """Run `c = f * x + (1 - f) * c`, and return all the states and the final one."""

    def advance(c: Value, gate: Value, offset: Value) -> Value:
        # In this order a gate of 1 is exact, and a tiny one is not rounded against 1.
        return g("Add", g("Sub", c, g("Mul", gate, c)), offset)

    state, _, after = _recurrence(g, advance, c0, [f, g("Mul", f, x)], padded)
    return after, state


def forget_mult(g: Builder, *, x: Value, f: Value, h0: Value, pad: Value) -> Values:
    padded = g.padding_mask(pad)
    wide_x, wide_f = (g("CastLike", sequence, h0) for sequence in _time_major(g, x, f))
    h, state = _pool(g, wide_x, wide_f, h0, padded)
    return g("CastLike", *_time_major(g, g("Where", padded, g.number(0, like=h0), h)), x), state


def qrnn(
    g: Builder, *, gates: Value, bias: Value, c0: Value, pad: Value, forget_scale: Value
) -> Values:
    padded = g.padding_mask(pad)
    summed, scale = _time_major(g, g("Add", g("CastLike", gates, bias), bias), forget_scale)

    # Sizes are computed rather than branched on, since even an untaken branch needs valid shapes.
    width, hidden = g.size(c0, 1), g("Unsqueeze", g.attribute("hidden_size"), g.ints(0))
    count = g("Div", g.size(bias, 0), width)
    leading = g("Concat", g.size(summed, 0), g.size(summed, 1), axis=0)
    layout = g("Concat", leading, g("Div", width, hidden), count, hidden, axis=0)
    stacked = g("Reshape", summed, layout, allowzero=1)

    def gate(index: Value) -> Value:
        chosen = g("Gather", stacked, index, axis=3)
        return g("Reshape", chosen, g("Concat", leading, width, axis=0), allowzero=1)

    z, f = gate(g.ints(0)), gate(g.ints(1))
    [o] = g.choose(
        "output_gate",
        lambda: [g("Expand", g.number(1, like=bias), g("Shape", z))],
        lambda: [g("Sigmoid", gate(g.ints(-1)))],
    )
    c, state = _pool(g, g("Tanh", z), g("Mul", scale, g("Sigmoid", f)), c0, padded)
    h = g("Where", padded, g.number(0, like=bias), g("Mul", o, c))
    return g("CastLike", *_time_major(g, h), gates), state
