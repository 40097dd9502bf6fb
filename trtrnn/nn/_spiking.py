"""The leaky integrate-and-fire neuron.

Pickles store the names of this module and its class, so they must not change.
"""

from typing import Any

import torch
from torch import Tensor, nn

from trtrnn.nn.resets import checked_resets
from trtrnn.ops import scan
from trtrnn.ops.arguments import check_tensor
from trtrnn.ops.lengths import Lengths


class LIF(nn.Module):
    """Leaky integrate-and-fire neurons that reset by subtraction (Eshraghian et al., 2023).

        u[t] = beta * u[t - 1] + input[t] - threshold * spike[t - 1]
        spike[t] = u[t] > threshold

    A spike's gradient is that of a fast sigmoid, 1 / (1 + slope * |u - threshold|)^2, and the reset
    passes none. `beta` and `threshold` may be tensors that broadcast against a frame, and are
    learned if they are parameters.
    """

    beta: float | Tensor
    threshold: float | Tensor

    def __init__(
        self,
        beta: float | Tensor = 0.9,
        threshold: float | Tensor = 1.0,
        *,
        slope: float = 25.0,
        batch_first: bool = False,
    ) -> None:
        super().__init__()
        self.slope, self.batch_first = slope, batch_first
        for name, value in (("beta", beta), ("threshold", threshold)):
            is_buffer = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
            setattr(self, name, nn.Buffer(value) if is_buffer else value)  # type: ignore[arg-type]

    def forward(
        self,
        input: Tensor,
        hx: Tensor | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the spikes for currents of (time, batch, ...), and the last u as (batch, ...).

        `hx` is the initial u. The other arguments mean what they do for `Recurrent`.
        """
        check_tensor("LIF", "input", input)
        if input.dim() < 2:
            raise ValueError(f"LIF: input must be (time, batch, ...), got {tuple(input.shape)}")
        x = input.transpose(0, 1) if self.batch_first else input
        if resets is not None:
            resets = checked_resets("LIF", resets, x, self.batch_first)
        u = x.new_zeros(x.shape[1:]) if hx is None else hx
        u, spikes = scan(self._step, u, x, lengths=lengths, resets=resets)
        return spikes.transpose(0, 1) if self.batch_first else spikes, u

    def _step(self, u: Tensor, current: Tensor) -> tuple[Tensor, Tensor]:
        u = self.beta * u + current - (u > self.threshold).to(u.dtype) * self.threshold
        return u, _Spike.apply(u - self.threshold, self.slope)  # type: ignore[no-untyped-call]


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, excess: Tensor, slope: float) -> Tensor:
        ctx.save_for_backward(excess)
        ctx.slope = slope
        return (excess > 0).to(excess.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient / (1 + ctx.slope * ctx.saved_tensors[0].abs()) ** 2, None
