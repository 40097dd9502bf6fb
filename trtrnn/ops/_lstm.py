"""The LSTM's recurrence."""

from typing import Any

import torch
from torch import Tensor

from trtrnn.ops._columns import Direction
from trtrnn.ops._dense import DenseArguments, by_direction, common_gradient, walk, weight_gradient
from trtrnn.ops._operator import Operator
from trtrnn.ops.arguments import cast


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
    """LstmRecurrence in plain PyTorch: the specification of the kernels."""

    def step(x: Tensor, h: Tensor, c: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        weight, b_ih, b_hh, projection = parameters
        i, f, g, o = (x + b_ih + h @ weight.T + b_hh).chunk(4, 1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return h @ projection.T if proj_size else h, c

    states = [(h0, proj_size or hidden_size), (c0, hidden_size)]
    return walk(step, gates, [weight_hh, bias_ih, bias_hh, weight_hr], states, pad, direction)


def _parameter_gradient(name: str, known: dict[str, Any], *attributes: int) -> Tensor:
    if name != "weight_hr":
        return common_gradient(name, known)
    blocks = []
    for gates, c, d_projected in by_direction(known, "activated", "entering_c", "d_projected"):
        i, f, g, o = gates.chunk(4, 1)
        blocks.append((d_projected, cast(o * torch.tanh(f * c + i * g), o.dtype)))
    return weight_gradient(blocks)


_LSTM = Operator(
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
    of the forward one. Below, output is the projection's size, or the hidden size without one.

    Args:
        gates: x @ weight_ih.T, of shape (time, batch, directions * 4 * hidden).
        weight_hh: (directions * 4 * hidden, output).
        bias_ih, bias_hh: (directions * 4 * hidden,).
        h0, c0: (directions, batch, output) and (directions, batch, hidden); zero by default.
        weight_hr: the projection, (directions * output, hidden).
        pad: (time, batch), non-zero where padded. There the state is carried and y is 0.

    Returns:
        y of shape (time, batch, directions * output) in the type of `gates`, and the final h and c
        in float32, or in float64 if `gates` is.
    """
    tensors = (gates, weight_hh, bias_ih, bias_hh, h0, pad)
    given = DenseArguments("lstm", 4, tensors, direction, projected=weight_hr is not None)
    if c0 is not None:
        shape = (given.directions, given.batch, given.hidden)
        c0 = given.state("c0", c0, "directions, batch, hidden", shape)
    if weight_hr is not None:
        if not 0 < given.output < given.hidden:
            raise ValueError(
                f"lstm: with weight_hr, the columns of weight_hh must be from 1 to hidden - 1 = "
                f"{given.hidden - 1}, got {given.output}"
            )
        size = (given.directions * given.output, given.hidden)
        weight_hr = given.data("weight_hr", weight_hr, "directions * output size, hidden", size)
    proj_size = 0 if weight_hr is None else given.output
    y, h, c = _LSTM(*given.common, c0, weight_hr, *given.attributes, proj_size)
    return y, h, c
