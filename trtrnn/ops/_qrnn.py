"""The pooling of a quasi-recurrent network: ForgetMult with its activations."""

import torch
from torch import Tensor

from trtrnn.ops._columns import DIRECTIONS, Direction, sequence_axes, walk
from trtrnn.ops._operator import Operator
from trtrnn.ops.arguments import Arguments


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
    """QrnnRecurrence in plain PyTorch: the specification of the kernels."""

    def step(c: Tensor, z: Tensor, scale: Tensor, f: Tensor, *o: Tensor) -> tuple[Tensor, Tensor]:
        f = scale * torch.sigmoid(f)
        c = f * torch.tanh(z) + (1 - f) * c
        return torch.sigmoid(o[0]) * c if o else c, c

    layout = (2 if direction == DIRECTIONS["both"] else 1, 2 + output_gate, hidden_size)
    planes = torch.unflatten(gates + bias, 2, layout).movedim(3, 0).flatten(3).unbind()
    scale = (
        torch.ones_like(planes[0]) if forget_scale is None else forget_scale.expand_as(planes[0])
    )
    h, c = walk(step, c0, [planes[0], scale, *planes[1:]], pad, direction, bool(batch_first))
    return h.to(gates.dtype), c


_QRNN = Operator(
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

    Below, width is directions * hidden size, and with `batch_first` the sequences, but not `pad`,
    have their first two axes swapped.

    Args:
        gates: (time, batch, 3 * width), ordered (direction, z | f | o, unit). Without an
            `output_gate` there is no o, and h = c.
        bias: (3 * width,), ordered likewise.
        c0: (batch, width); zero by default.
        forget_scale: a number, or a zoneout mask (time, batch, width). It gets no gradient.
        pad: (time, batch), non-zero where padded. There c is carried and h is 0.

    Returns:
        h of shape (time, batch, width) in the type of `gates`, and c of shape (batch, width) in
        float32, or in float64 if `gates` is.
    """
    axes = sequence_axes(batch_first)
    given = Arguments("qrnn", "gates", gates, (*axes.split(", "), "gates * width"))
    steps, batch = gates.shape[int(batch_first)], gates.shape[int(not batch_first)]
    way = given.choice("direction", direction, DIRECTIONS)
    directions, count = 2 if direction == "both" else 1, 3 if output_gate else 2
    hidden = given.hidden_size(gates, directions * count)
    width = directions * hidden

    bias = given.state("bias", bias, "gates * width", (count * width,))
    if c0 is not None:
        c0 = given.state("c0", c0, "batch, width", (batch, width))
    if pad is not None:
        pad = given.mask("pad", pad, "time, batch", (steps, batch))
    if isinstance(forget_scale, int | float):
        forget_scale = bias.new_full((1, 1, width), forget_scale)
    elif forget_scale is not None:
        shape = (*gates.shape[:2], width)
        forget_scale = given.state("forget_scale", forget_scale, f"{axes}, width", shape)
    attributes = (hidden, way, int(output_gate), int(batch_first))
    h, c = _QRNN(gates, bias, c0, pad, forget_scale, *attributes)
    return h, c
