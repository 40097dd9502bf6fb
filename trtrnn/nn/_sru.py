"""A stack of SRU layers."""

import copy
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from trtrnn.nn._common import check_rates, check_sizes, drop_in_state, padding_mask, zero_padding
from trtrnn.nn._packed import traced_lengths
from trtrnn.nn._sru_cell import SRUCell
from trtrnn.ops.arguments import Arguments

Batch = TypeVar("Batch", Tensor, PackedSequence)


class SRU(nn.Module):
    """A stack of `SRUCell`, with the arguments and checkpoints of `sru.SRU`.

    The arguments are those of the cell, and:

    Args:
        dropout: applies to every layer but the last.
        projection_size: the cells' `n_proj`.
        nn_rnn_compatible_return: return the state as (layers * directions, batch, hidden_size).
        custom_m: one module, which each layer copies, or a list with one for each layer.
        proj_input_to_hidden_first: bring the input to the output size with a linear layer first.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 2,
        dropout: float = 0.0,
        rnn_dropout: float = 0.0,
        bidirectional: bool = False,
        projection_size: int = 0,
        use_tanh: bool = False,
        layer_norm: bool = False,
        highway_bias: float = 0.0,
        has_skip_term: bool = True,
        rescale: bool = False,
        v1: bool = False,
        nn_rnn_compatible_return: bool = False,
        custom_m: nn.Module | Sequence[nn.Module] | None = None,
        proj_input_to_hidden_first: bool = False,
        amp_recurrence_fp16: bool = False,
        normalize_after: bool = False,
        weight_c_init: float | None = None,
    ) -> None:
        super().__init__()
        check_sizes("SRU", input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        check_rates("SRU", dropout=dropout, rnn_dropout=rnn_dropout)
        if isinstance(custom_m, Sequence) and len(custom_m) < num_layers:
            raise ValueError(f"SRU: custom_m must have {num_layers} modules, got {len(custom_m)}")
        self.num_directions = 2 if bidirectional else 1
        width = self.num_directions * hidden_size
        self.input_size, self.hidden_size, self.output_size = input_size, hidden_size, width
        self.num_layers = num_layers
        self.dropout, self.rnn_dropout = dropout, rnn_dropout
        self.bidirectional = bidirectional
        self.projection_size = projection_size
        self.use_layer_norm = layer_norm
        self.has_skip_term = has_skip_term
        self.nn_rnn_compatible_return = nn_rnn_compatible_return
        self.amp_recurrence_fp16 = amp_recurrence_fp16

        resized = proj_input_to_hidden_first and input_size != width
        self.input_to_hidden = nn.Linear(input_size, width, bias=False) if resized else None
        self.rnn_lst = nn.ModuleList(
            SRUCell(
                width if i > 0 or resized else input_size,
                hidden_size,
                dropout=dropout if i < num_layers - 1 else 0,
                rnn_dropout=rnn_dropout,
                bidirectional=bidirectional,
                n_proj=projection_size,
                use_tanh=use_tanh,
                highway_bias=highway_bias,
                has_skip_term=has_skip_term,
                layer_norm=layer_norm,
                rescale=rescale,
                v1=v1,
                custom_m=custom_m[i] if isinstance(custom_m, Sequence) else copy.deepcopy(custom_m),
                amp_recurrence_fp16=amp_recurrence_fp16,
                normalize_after=normalize_after,
                weight_c_init=weight_c_init,
            )
            for i in range(num_layers)
        )

    def reset_parameters(self) -> None:
        for module in (*self.rnn_lst, self.input_to_hidden):
            if isinstance(module, SRUCell | nn.Linear):
                module.reset_parameters()

    def forward(
        self, input: Batch, c0: Tensor | None = None, mask_pad: Tensor | None = None
    ) -> tuple[Batch, Tensor]:
        """Map (time, batch, input_size) to the last layer's h and every layer's final c.

        `c0` is (num_layers, batch, output_size). `mask_pad` is (time, batch), non-zero where
        padded; a `PackedSequence` brings its own.
        """
        if isinstance(input, PackedSequence):
            if (lengths := traced_lengths(input)) is not None:
                x = input.data
                h, c = self._run(x, c0, padding_mask(lengths, x.shape[0], x.device))
                return PackedSequence(h, input.batch_sizes), c
            x, lengths = pad_packed_sequence(input)
            h, c = self._run(x, c0, padding_mask(lengths, len(x), x.device))
            return pack_padded_sequence(h, lengths, enforce_sorted=False), c
        return self._run(input, c0, mask_pad)

    def _run(self, x: Tensor, c0: Tensor | None, pad: Tensor | None) -> tuple[Tensor, Tensor]:
        given = Arguments("SRU", "input", x, ("time", "batch", "input_size"))
        steps, batch = x.shape[:2]
        given.check("input", x, "time, batch, input_size", (steps, batch, self.input_size))
        if c0 is not None:
            shape = (self.num_layers, batch, self.output_size)
            c0 = given.state("c0", c0, "num_layers, batch, output_size", shape)
        if pad is not None:
            pad = given.mask("mask_pad", pad, "time, batch", (steps, batch))

        h = x
        if self.input_to_hidden is not None:
            given.check_parameter("the layer", self.input_to_hidden.weight)
            h = self.input_to_hidden(h if pad is None else zero_padding(h, pad))
        states = []
        for i, cell in enumerate(self.rnn_lst):
            h, c = cell(h, None if c0 is None else c0[i], mask_pad=pad)
            states.append(c)

        state = drop_in_state(torch.stack(states), x.dtype)
        if self.nn_rnn_compatible_return:
            by_direction = state.unflatten(2, (self.num_directions, self.hidden_size))
            state = by_direction.transpose(1, 2).flatten(0, 1).contiguous()
        return h, state
