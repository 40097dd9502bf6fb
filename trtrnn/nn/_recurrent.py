"""Subclasses of torch.nn's recurrent layers and cells, on the native kernels.

Pickles store the names of this module and its classes, so they must not change.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.rnn import PackedSequence

from trtrnn.nn.dense_forward import allow_compiling, run_cell, run_layers
from trtrnn.ops.input_product import input_product
from trtrnn.ops.layer_calls import run_elman, run_gru, run_lstm
from trtrnn.ops.lengths import Lengths

Input = Tensor | PackedSequence

# The gates of `LSTM.from_packed` are in the order (i, f, o, g), and torch.nn's are (i, f, g, o).
_SWAP_LAST_GATES = [0, 1, 3, 2]


class _Dense:
    """The base of the mixins below, each of which serves a layer and its cell.

    Their `_layer` runs one layer, including its input product.
    """

    hidden_size: int

    def _input_product(self, x: Tensor, weight_ih: Tensor) -> Tensor:
        # This keeps torch.nn's precision: its layers use cuDNN, and its cells a plain product.
        return (input_product if isinstance(self, nn.RNNBase) else linear)(x, weight_ih)


class _Lstm(_Dense):
    def _layer(self, x: Tensor, weight_ih: Tensor, *rest: Any, **options: Any) -> Sequence[Tensor]:
        proj_size = self.proj_size if isinstance(self, nn.RNNBase) else 0
        gates = self._input_product(x, weight_ih)
        return run_lstm(type(self).__name__, self.hidden_size, proj_size, gates, *rest, **options)


class _Gru(_Dense):
    linear_before_reset = True

    def _layer(self, x: Tensor, weight_ih: Tensor, *rest: Any, **options: Any) -> Sequence[Tensor]:
        name, gates = type(self).__name__, self._input_product(x, weight_ih)
        return run_gru(name, self.hidden_size, self.linear_before_reset, gates, *rest, **options)


class _Elman(_Dense):
    nonlinearity: Any  # torch.nn takes any string, and run_elman checks it.

    def _layer(self, x: Tensor, weight_ih: Tensor, *rest: Any, **options: Any) -> Sequence[Tensor]:
        name, gates = type(self).__name__, self._input_product(x, weight_ih)
        return run_elman(name, self.hidden_size, self.nonlinearity, gates, *rest, **options)


class _Compilable(nn.RNNBase):
    """Allows torch.compile to trace recurrent layers as soon as one is made or unpickled."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        allow_compiling()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        allow_compiling()


class LSTM(nn.LSTM, _Compilable, _Lstm):
    """A drop-in replacement for `torch.nn.LSTM`, with the same arguments and checkpoints.

    `forward(input, hx=None, lengths=None, resets=None)` also takes the length of each row of a
    padded batch, as an alternative to packing it, and a mask of the steps that start an episode.
    """

    def forward(
        self,
        input: Input,
        hx: tuple[Tensor, Tensor] | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        return run_layers(self, self._layer, input, hx, lengths, resets)

    @classmethod
    def from_packed(cls, weight: Tensor, input_size: int) -> Self:
        """Make a one-layer LSTM from one matrix of shape (1 + input_size + hidden, 4 * hidden).

        Row 0 is the bias, then come the input's rows, then the hidden state's. The blocks of
        columns are the input, forget and output gates, then the candidate.
        """
        weight = torch.as_tensor(weight)
        hidden = weight.shape[-1] // 4 if weight.dim() else 0
        if hidden == 0 or weight.shape != (1 + input_size + hidden, 4 * hidden):
            raise ValueError(
                f"LSTM: weight must be (1 + input_size + hidden, 4 * hidden) with input_size = "
                f"{input_size}, got {tuple(weight.shape)}"
            )
        if not weight.is_floating_point():
            raise TypeError(f"LSTM: weight must be floating-point, got {weight.dtype}")
        bias, weight_ih, weight_hh = _swap_last_gates(weight).T.split([1, input_size, hidden], 1)
        layer = cls(input_size, hidden, device=weight.device, dtype=weight.dtype)
        layer.load_state_dict(
            {
                "weight_ih_l0": weight_ih,
                "weight_hh_l0": weight_hh,
                "bias_ih_l0": bias[:, 0],
                "bias_hh_l0": torch.zeros_like(bias[:, 0]),
            }
        )
        return layer

    def packed_weight(self) -> Tensor:
        """Return the parameters as `from_packed` takes them, with the two biases added."""
        if self.num_layers > 1 or self.bidirectional or self.proj_size:
            raise ValueError(
                f"LSTM: packed_weight needs one layer, one direction and no projection, got {self}"
            )
        parameters: Any = self
        weight_ih = parameters.weight_ih_l0
        bias = (
            parameters.bias_ih_l0 + parameters.bias_hh_l0
            if self.bias
            else weight_ih.new_zeros(len(weight_ih))
        )
        return _swap_last_gates(torch.cat([bias[None], weight_ih.T, parameters.weight_hh_l0.T]))


def _swap_last_gates(weight: Tensor) -> Tensor:
    return torch.unflatten(weight, 1, (4, -1))[:, _SWAP_LAST_GATES].flatten(1)


class GRU(nn.GRU, _Compilable, _Gru):
    """A drop-in replacement for `torch.nn.GRU`, with the same arguments and checkpoints.

    `forward(input, hx=None, lengths=None, resets=None)` also takes the length of each row of a
    padded batch, as an alternative to packing it, and a mask of the steps that start an episode.

    Args:
        linear_before_reset: False applies the reset gate to h before its product, as ONNX's
            default and Keras's `reset_after=False` do.
    """

    def __init__(self, *args: Any, linear_before_reset: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.linear_before_reset = linear_before_reset

    def forward(
        self,
        input: Input,
        hx: Tensor | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        return run_layers(self, self._layer, input, hx, lengths, resets)

    def extra_repr(self) -> str:
        return super().extra_repr() + (
            "" if self.linear_before_reset else ", linear_before_reset=False"
        )


class RNN(nn.RNN, _Compilable, _Elman):
    """A drop-in replacement for `torch.nn.RNN`, whose `nonlinearity` may also be "identity".

    `forward(input, hx=None, lengths=None, resets=None)` also takes the length of each row of a
    padded batch, as an alternative to packing it, and a mask of the steps that start an episode.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if nonlinearity not in ("tanh", "relu", "identity"):
            raise ValueError(
                f"RNN: nonlinearity must be tanh, relu or identity, got {nonlinearity!r}"
            )
        # torch.nn refuses "identity", so it is set afterwards.
        known = "tanh" if nonlinearity == "identity" else nonlinearity
        super().__init__(input_size, hidden_size, num_layers, known, *args, **kwargs)
        self.nonlinearity = nonlinearity

    def forward(
        self,
        input: Input,
        hx: Tensor | None = None,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        return run_layers(self, self._layer, input, hx, lengths, resets)


class LSTMCell(nn.LSTMCell, _Lstm):
    """A drop-in replacement for `torch.nn.LSTMCell`, with the same arguments and checkpoints."""

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> Any:
        return run_cell(self, self._layer, input, hx)


class GRUCell(nn.GRUCell, _Gru):
    """A drop-in replacement for `torch.nn.GRUCell`, with the same arguments and checkpoints."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Any:
        return run_cell(self, self._layer, input, hx)


class RNNCell(nn.RNNCell, _Elman):
    """A drop-in replacement for `torch.nn.RNNCell`. Its `nonlinearity` may also be "identity"."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Any:
        return run_cell(self, self._layer, input, hx)
