"""A stack of SRU layers.

Pickles store the names of this module and its class, so they must not change.
"""

import copy
from collections.abc import Sequence
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from trtrnn.nn._sru_cell import SRUCell, run_checked
from trtrnn.nn.padding import traced_lengths, zero_padding
from trtrnn.nn.states import returned_state
from trtrnn.ops.arguments import Arguments, check_rank, check_rates, check_sizes
from trtrnn.ops.lengths import padding_mask
from trtrnn.ops.tracers import is_traced

Batch = TypeVar("Batch", Tensor, PackedSequence)

_CELL_FORWARD = SRUCell.forward


def _is_unobserved(cell: nn.Module) -> TypeGuard[SRUCell]:
    """Return whether calling the cell would only run `SRUCell.forward`, with no hook or tracer."""
    return (
        not is_traced()
        and type(cell) is SRUCell
        and SRUCell.forward is _CELL_FORWARD
        and "forward" not in vars(cell)
        and cell._compiled_call_impl is None
        and not (cell._forward_pre_hooks or cell._forward_hooks)
        and not (cell._backward_pre_hooks or cell._backward_hooks)
        and not nn.modules.module._has_any_global_hook()
    )


def _is_like(h: Tensor, x: Tensor, features: int) -> bool:
    """Return whether h has `features`, and the type, device, length and batch size of x."""
    return h.dtype == x.dtype and h.device == x.device and h.shape == (*x.shape[:2], features)


class SRU(nn.Module):
    """A stack of `SRUCell`, with the arguments and checkpoints of `sru.SRU`.

    `SRUCell` describes the arguments that are not listed here.

    Args:
        dropout: the rate of dropout on the output of every layer but the last.
        projection_size: factor each projection through this size. The cells call it `n_proj`.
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
        """Return the last layer's h at every step, and the final c of every layer.

        Args:
            input: (time, batch, input_size), or a `PackedSequence`.
            c0: the initial c, (num_layers, batch, output_size); zero by default.
            mask_pad: (time, batch), non-zero where padded. It is ignored for a `PackedSequence`.
        """
        if isinstance(input, PackedSequence):
            if (traced := traced_lengths(input)) is not None:
                x = traced.padded(input.data)
                h, c = self._run(x, c0, padding_mask(traced.lengths, x.shape[0], x.device))
                return PackedSequence(traced.flattened(h), input.batch_sizes), c
            x, lengths = pad_packed_sequence(input)
            h, c = self._run(x, c0, padding_mask(lengths, len(x), x.device))
            return pack_padded_sequence(h, lengths, enforce_sorted=False), c
        return self._run(input, c0, mask_pad)

    def _run(self, x: Tensor, c0: Tensor | None, pad: Tensor | None) -> tuple[Tensor, Tensor]:
        given, axes = Arguments("SRU", "input", x), "time, batch, input_size"
        check_rank("SRU", "input", x, 3, axes)
        steps, batch = x.shape[:2]
        given.check_shape("input", x.shape, axes, (steps, batch, self.input_size))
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
            initial = None if c0 is None else c0[i]
            # Calling the cell would repeat the stack's checks. So it is called only if something
            # observes the call, or if a hook or a replaced cell has made those checks out of date.
            if _is_unobserved(cell) and _is_like(h, x, cell.input_size):
                h, c = run_checked(cell, given, h, initial, pad)
            else:
                h, c = cell(h, initial, mask_pad=pad)
            states.append(c)

        state = returned_state(torch.stack(states), x.dtype)
        if self.nn_rnn_compatible_return:
            by_direction = state.unflatten(2, (self.num_directions, self.hidden_size))
            state = by_direction.transpose(1, 2).flatten(0, 1).contiguous()
        return h, state
