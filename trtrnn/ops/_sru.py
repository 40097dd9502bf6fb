"""The Simple Recurrent Unit's recurrence."""

import torch
from torch import Tensor

from trtrnn.ops._columns import ACTIVATIONS, DIRECTIONS, Activation, Direction, walk
from trtrnn.ops._operator import Operator
from trtrnn.ops.arguments import Arguments, cast, state_type

_NO_SKIP, _INPUT_SKIP, _PROJECTED_SKIP = range(3)


def reference(
    u: Tensor,
    x: Tensor | None,
    v: Tensor,
    v_step: Tensor | None,
    bias: Tensor,
    c0: Tensor | None,
    pad: Tensor | None,
    scale: Tensor | None,
    dropout_mask: Tensor | None,
    hidden_size: int,
    direction: int,
    activation: int,
    skip: int,
    per_step_v: int,
) -> tuple[Tensor, Tensor]:
    """SruRecurrence in plain PyTorch: the specification of the kernels."""
    (v_f, v_r), (b_f, b_r) = v.chunk(2), bias.chunk(2)
    g = (torch.clone, torch.tanh, torch.relu)[activation]
    m = 1 if dropout_mask is None else dropout_mask
    alpha = scale if skip == _INPUT_SKIP and scale is not None else 1

    def step(c: Tensor, *now: Tensor) -> tuple[Tensor, Tensor]:
        u0, u1, u2, s, step_v_f, step_v_r = now
        f = torch.sigmoid(u1 + (v_f + step_v_f) * c + b_f)
        r = torch.sigmoid(u2 + (v_r + step_v_r) * c + b_r)
        c = f * c + (1 - f) * u0
        return alpha * s + m * r * (g(c) - alpha * s), c

    def planes(tensor: Tensor) -> tuple[Tensor, ...]:
        width = len(v_f)
        return torch.unflatten(tensor.to(v.dtype), 2, (width, tensor.shape[2] // width)).unbind(3)

    us = planes(u)
    zero = torch.zeros_like(us[0])
    s = us[3] if skip == _PROJECTED_SKIP else zero if x is None else x.to(v.dtype)
    vs = (zero, zero) if v_step is None else planes(v_step)
    h, c = walk(step, c0, [*us[:3], s, *vs], pad, direction)
    return h.to(u.dtype), c


_SRU = Operator(
    node="SruRecurrence", training="SruTraining", backward="SruBackward", reference=reference
)


def sru(
    u: Tensor,
    v: Tensor,
    bias: Tensor,
    c0: Tensor | None = None,
    *,
    x: Tensor | None = None,
    scale: Tensor | float | None = None,
    v_step: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    pad: Tensor | None = None,
    direction: Direction = "forward",
    activation: Activation = "identity",
) -> tuple[Tensor, Tensor]:
    """Run the SRU recurrence over a projected input, and return all h and the final c.

        f = sigmoid(u1 + v_f * c + b_f)        r = sigmoid(u2 + v_r * c + b_r)
        c = f * c + (1 - f) * u0               h = s + dropout_mask * r * (activation(c) - s)

    The skip term s is `scale * x` if `x` is given, u3 if `u` has four planes, and otherwise 0.
    Below, width is directions * hidden size, and the layouts are those of the `sru` package.

    Args:
        u: (time, batch, 3 or 4 * width), ordered (direction, unit, plane).
        v, bias: (2 * width,), ordered (forget | reset, direction, unit).
        c0: (batch, width); zero by default.
        x: (time, batch, width).
        scale: a number, or a tensor of shape (1,).
        v_step: (time, batch, 2 * width), ordered (direction, unit, forget | reset); added to `v`.
        dropout_mask: (batch, width). It gets no gradient.
        pad: (time, batch), non-zero where padded. There c is carried and h is 0.

    Returns:
        h of shape (time, batch, width) in the type of `u`, and c of shape (batch, width) in
        float32, or in float64 if `u` is.
    """
    given = Arguments("sru", "u", u, ("time", "batch", "planes * width"))
    steps, batch, columns = u.shape
    way = given.choice("direction", direction, DIRECTIONS)
    directions = 2 if direction == "both" else 1
    given.check_rank("v", v, ("2 * width",))
    hidden = v.shape[0] // (2 * directions)
    width = directions * hidden
    if hidden == 0 or v.shape[0] != 2 * width:
        raise ValueError(
            f"sru: the length of v must be a positive multiple of {2 * directions} "
            f"(2 * directions), got {v.shape[0]}"
        )
    skip = _skip_form(columns, width, has_x=x is not None)

    v = given.state("v", v, "2 * width", (2 * width,))
    bias = given.state("bias", bias, "2 * width", (2 * width,))
    if c0 is not None:
        c0 = given.state("c0", c0, "batch, width", (batch, width))
    if x is not None:
        x = given.data("x", x, "time, batch, width", (steps, batch, width))
    if v_step is not None:
        v_step = given.data("v_step", v_step, "time, batch, 2 * width", (steps, batch, 2 * width))
    if dropout_mask is not None:
        dropout_mask = given.state("dropout_mask", dropout_mask, "batch, width", (batch, width))
    if pad is not None:
        pad = given.mask("pad", pad, "time, batch", (steps, batch))
    if isinstance(scale, int | float):
        scale = u.new_full((1,), scale, dtype=state_type(u.dtype))
    if scale is not None:
        if x is None:
            raise ValueError("sru: scale multiplies x, but x is None")
        scale = given.state("scale", scale, "one", (1,))
        if scale.requires_grad:  # the kernel has no gradient for it
            x = x if pad is None else x.masked_fill(pad.bool()[..., None], 0)
            x, scale = cast(x * scale, u.dtype), None

    attributes = (hidden, way, given.choice("activation", activation, ACTIVATIONS), skip)
    h, c = _SRU(
        u, x, v, v_step, bias, c0, pad, scale, dropout_mask, *attributes, int(v_step is not None)
    )
    return h, c


def _skip_form(columns: int, width: int, *, has_x: bool) -> int:
    if columns == 3 * width:
        return _INPUT_SKIP if has_x else _NO_SKIP
    if columns == 4 * width and not has_x:
        return _PROJECTED_SKIP
    expected = f"3 * width = {3 * width}" + (
        " when x is given" if has_x else f" or 4 * width = {4 * width}"
    )
    raise ValueError(f"sru: the last axis of u must be {expected}, got {columns}")
