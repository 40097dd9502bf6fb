"""The GRU's recurrence.

Pickles that hold `trtrnn.ops.gru` store this module's name, so it must not change.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trtrnn.ops.arguments import DIRECTIONS, Direction, infer_hidden_size
from trtrnn.ops.recurrence import Recurrence
from trtrnn.ops.time_loops import dense_loop
from trtrnn.ops.weight_gradients import (
    bias_gradient,
    by_direction,
    common_gradient,
    weight_gradient,
)


def reference(
    gates: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    h0: Tensor | None,
    pad: Tensor | None,
    hidden_size: int,
    direction: int,
    linear_before_reset: int,
) -> tuple[Tensor, ...]:
    """Compute GruRecurrence in plain PyTorch. This is the specification of the kernels."""

    def step(x: Tensor, h: Tensor, weight: Tensor, b_ih: Tensor, b_hh: Tensor) -> tuple[Tensor]:
        (x_r, x_z, x_n), (w_r, w_z, w_n) = (x + b_ih).chunk(3, 1), weight.chunk(3)
        b_r, b_z, b_n = b_hh.chunk(3)
        r, z = torch.sigmoid(x_r + h @ w_r.T + b_r), torch.sigmoid(x_z + h @ w_z.T + b_z)
        recurrent = r * (h @ w_n.T + b_n) if linear_before_reset else (r * h) @ w_n.T + b_n
        return ((1 - z) * torch.tanh(x_n + recurrent) + z * h,)

    return dense_loop(
        step, gates, [weight_hh, bias_ih, bias_hh], [(h0, hidden_size)], pad, direction
    )


def _parameter_gradient(
    name: str, known: dict[str, Any], hidden_size: int, direction: int, linear_before_reset: int
) -> Tensor:
    if name == "bias_ih":
        return bias_gradient(known["d_gates"])
    if name == "bias_hh":
        # This equals the gradient of bias_ih, except in the block of the candidate n.
        whole = common_gradient(name, known)
        d_n = bias_gradient(known["d_product_n"])
        whole.view(-1, 3, hidden_size)[:, 2] = d_n.view(-1, hidden_size)
        return whole
    input_of_n = "entering_h" if linear_before_reset else "recurrent_n"
    blocks = []
    for d_gates, h, *candidate in by_direction(
        known, "d_gates", "entering_h", "d_product_n", input_of_n
    ):
        blocks += [[d_gates[:, : 2 * hidden_size], h], candidate]
    return weight_gradient(blocks)


_GRU = Recurrence(
    node="GruRecurrence",
    training="GruTraining",
    backward="GruBackward",
    reference=reference,
    other_gradient=_parameter_gradient,
)


def gru(
    gates: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    linear_before_reset: bool = True,
    pad: Tensor | None = None,
    direction: Direction = "forward",
) -> tuple[Tensor, Tensor]:
    """Run one layer of `torch.nn.GRU` over its projected input, and return y and h.

    The parameters are that module's, with those of the reverse direction concatenated after those
    of the forward one. The gates are in the order r, z, n.

    Args:
        gates: x @ weight_ih.T, of shape (time, batch, directions * 3 * hidden_size).
        weight_hh: (directions * 3 * hidden_size, hidden_size).
        bias_ih, bias_hh: (directions * 3 * hidden_size,).
        h0: the initial h, (directions, batch, hidden_size); zero by default.
        linear_before_reset: False applies the reset gate to h before its product, as ONNX's
            default and Keras's `reset_after=False` do.
        pad: (time, batch), non-zero where padded. There the state is carried and y is 0.
        direction: "forward", "reverse", or "both" for two directions.

    Returns:
        y of shape (time, batch, directions * hidden_size) in the type of `gates`, and the final h
        in float32, or in float64 if `gates` is.
    """
    hidden_size = infer_hidden_size("gru", gates, 3, direction)
    tensors = (gates, weight_hh, bias_ih, bias_hh, h0)
    y, h = run_gru("gru", hidden_size, linear_before_reset, *tensors, pad=pad, direction=direction)
    return y, h


def run_gru(
    caller: str,
    hidden_size: int,
    linear_before_reset: bool,
    gates: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    h0: Tensor | None = None,
    *,
    pad: Tensor | None = None,
    direction: Direction = "forward",
) -> Sequence[Tensor]:
    """Run `gru` with a known hidden size, and name `caller` in errors."""
    attributes = (hidden_size, DIRECTIONS[direction], int(linear_before_reset))
    return _GRU(caller, (gates, weight_hh, bias_ih, bias_hh, h0, pad), attributes)
