"""The GRU's recurrence."""

from typing import Any

import torch
from torch import Tensor

from trtrnn.ops._columns import Direction
from trtrnn.ops._dense import (
    DenseArguments,
    bias_gradient,
    by_direction,
    common_gradient,
    walk,
    weight_gradient,
)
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
    linear_before_reset: int,
) -> tuple[Tensor, ...]:
    """GruRecurrence in plain PyTorch: the specification of the kernels."""

    def step(x: Tensor, h: Tensor, weight: Tensor, b_ih: Tensor, b_hh: Tensor) -> tuple[Tensor]:
        (x_r, x_z, x_n), (w_r, w_z, w_n) = (x + b_ih).chunk(3, 1), weight.chunk(3)
        b_r, b_z, b_n = b_hh.chunk(3)
        r, z = torch.sigmoid(x_r + h @ w_r.T + b_r), torch.sigmoid(x_z + h @ w_z.T + b_z)
        recurrent = r * (h @ w_n.T + b_n) if linear_before_reset else (r * h) @ w_n.T + b_n
        return ((1 - z) * torch.tanh(x_n + recurrent) + z * h,)

    return walk(step, gates, [weight_hh, bias_ih, bias_hh], [(h0, hidden_size)], pad, direction)


def _parameter_gradient(
    name: str, known: dict[str, Any], hidden_size: int, direction: int, linear_before_reset: int
) -> Tensor:
    if name == "bias_ih":
        return bias_gradient(known["d_gates"])
    if name == "bias_hh":  # as bias_ih's, but for the candidate's block
        whole = common_gradient(name, known)
        d_n = bias_gradient(known["d_product_n"])
        whole.view(-1, 3, hidden_size)[:, 2] = d_n.view(-1, hidden_size)
        return whole
    into_n = "entering_h" if linear_before_reset else "recurrent_n"
    blocks = []
    for d_gates, h, *candidate in by_direction(
        known, "d_gates", "entering_h", "d_product_n", into_n
    ):
        blocks += [[d_gates[:, : 2 * hidden_size], h], candidate]
    return weight_gradient(blocks)


_GRU = Operator(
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

    The arguments are those of `lstm`, with 3 gates in the order r, z, n.

    Args:
        linear_before_reset: False applies the reset gate to h before its product, as ONNX's
            default and Keras's `reset_after=False` do.
    """
    given = DenseArguments("gru", 3, (gates, weight_hh, bias_ih, bias_hh, h0, pad), direction)
    y, h = _GRU(*given.common, *given.attributes, int(linear_before_reset))
    return y, h
