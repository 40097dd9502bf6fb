"""The Simple Recurrent Unit's recurrence.

Pickles that hold `trtrnn.ops.sru` store this module's name, so it must not change.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trtrnn.ops.arguments import (
    ACTIVATIONS,
    DIRECTIONS,
    Activation,
    Direction,
    cast,
    check_rank,
    choose,
    direction_count,
    state_type,
)
from trtrnn.ops.recurrence import Recurrence
from trtrnn.ops.time_loops import column_loop

# These are the values of the node's attribute `skip`.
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
    """Compute SruRecurrence in plain PyTorch. This is the specification of the kernels."""
    (v_f, v_r), (b_f, b_r) = v.chunk(2), bias.chunk(2)
    g = (torch.clone, torch.tanh, torch.relu)[activation]
    m = 1 if dropout_mask is None else dropout_mask
    alpha = scale if skip == _INPUT_SKIP and scale is not None else 1

    def step(c: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        u0, u1, u2, s, step_v_f, step_v_r = inputs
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
    h, c = column_loop(step, c0, [*us[:3], s, *vs], pad, direction)
    return h.to(u.dtype), c


_SRU = Recurrence(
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
    Below, width is directions * hidden_size, and the layouts are those of the `sru` package.

    Args:
        u: the projected input, (time, batch, 3 or 4 * width). It is ordered (direction, unit,
            plane), where the planes are u0, u1, u2 and u3.
        v, bias: (2 * width,), ordered (forget | reset, direction, unit).
        c0: the initial c, (batch, width); zero by default.
        x: the input of the skip term, (time, batch, width).
        scale: a number, or a tensor of shape (1,).
        v_step: (time, batch, 2 * width), ordered (direction, unit, forget | reset); added to `v`.
        dropout_mask: (batch, width). It gets no gradient.
        pad: (time, batch), non-zero where padded. There c is carried and h is 0.
        direction: "forward", "reverse", or "both" for two directions.
        activation: "identity", "tanh" or "relu".

    Returns:
        h of shape (time, batch, width) in the type of `u`, and c of shape (batch, width) in
        float32, or in float64 if `u` is.
    """
    check_rank("sru", "u", u, 3, "time, batch, planes * width")
    check_rank("sru", "v", v, 1, "2 * width")
    directions = direction_count("sru", direction)
    hidden_size = v.shape[0] // (2 * directions)
    width = directions * hidden_size
    if hidden_size == 0 or v.shape[0] != 2 * width:
        raise ValueError(
            f"sru: the length of v must be a positive multiple of {2 * directions} "
            f"(2 * directions), got {v.shape[0]}"
        )
    projected_skip = _has_fourth_plane(u.shape[2], width, has_x=x is not None)
    if scale is not None and x is None:
        raise ValueError("sru: scale multiplies x, but x is None")
    if isinstance(scale, int | float):
        scale = u.new_full((1,), scale, dtype=state_type(u.dtype))
    h, c = run_sru(
        "sru",
        hidden_size,
        u,
        v,
        bias,
        c0,
        x=x,
        projected_skip=projected_skip,
        scale=scale,
        v_step=v_step,
        dropout_mask=dropout_mask,
        pad=pad,
        direction=direction,
        activation=activation,
    )
    return h, c


def run_sru(
    caller: str,
    hidden_size: int,
    u: Tensor,
    v: Tensor,
    bias: Tensor,
    c0: Tensor | None,
    *,
    x: Tensor | None,
    projected_skip: bool,
    scale: Tensor | None,
    v_step: Tensor | None,
    dropout_mask: Tensor | None,
    pad: Tensor | None,
    direction: Direction,
    activation: Activation,
) -> Sequence[Tensor]:
    """Run `sru` with known sizes, and name `caller` in errors.

    `projected_skip` says that `u` has a fourth plane, which is the skip term.
    """
    attributes = (
        hidden_size,
        DIRECTIONS[direction],
        choose(caller, "activation", activation, ACTIVATIONS),
        _PROJECTED_SKIP if projected_skip else _NO_SKIP if x is None else _INPUT_SKIP,
        int(v_step is not None),
    )
    inputs = (u, x, v, v_step, bias, c0, pad, scale, dropout_mask)
    if not (isinstance(scale, Tensor) and scale.requires_grad):
        return _SRU(caller, inputs, attributes)
    # The kernels have no gradient for the scale, so PyTorch applies one that is learned.
    u, skip, v, v_step, bias, c0, pad, scale, dropout_mask = _SRU.check(caller, inputs, attributes)
    if pad is not None:
        skip = skip.masked_fill(pad.bool()[..., None], 0)
    skip = cast(skip * scale, u.dtype)
    return _SRU.run((u, skip, v, v_step, bias, c0, pad, None, dropout_mask), attributes)


def _has_fourth_plane(size: int, width: int, *, has_x: bool) -> bool:
    """Return whether the last axis of u holds four planes instead of three, or refuse its size."""
    if size == 3 * width:
        return False
    if size == 4 * width and not has_x:
        return True
    expected = f"3 * width = {3 * width}" + (
        " when x is given" if has_x else f" or 4 * width = {4 * width}"
    )
    raise ValueError(f"sru: the last axis of u must be {expected}, got {size}")
