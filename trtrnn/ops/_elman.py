"""The Elman network's recurrence."""

import torch
from torch import Tensor

from trtrnn.ops._columns import ACTIVATIONS, Activation, Direction
from trtrnn.ops._dense import DenseArguments, common_gradient, walk
from trtrnn.ops._operator import Operator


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
    """ElmanRecurrence in plain PyTorch: the specification of the kernels."""
    g = (torch.clone, torch.tanh, torch.relu)[activation]

    def step(x: Tensor, h: Tensor, weight: Tensor, b_ih: Tensor, b_hh: Tensor) -> tuple[Tensor]:
        return (g(x + b_ih + h @ weight.T + b_hh),)

    return walk(step, gates, [weight_hh, bias_ih, bias_hh], [(h0, hidden_size)], pad, direction)


_ELMAN = Operator(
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

    The arguments are those of `lstm`, with a single gate.
    """
    given = DenseArguments("elman", 1, (gates, weight_hh, bias_ih, bias_hh, h0, pad), direction)
    y, h = _ELMAN(
        *given.common, *given.attributes, given.choice("activation", activation, ACTIVATIONS)
    )
    return y, h
