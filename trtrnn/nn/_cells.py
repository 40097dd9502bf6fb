"""Published cells, each written as a step for `scan`.

Pickles store the names of this module and its classes, so they must not change.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from trtrnn.nn._any_cell import Recurrent
from trtrnn.ops.arguments import check_sizes
from trtrnn.ops.lengths import Lengths, checked_lengths, padding_mask


class _Cell(nn.Module):
    state_count = 1

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.hidden_size = hidden_size

    def initial_state(self, batch: int) -> Any:
        zeros = next(self.parameters()).new_zeros(batch, self.hidden_size)
        return zeros if self.state_count == 1 else (zeros,) * self.state_count


class LayerNormLSTMCell(_Cell):
    state_count = 2

    def __init__(self, input_size: int, hidden_size: int, eps: float = 1e-5, **kind: Any) -> None:
        super().__init__(hidden_size)
        self.input = nn.Linear(input_size, 4 * hidden_size, bias=False, **kind)
        self.recurrent = nn.Linear(hidden_size, 4 * hidden_size, bias=False, **kind)
        # The first norm's shift stands for the second's and for the paper's bias too.
        self.input_norm = nn.LayerNorm(4 * hidden_size, eps, **kind)
        self.recurrent_norm = nn.LayerNorm(4 * hidden_size, eps, bias=False, **kind)
        self.cell_norm = nn.LayerNorm(hidden_size, eps, **kind)

    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        h, c = state
        gates = self.input_norm(self.input(x)) + self.recurrent_norm(self.recurrent(h))
        i, f, g, o = gates.chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * self.cell_norm(c).tanh(), c


class LayerNormLSTM(Recurrent):
    """The LSTM of "Layer Normalization" (Ba, Kiros and Hinton, 2016). Its state is (h, c).

    It takes `eps`, `device`, `dtype` and the options of `Recurrent`.
    """

    def __init__(self, input_size: int, hidden_size: int, num_layers: int = 1, **options: Any):
        super().__init__(LayerNormLSTMCell, input_size, hidden_size, num_layers, **options)


class LiGRUCell(_Cell):
    def __init__(self, input_size: int, hidden_size: int, **kind: Any) -> None:
        super().__init__(hidden_size)
        self.input = nn.Linear(input_size, 2 * hidden_size, bias=False, **kind)
        self.recurrent = nn.Linear(hidden_size, 2 * hidden_size, bias=False, **kind)
        self.norm = nn.BatchNorm1d(2 * hidden_size, **kind)
        nn.init.constant_(self.norm.weight, 0.1)  # The paper's value keeps the ReLU from growing.

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        return self.update(self.norm(self.input(x)), h)

    def update(self, normalized: Tensor, h: Tensor) -> Tensor:
        z, candidate = (normalized + self.recurrent(h)).chunk(2, -1)
        return z.sigmoid() * h + (1 - z.sigmoid()) * candidate.relu()  # type: ignore[no-any-return]


class LiGRU(Recurrent):
    """The light GRU of Ravanelli et al. (2018): no reset gate, a ReLU, and batch norm on inputs.

    It takes `device`, `dtype` and the options of `Recurrent`. In training the norm's statistics
    are those of all steps and rows, without the padding.
    """

    def __init__(self, input_size: int, hidden_size: int, num_layers: int = 1, **options: Any):
        super().__init__(LiGRUCell, input_size, hidden_size, num_layers, **options)

    def _step_and_inputs(self, cell: Any, x: Tensor, lengths: Lengths | None) -> tuple[Any, Tensor]:
        if not cell.norm.training:
            return cell, x
        steps, batch, _ = x.shape
        if lengths is None:
            return cell.update, cell.norm(cell.input(x).flatten(0, 1)).unflatten(0, (steps, batch))
        valid = ~padding_mask(checked_lengths("LiGRU", lengths, steps, batch), steps, x.device)
        frames = cell.norm(cell.input(x[valid]))
        return cell.update, frames.new_zeros(steps, batch, frames.shape[1]).index_put(
            [valid], frames
        )


class MinGRUCell(_Cell):
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, **kind: Any) -> None:
        super().__init__(hidden_size)
        self.input = nn.Linear(input_size, 2 * hidden_size, bias, **kind)

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        z, candidate = self.input(x).chunk(2, -1)
        return h + z.sigmoid() * (candidate - h)  # type: ignore[no-any-return]


class MinGRU(Recurrent):
    """The minGRU of "Were RNNs All We Needed?" (Feng et al., 2024), whose gate reads no state.

    It takes `bias`, `device`, `dtype` and the options of `Recurrent`.
    """

    def __init__(self, input_size: int, hidden_size: int, num_layers: int = 1, **options: Any):
        super().__init__(MinGRUCell, input_size, hidden_size, num_layers, **options)


class SLSTMCell(_Cell):
    state_count = 4

    def __init__(self, input_size: int, hidden_size: int, num_heads: int = 1, **kind: Any) -> None:
        super().__init__(hidden_size)
        check_sizes("SLSTM", num_heads=num_heads)
        if hidden_size % num_heads:
            raise ValueError(f"SLSTM: num_heads must divide {hidden_size}, got {num_heads}")
        size = hidden_size // num_heads
        # The gates of both weights are ordered by head, then as (i, f, z, o), then by unit.
        self.input = nn.Linear(input_size, 4 * hidden_size, **kind)
        self.recurrent = nn.Parameter(torch.empty(num_heads, 4 * size, size, **kind))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.recurrent.shape[2] ** -0.5
        nn.init.uniform_(self.recurrent, -bound, bound)

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        h, c, n, m = (part.unflatten(1, (len(self.recurrent), -1)) for part in state)
        mixed = torch.einsum("bhi,hoi->bho", h, self.recurrent)
        i, f, z, o = (self.input(x).view_as(mixed) + mixed).chunk(4, -1)
        # At the start there is nothing to forget, and the stabilizer must follow i, or n stays 0.
        f = (logsigmoid(f) + m).masked_fill(n == 0, -torch.inf)
        m = torch.maximum(f, i)
        i, f = (i - m).exp(), (f - m).exp()
        c, n = f * c + i * z.tanh(), f * n + i
        return tuple(part.flatten(1) for part in (o.sigmoid() * c / n, c, n, m))


class SLSTM(Recurrent):
    """The sLSTM of "xLSTM" (Beck et al., 2024), with an exponential input gate.

    Its forget gate is the sigmoid, and its state is (h, c, n, m), where m is the stabilizer. It
    takes `num_heads`, `device`, `dtype` and the options of `Recurrent`.
    """

    def __init__(self, input_size: int, hidden_size: int, num_layers: int = 1, **options: Any):
        super().__init__(SLSTMCell, input_size, hidden_size, num_layers, **options)
