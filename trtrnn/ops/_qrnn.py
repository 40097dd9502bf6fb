"""The pooling of a quasi-recurrent network, which is ForgetMult with activations around it.

Pickles that hold `trtrnn.ops.qrnn` store this module's name, so it must not change.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trtrnn.ops.arguments import DIRECTIONS, Direction, direction_count, infer_hidden_size
from trtrnn.ops.recurrence import Recurrence
from trtrnn.ops.time_loops import column_loop


def reference(
    gates: Tensor,
    bias: Tensor,
    c0: Tensor | None,
    pad: Tensor | None,
    forget_scale: Tensor | None,
    hidden_size: int,
    direction: int,
    output_gate: int,
    batch_first: int,
) -> tuple[Tensor, Tensor]:
    """Compute QrnnRecurrence in plain PyTorch. This is the specification of the kernels."""

    def step(c: Tensor, z: Tensor, scale: Tensor, f: Tensor, *o: Tensor) -> tuple[Tensor, Tensor]:
        f = scale * torch.sigmoid(f)
        c = f * torch.tanh(z) + (1 - f) * c
        return torch.sigmoid(o[0]) * c if o else c, c

    layout = (2 if direction == DIRECTIONS["both"] else 1, 2 + output_gate, hidden_size)
    planes = torch.unflatten(gates + bias, 2, layout).movedim(3, 0).flatten(3).unbind()
    scale = (
        torch.ones_like(planes[0]) if forget_scale is None else forget_scale.expand_as(planes[0])
    )
    h, c = column_loop(step, c0, [planes[0], scale, *planes[1:]], pad, direction, bool(batch_first))
    return h.to(gates.dtype), c


_QRNN = Recurrence(
    node="QrnnRecurrence", training="QrnnTraining", backward="QrnnBackward", reference=reference
)


def qrnn(
    gates: Tensor,
    bias: Tensor,
    c0: Tensor | None = None,
    *,
    output_gate: bool = True,
    forget_scale: Tensor | float | None = None,
    pad: Tensor | None = None,
    direction: Direction = "forward",
    batch_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Pool a QRNN layer's projected input, and return all h and the final c.

        z, f, o = gates + bias
        c = forget_mult(tanh(z), forget_scale * sigmoid(f))        h = sigmoid(o) * c

    Below, width is directions * hidden_size. With `batch_first`, the first two axes of `gates`,
    `forget_scale` and h are swapped, but not those of `pad`.

    Args:
        gates: (time, batch, 3 * width), ordered (direction, z | f | o, unit). Without an
            `output_gate` there is no o, and h = c.
        bias: (3 * width,), ordered likewise.
        c0: the initial c, (batch, width); zero by default.
        forget_scale: a number, or a zoneout mask (time, batch, width). It gets no gradient.
        pad: (time, batch), non-zero where padded. There c is carried and h is 0.
        direction: "forward", "reverse", or "both" for two directions.

    Returns:
        h of shape (time, batch, width) in the type of `gates`, and c of shape (batch, width) in
        float32, or in float64 if `gates` is.
    """
    leading = "batch, time" if batch_first else "time, batch"
    h, c = run_qrnn(
        "qrnn",
        infer_hidden_size("qrnn", gates, 3 if output_gate else 2, direction, leading),
        gates,
        bias,
        c0,
        output_gate=output_gate,
        forget_scale=forget_scale,
        pad=pad,
        direction=direction,
        batch_first=batch_first,
    )
    return h, c


def run_qrnn(
    caller: str,
    hidden_size: int,
    gates: Tensor,
    bias: Tensor,
    c0: Tensor | None,
    *,
    output_gate: bool,
    forget_scale: Tensor | float | None,
    pad: Tensor | None,
    direction: Direction,
    batch_first: bool,
) -> Sequence[Tensor]:
    """Run `qrnn` with a known hidden size, and name `caller` in errors."""
    attributes = (hidden_size, DIRECTIONS[direction], int(output_gate), int(batch_first))
    if not isinstance(forget_scale, int | float):
        return _QRNN(caller, (gates, bias, c0, pad, forget_scale), attributes)
    # A number becomes a (1, 1, width) tensor, which the node broadcasts. The check refuses sizes of
    # 1, so the tensor is added after it.
    gates, bias, c0, pad, _ = _QRNN.check(caller, (gates, bias, c0, pad, None), attributes)
    scale = bias.new_full((1, 1, direction_count(caller, direction) * hidden_size), forget_scale)
    return _QRNN.run((gates, bias, c0, pad, scale), attributes)
