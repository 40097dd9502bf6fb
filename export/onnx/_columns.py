"""The fallback functions of the column recurrences."""

from collections.abc import Callable

from onnx import TensorProto

from trtrnn.export.onnx._function import Builder, Values


def _walk(
    g: Builder, advance: Callable[..., str], c0: str, sequences: Values, padded: str
) -> Values:
    """Run `c = advance(c, *sequences at t)` as the `direction` attribute says.

    Returns the final state, the states that enter each step, and those that leave it. Only this
    chain is in the loop, since each operator there costs a call for every step.
    """
    lead = sequences[0]
    state = g("Expand", c0, g("Concat", g.size(lead, 1), g.size(lead, 2), axis=0))
    holds = _over_time(g, padded, lead)

    def step(c: str, hold: str, *now: str) -> Values:
        after = g("Where", hold, c, advance(c, *now))
        return after, c, after

    def scan(state: str, *sequences: str, reverse: bool) -> Values:
        return g.scan(step, [state], [holds, *sequences], reverse=reverse)

    def both() -> Values:
        first, second = zip(g.halves(state, -1), *(g.halves(x, -1) for x in sequences), strict=True)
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


def _over_time(g: Builder, x: str, lead: str) -> str:
    return g("Expand", x, g("Concat", g.size(lead, 0), g.ints(1, 1), axis=0))


def _padded(g: Builder, pad: str) -> str:
    return g("Unsqueeze", g("Cast", pad, to=TensorProto.BOOL), g.ints(2))


def _blend(g: Builder, share: str, chosen: str, other: str) -> str:
    """share * chosen + (1 - share) * other"""
    return g("Add", other, g("Mul", share, g("Sub", chosen, other)))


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
    wide, zero, padded = g("CastLike", u, v), g.number(0, like=v), _padded(g, pad)
    u0, u1, u2, s = g.choose(
        "skip",
        lambda: [*g.planes(wide, 3), g("Unsqueeze", zero, g.ints(0, 1, 2))],
        lambda: [*g.planes(wide, 3), g("Mul", g("CastLike", x, v), scale)],
        lambda: g.planes(wide, 4),
    )
    b_f, b_r = g.halves(bias, 0)
    vs = g.halves(g("Unsqueeze", v, g.ints(0, 1)), 2)

    def with_v_step() -> Values:
        extras = g.planes(g("CastLike", v_step, v), 2)
        return [g("Add", *pair) for pair in zip(vs, extras, strict=True)]

    v_f, v_r = g.choose("per_step_v", lambda: vs, with_v_step)

    def gate(weight: str, c: str, offset: str) -> str:
        return g("Sigmoid", g("Add", g("Mul", weight, c), offset))

    def advance(c: str, candidate: str, weight: str, offset: str) -> str:
        return _blend(g, gate(weight, c, offset), c, candidate)

    c, before, after = _walk(g, advance, c0, [u0, _over_time(g, v_f, u), g("Add", u1, b_f)], padded)
    [squashed] = g.choose(
        "activation", lambda: [after], lambda: [g("Tanh", after)], lambda: [g("Relu", after)]
    )
    r = g("Mul", dropout_mask, gate(v_r, before, g("Add", u2, b_r)))
    return g("CastLike", g("Where", padded, zero, _blend(g, r, squashed, s)), u), c
