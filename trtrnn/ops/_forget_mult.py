"""ForgetMult."""

from torch import Tensor

from trtrnn.ops._columns import sequence_axes, walk
from trtrnn.ops._operator import Operator
from trtrnn.ops.arguments import Arguments, state_type


def reference(
    x: Tensor, f: Tensor, h0: Tensor | None, pad: Tensor | None, direction: int, batch_first: int
) -> tuple[Tensor, Tensor]:
    """ForgetMultRecurrence in plain PyTorch: the specification of the kernels."""

    def step(h: Tensor, x: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
        h = f * x + (1 - f) * h
        return h, h

    wide = state_type(x.dtype)
    h, state = walk(step, h0, [x.to(wide), f.to(wide)], pad, direction, bool(batch_first))
    return h.to(x.dtype), state


_FORGET_MULT = Operator(
    node="ForgetMultRecurrence",
    training="ForgetMultTraining",
    backward="ForgetMultBackward",
    reference=reference,
)


def forget_mult(
    x: Tensor,
    f: Tensor,
    h0: Tensor | None = None,
    *,
    reverse: bool = False,
    batch_first: bool = False,
    pad: Tensor | None = None,
) -> Tensor:
    """Return all of h[t] = f[t] * x[t] + (1 - f[t]) * h[t - 1]; in reverse, h[t + 1].

    Args:
        x, f: (time, batch, width), or (batch, time, width) if `batch_first`.
        h0: (batch, width); zero by default.
        pad: (time, batch) in either layout, non-zero where padded. There the state is carried and
            the output is 0.
    """
    axes = f"{sequence_axes(batch_first)}, width"
    given = Arguments("forget_mult", "x", x, axes.split(", "))
    steps, batch, width = x.shape[int(batch_first)], x.shape[int(not batch_first)], x.shape[2]
    f = given.data("f", f, axes, tuple(x.shape))
    if h0 is not None:
        h0 = given.state("h0", h0, "batch, width", (batch, width))
    if pad is not None:
        pad = given.mask("pad", pad, "time, batch", (steps, batch))
    return _FORGET_MULT(x, f, h0, pad, int(reverse), int(batch_first))[0]
