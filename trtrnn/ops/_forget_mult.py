"""ForgetMult, a moving average whose rate is a gate.

Pickles that hold `trtrnn.ops.forget_mult` store this module's name, so it must not change.
"""

from torch import Tensor

from trtrnn.ops.arguments import state_type
from trtrnn.ops.recurrence import Recurrence
from trtrnn.ops.time_loops import column_loop


def reference(
    x: Tensor, f: Tensor, h0: Tensor | None, pad: Tensor | None, direction: int, batch_first: int
) -> tuple[Tensor, Tensor]:
    """Compute ForgetMultRecurrence in plain PyTorch. This is the specification of the kernels."""

    def step(h: Tensor, x: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
        h = f * x + (1 - f) * h
        return h, h

    dtype = state_type(x.dtype)
    h, state = column_loop(step, h0, [x.to(dtype), f.to(dtype)], pad, direction, bool(batch_first))
    return h.to(x.dtype), state


_FORGET_MULT = Recurrence(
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
    """Return h at every step, where h[t] = f[t] * x[t] + (1 - f[t]) * h[t - 1].

    Args:
        x, f: (time, batch, width), or (batch, time, width) if `batch_first`.
        h0: the initial h, (batch, width); zero by default.
        reverse: run from the last step to the first, so that h[t] follows from h[t + 1].
        pad: (time, batch) in either layout, non-zero where padded. There the state is carried and
            the output is 0.
    """
    return _FORGET_MULT("forget_mult", (x, f, h0, pad), (int(reverse), int(batch_first)))[0]
