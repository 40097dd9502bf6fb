"""The LSTM's recurrence.

Pickles that hold `trtrnn.ops.lstm` store this module's name, so it must not change.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtrnn.ops.arguments import DIRECTIONS, Direction, cast, check_rank, infer_hidden_size
from trtrnn.ops.recurrence import Recurrence
from trtrnn.ops.time_loops import dense_loop
from trtrnn.ops.weight_gradients import by_direction, common_gradient, weight_gradient


def reference(
    gates: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    h0: Tensor | None,
    pad: Tensor | None,
    c0: Tensor | None,
    weight_hr: Tensor | None,
    hidden_size: int,
    direction: int,
    proj_size: int,
) -> tuple[Tensor, ...]:
    """Compute LstmRecurrence in plain PyTorch. This is the specification of the kernels."""

    def step(x: Tensor, h: Tensor, c: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        weight, b_ih, b_hh, projection = parameters
        i, f, g, o = (x + b_ih + h @ weight.T + b_hh).chunk(4, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return h @ projection.T if proj_size else h, c

    states = [(h0, proj_size or hidden_size), (c0, hidden_size)]
    return dense_loop(step, gates, [weight_hh, bias_ih, bias_hh, weight_hr], states, pad, direction)


def _parameter_gradient(name: str, known: dict[str, Any], *attributes: int) -> Tensor:
    if name != "weight_hr":
        return common_gradient(name, known)
    # The projection's input is not saved, so it is computed again from the gates and c.
    blocks = []
    for gates, c, d_projected in by_direction(known, "activated", "entering_c", "d_projected"):
        i, f, g, o = gates.chunk(4, 1)
        blocks.append((d_projected, cast(o * torch.tanh(f * c + i * g), o.dtype)))
    return weight_gradient(blocks)


_LSTM = Recurrence(
    node="LstmRecurrence",
    training="LstmTraining",
    backward="LstmBackward",
    reference=reference,
    other_gradient=_parameter_gradient,
)


def lstm(
    gates: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    *,
    weight_hr: Tensor | None = None,
    pad: Tensor | None = None,
    direction: Direction = "forward",
) -> tuple[Tensor, Tensor, Tensor]:
    """Run one layer of `torch.nn.LSTM` over its projected input, and return y, h and c.

    The parameters are that module's, with those of the reverse direction concatenated after those
    of the forward one. Below, output_size is the projection's size, or hidden_size without one.

    Args:
        gates: x @ weight_ih.T, of shape (time, batch, directions * 4 * hidden_size).
        weight_hh: (directions * 4 * hidden_size, output_size).
        bias_ih, bias_hh: (directions * 4 * hidden_size,).
        h0: the initial h, (directions, batch, output_size); zero by default.
        c0: the initial c, (directions, batch, hidden_size); zero by default.
        weight_hr: the projection, (directions * output_size, hidden_size).
        pad: (time, batch), non-zero where padded. There the state is carried and y is 0.
        direction: "forward", "reverse", or "both" for two directions.

    Returns:
        y of shape (time, batch, directions * output_size) in the type of `gates`, and the final h
        and c in float32, or in float64 if `gates` is.
    """
    hidden_size, proj_size = infer_hidden_size("lstm", gates, 4, direction), 0
    if weight_hr is not None:
        check_rank("lstm", "weight_hh", weight_hh, 2, "directions * 4 * hidden_size, output size")
        proj_size = weight_hh.shape[1]
        if not 0 < proj_size < hidden_size:
            raise ValueError(
                f"lstm: with weight_hr, the columns of weight_hh must be from 1 to hidden - 1 = "
                f"{hidden_size - 1}, got {proj_size}"
            )
    tensors = (gates, weight_hh, bias_ih, bias_hh, h0, c0)
    y, h, c = run_lstm(
        "lstm", hidden_size, proj_size, *tensors, weight_hr=weight_hr, pad=pad, direction=direction
    )
    return y, h, c


def run_lstm(
    caller: str,
    hidden_size: int,
    proj_size: int,
    gates: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
    *,
    weight_hr: Tensor | None = None,
    pad: Tensor | None = None,
    direction: Direction = "forward",
) -> Sequence[Tensor]:
    """Run `lstm` with known sizes, and name `caller` in errors."""
    inputs = (gates, weight_hh, bias_ih, bias_hh, h0, pad, c0, weight_hr)
    return _LSTM(caller, inputs, (hidden_size, DIRECTIONS[direction], proj_size))
