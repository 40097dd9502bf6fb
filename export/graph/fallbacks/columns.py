"""The fallback functions of the column recurrences."""

from collections.abc import Callable

from trtrnn.export.graph.fallbacks.builder import Builder, Values


def _walk(
    g: Builder, advance: Callable[..., str], c0: str, sequences: Values, padded: str
) -> Values:
    """Run `c = advance(c, *sequences at t)` as the `direction` attribute says.

    Returns the final state, the states that enter each step, and those that leave it. Only this
    chain is in the loop, since each operator there costs a call for every step.
    """
    lead = sequences[0]
    state = g("Expand", c0, g("Concat", g.size(lead, 1), g.size(lead, 2), axis=0))
    holds = g.over_time(padded, lead)

    def step(c: str, hold: str, *now: str) -> Values:
        after = g("Where", hold, c, advance(c, *now))
        return after, c, after

    def scan(state: str, *sequences: str, reverse: bool) -> Values:
        return g.scan(step, [state], [holds, *sequences], reverse=reverse)

    def both() -> Values:
        first, second = zip(
            g.split(state, 2, axis=-1), *(g.split(x, 2, axis=-1) for x in sequences), strict=True
        )
        pairs = zip(scan(*first, reverse=False), scan(*second, reverse=True), strict=True)
        return [g("Concat", *pair, axis=-1) for pair in pairs]

    return g.branch(
        g("Equal", g.size(lead, 0), g.ints(0)),
        lambda: (state, lead, lead),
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
    u: str,
    x: str,
    v: str,
    v_step: str,
    bias: str,
    c0: str,
    pad: str,
    scale: str,
    dropout_mask: str,
) -> Values:
    wide, zero, padded = g("CastLike", u, v), g.number(0, like=v), g.padded(pad)
    # TensorRT checks idle branches too, so no branch may assume a number of planes.
    planes = g("Add", g.ints(3), g("Div", g.attribute("skip"), g.ints(2)))
    u0, u1, u2 = (g.plane(wide, g.ints(k), planes) for k in range(3))
    [s] = g.choose(
        "skip",
        lambda: [g("Expand", zero, g("Shape", u0))],
        lambda: [g("Expand", g("Mul", g("CastLike", x, v), scale), g("Shape", u0))],
        lambda: [g.plane(wide, g("Sub", planes, g.ints(1)), planes)],
    )
    b_f, b_r = g.split(bias, 2, axis=0)
    extras = g("CastLike", v_step, v)
    [extras] = g.choose(
        "per_step_v", lambda: [g("Expand", zero, g("Shape", extras))], lambda: [extras]
    )
    v_f, v_r = (
        g("Add", constant, g.plane(extras, g.ints(k), g.ints(2)))
        for k, constant in enumerate(g.split(v, 2, axis=0))
    )

    def gate(weight: str, c: str, offset: str) -> str:
        return g("Sigmoid", g("Add", g("Mul", weight, c), offset))

    def advance(c: str, candidate: str, weight: str, offset: str) -> str:
        return g.blend(gate(weight, c, offset), c, candidate)

    c, before, after = _walk(g, advance, c0, [u0, g.over_time(v_f, u), g("Add", u1, b_f)], padded)
    [squashed] = g.choose(
        "activation", lambda: [after], lambda: [g("Tanh", after)], lambda: [g("Relu", after)]
    )
    r = g("Mul", dropout_mask, gate(v_r, before, g("Add", u2, b_r)))
    return g("CastLike", g("Where", padded, zero, g.blend(r, squashed, s)), u), c


def _time_major(g: Builder, *sequences: str) -> Values:
    """Also the way back."""
    first = g("Unsqueeze", g.attribute("batch_first"), g.ints(0))
    order = g("Concat", first, g("Sub", g.ints(1), first), g.ints(2), axis=0)
    # Flattened, the two branches have one shape. The first is made out here, since ONNX Runtime
    # loses a value that only Shape and a branch read.
    as_given = [g("Flatten", x, axis=2) for x in sequences]
    flat = g.choose(
        "batch_first",
        lambda: as_given,
        lambda: [g("Flatten", g("Transpose", x, perm=[1, 0, 2]), axis=2) for x in sequences],
    )
    return [
        g("Reshape", rows, g("Gather", g("Shape", x), order), allowzero=1)
        for rows, x in zip(flat, sequences, strict=True)
    ]


def _pool(g: Builder, x: str, f: str, c0: str, padded: str) -> Values:
    def advance(c: str, leak: str, offset: str) -> str:
        # In this order a gate of 1 is exact, and a tiny one is not rounded against 1.
        return g("Add", g("Sub", c, g("Mul", leak, c)), offset)

    state, _, after = _walk(g, advance, c0, [f, g("Mul", f, x)], padded)
    return after, state


def forget_mult(g: Builder, *, x: str, f: str, h0: str, pad: str) -> Values:
    padded = g.padded(pad)
    wide_x, wide_f = (g("CastLike", sequence, h0) for sequence in _time_major(g, x, f))
    h, state = _pool(g, wide_x, wide_f, h0, padded)
    return g("CastLike", *_time_major(g, g("Where", padded, g.number(0, like=h0), h)), x), state


def qrnn(g: Builder, *, gates: str, bias: str, c0: str, pad: str, forget_scale: str) -> Values:
    padded = g.padded(pad)
    summed, scale = _time_major(g, g("Add", g("CastLike", gates, bias), bias), forget_scale)

    # Sizes are computed rather than branched on, since an idle branch's shapes must be valid too.
    width, hidden = g.size(c0, 1), g("Unsqueeze", g.attribute("hidden_size"), g.ints(0))
    count = g("Div", g.size(bias, 0), width)
    leading = g("Concat", g.size(summed, 0), g.size(summed, 1), axis=0)
    layout = g("Concat", leading, g("Div", width, hidden), count, hidden, axis=0)
    stacked = g("Reshape", summed, layout, allowzero=1)

    def gate(index: str) -> str:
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
