"""The Elman network's recurrence, which is that of `torch.nn.RNN`.

Pickles that hold `trtrnn.ops.elman` store this module's name, so it must not change.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trtrnn.ops.arguments import (
    ACTIVATIONS,
    DIRECTIONS,
    Activation,
    Direction,
    choose,
    infer_hidden_size,
)
from trtrnn.ops.recurrence import Recurrence
from trtrnn.ops.time_loops import dense_loop
from trtrnn.ops.weight_gradients import common_gradient


def reference(
    gates: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    h0: Tensor | None,
    pad: Tensor | None,
    hidden_size: int,
    direction: int,
    activation: int,
) -> tuple[Tensor, ...]:
    """Compute ElmanRecurrence in plain PyTorch. This is the specification of the kernels."""
    g = (torch.clone, torch.tanh, torch.relu)[activation]

    def step(x: Tensor, h: Tensor, weight: Tensor, b_ih: Tensor, b_hh: Tensor) -> tuple[Tensor]:
        return (g(x + b_ih + h @ weight.T + b_hh),)

    return dense_loop(
        step, gates, [weight_hh, bias_ih, bias_hh], [(h0, hidden_size)], pad, direction
    )


_ELMAN = Recurrence(
    node="ElmanRecurrence",
    training="ElmanTraining",
    backward="ElmanBackward",
    reference=reference,
    other_gradient=lambda name, known, *_: common_gradient(name, known),
)


def elman(
    gates: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    h0: Tensor | None = None,
    *,
    activation: Activation = "tanh",
    pad: Tensor | None = None,
    direction: Direction = "forward",
) -> tuple[Tensor, Tensor]:
    """Run one layer of `torch.nn.RNN` over its projected input, and return y and h.

    The parameters are that module's, with those of the reverse direction concatenated after those
    of the forward one.

    Args:
        gates: x @ weight_ih.T, of shape (time, batch, directions * hidden_size).
        weight_hh: (directions * hidden_size, hidden_size).
        bias_ih, bias_hh: (directions * hidden_size,).
        h0: the initial h, (directions, batch, hidden_size); zero by default.
        activation: "tanh", "relu" or "identity".
        pad: (time, batch), non-zero where padded. There the state is carried and y is 0.
        direction: "forward", "reverse", or "both" for two directions.

    Returns:
        y of shape (time, batch, directions * hidden_size) in the type of `gates`, and the final h
        in float32, or in float64 if `gates` is.
    """
    hidden_size = infer_hidden_size("elman", gates, 1, direction)
    tensors = (gates, weight_hh, bias_ih, bias_hh, h0)
    y, h = run_elman("elman", hidden_size, activation, *tensors, pad=pad, direction=direction)
    return y, h


def run_elman(
    caller: str,
    hidden_size: int,
    activation: Activation,
    gates: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    h0: Tensor | None = None,
    *,
    pad: Tensor | None = None,
    direction: Direction = "forward",
) -> Sequence[Tensor]:
    """Run `elman` with a known hidden size, and name `caller` in errors."""
    activation_code = choose(caller, "activation", activation, ACTIVATIONS)
    attributes = (hidden_size, DIRECTIONS[direction], activation_code)
    return _ELMAN(caller, (gates, weight_hh, bias_ih, bias_hh, h0, pad), attributes)
