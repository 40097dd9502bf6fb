"""One SRU layer.

Pickles store the names of this module and its class, so they must not change.
"""

import math
import warnings

import torch
from torch import Tensor, nn

from trtrnn.nn.padding import zero_padding
from trtrnn.nn.states import returned_state
from trtrnn.ops.arguments import (
    Arguments,
    cast,
    check_rank,
    check_rates,
    check_sizes,
    state_type,
    under_autocast,
)
from trtrnn.ops.layer_calls import run_sru


class SRUCell(nn.Module):
    """One SRU layer over a whole sequence, with the arguments and checkpoints of `sru.SRUCell`.

    Args:
        dropout: the rate of dropout on the gated output. All steps share one mask.
        rnn_dropout: the rate of dropout on the projection's input. All steps share one mask.
        n_proj: factor the projection through this size, if it is below the input and output sizes.
        use_tanh: apply tanh to the state before the reset gate.
        highway_bias: the initial bias of the reset gate.
        has_skip_term: mix the input into the output.
        layer_norm: normalize the input, or the output if `normalize_after`.
        rescale: scale the skip term so that the output keeps the input's variance at the start.
        v1: use the first version of SRU, whose gates do not depend on the state.
        custom_m: a module that maps the input to U or (U, V), in place of the projection.
        amp_recurrence_fp16: under autocast, keep the recurrence's tensors in 16 bits.
        weight_c_init: the bound of the uniform initialization of `weight_c`.
    """

    scale_x: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        dropout: float = 0.0,
        rnn_dropout: float = 0.0,
        bidirectional: bool = False,
        n_proj: int = 0,
        use_tanh: bool = False,
        highway_bias: float = 0.0,
        has_skip_term: bool = True,
        layer_norm: bool = False,
        rescale: bool = True,
        v1: bool = False,
        custom_m: nn.Module | None = None,
        amp_recurrence_fp16: bool = False,
        normalize_after: bool = False,
        weight_c_init: float | None = None,
    ) -> None:
        super().__init__()
        check_sizes("SRUCell", input_size=input_size, hidden_size=hidden_size)
        check_rates("SRUCell", dropout=dropout, rnn_dropout=rnn_dropout)
        width = hidden_size * (2 if bidirectional else 1)
        self.input_size, self.hidden_size, self.output_size = input_size, hidden_size, width
        self.dropout, self.rnn_dropout = float(dropout), float(rnn_dropout)
        self.bidirectional = bidirectional
        self.projection_size = n_proj if 0 < n_proj < min(input_size, width) else 0
        self.activation = "tanh" if use_tanh else "none"
        self.highway_bias = highway_bias
        self.has_skip_term = has_skip_term
        self.num_matrices = 4 if has_skip_term and input_size != width else 3
        self.rescale = rescale
        self.v1 = v1
        self.custom_m = custom_m
        self.amp_recurrence_fp16 = amp_recurrence_fp16
        self.normalize_after = normalize_after
        self.weight_c_init = weight_c_init

        # Optimizer checkpoints go by position, so the parameters keep the order of `sru`.
        if custom_m is None:
            rank = self.projection_size
            self.weight_proj = nn.Parameter(torch.empty(input_size, rank)) if rank else None
            self.weight = nn.Parameter(torch.empty(rank or input_size, width * self.num_matrices))
        self.weight_c = nn.Parameter(torch.empty(2 * width), requires_grad=not v1)
        self.bias = nn.Parameter(torch.empty(2 * width))
        self.register_buffer("scale_x", torch.empty(1))
        normalized = width if normalize_after else input_size
        self.layer_norm = nn.LayerNorm(normalized) if layer_norm else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        rescaled = self.rescale and self.has_skip_term
        skip_scale = math.sqrt(1 + 2 * math.exp(self.highway_bias)) if rescaled else 1.0
        self.scale_x.fill_(skip_scale)
        self.bias[: self.output_size] = 0
        self.bias[self.output_size :] = self.highway_bias

        if self.custom_m is None:
            self._reset_projection(skip_scale)
        elif callable(reset := getattr(self.custom_m, "reset_parameters", None)):
            reset()
        else:
            name = type(self.custom_m).__name__
            warnings.warn(f"SRUCell: {name} has no reset_parameters(); left as is", stacklevel=2)

        if self.v1:
            self.weight_c.zero_()
        else:
            # This gives a variance of 1/2. The projection supplies the other half of each gate's.
            bound = math.sqrt(1.5) if self.weight_c_init is None else self.weight_c_init
            self.weight_c.uniform_(-bound, bound)

    def _reset_projection(self, skip_scale: float) -> None:
        for weight in (self.weight, self.weight_proj):
            if weight is not None:
                bound = math.sqrt(3 / len(weight))
                weight.uniform_(-bound, bound)
        shared = math.sqrt(1 - self.rnn_dropout) * (1 if self.layer_norm is None else 0.1)
        gate = 1 if self.v1 else math.sqrt(0.5)
        gains = [math.sqrt(1 - self.dropout), gate, gate, skip_scale][: self.num_matrices]
        self.weight.mul_(shared * self.weight.new_tensor(gains).repeat(self.output_size))

    def forward(
        self, input: Tensor, c0: Tensor | None = None, mask_pad: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return h at every step, as (time, batch, output_size), and the final c.

        Args:
            input: (time, batch, input_size), or (batch, input_size) for one step.
            c0: the initial c, (batch, output_size); zero by default.
            mask_pad: (time, batch), non-zero where padded.
        """
        given, axes = Arguments("SRUCell", "input", input), "time, batch, input_size"
        sequence = input[None] if input.dim() == 2 else input
        check_rank("SRUCell", "input", sequence, 3, axes)
        steps, batch = sequence.shape[:2]
        given.check_shape("input", sequence.shape, axes, (steps, batch, self.input_size))
        if mask_pad is not None:
            mask_pad = given.mask("mask_pad", mask_pad, "time, batch", (steps, batch))
        return run_checked(self, given, sequence, c0, mask_pad, one_step=input.dim() == 2)

    def _project(self, x: Tensor, steps: int, batch: int) -> tuple[Tensor, Tensor | None]:
        """Return U, and V if `custom_m` gives one, each as (time, batch, size)."""
        if self.custom_m is None:
            u = (x if self.weight_proj is None else x @ self.weight_proj) @ self.weight
            return u[None] if x.dim() == 2 else u, None

        result = self.custom_m(x)
        parts = list(result) if isinstance(result, tuple | list) else [result]
        if len(parts) not in (1, 2):
            raise ValueError(f"SRUCell: custom_m must return U or (U, V), got {len(parts)} values")
        for i, (name, planes) in enumerate([("U", self.num_matrices), ("V", 2)][: len(parts)]):
            shape = (steps, batch, planes * self.output_size)
            # The module may have merged the time and batch axes.
            if tuple(parts[i].shape) not in (shape, (steps * batch, shape[2])):
                raise ValueError(
                    f"SRUCell: the {name} of custom_m must be (time, batch, {planes} * output_size)"
                    f" = {shape}, got {tuple(parts[i].shape)}"
                )
            parts[i] = parts[i].reshape(shape)
        return parts[0], parts[1] if len(parts) == 2 else None

    def _dropout_mask(self, batch: int, size: int, rate: float) -> Tensor:
        return self.bias.new_empty(batch, size).bernoulli_(1 - rate) / (1 - rate)

    def extra_repr(self) -> str:
        options = {
            "projection_size": self.projection_size,
            "dropout": self.dropout,
            "rnn_dropout": self.rnn_dropout,
            "bidirectional": self.bidirectional,
            "highway_bias": self.highway_bias,
            "use_tanh": self.activation == "tanh",
            "rescale": self.rescale,
            "v1": self.v1,
        }
        shown = [f"{name}={value}" for name, value in options.items() if value]
        shown += [] if self.has_skip_term else ["has_skip_term=False"]
        return ", ".join([str(self.input_size), str(self.hidden_size), *shown])


def run_checked(
    cell: SRUCell,
    given: Arguments,
    sequence: Tensor,
    c0: Tensor | None,
    pad: Tensor | None,
    *,
    one_step: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run a cell on a sequence and a mask that its `forward`, or the stack's, has checked.

    With `one_step`, `custom_m` gets its input without the time axis, as the user gave it.
    """
    given.check_parameter("the layer", bias := cell.bias)
    steps, batch, _ = sequence.shape
    if pad is not None and (torch.is_grad_enabled() or cell.custom_m is not None):
        sequence = zero_padding(sequence, pad)

    projected = sequence
    if cell.layer_norm is not None and not cell.normalize_after:
        projected = cell.layer_norm(projected)
    if cell.training and cell.rnn_dropout:
        projected = projected * cell._dropout_mask(batch, cell.input_size, cell.rnn_dropout)
    mask = None
    if cell.training and cell.dropout:
        mask = cell._dropout_mask(batch, cell.output_size, cell.dropout)
    u, v_step = cell._project(projected[0] if one_step else projected, steps, batch)
    if not cell.amp_recurrence_fp16 and under_autocast(given.device):
        u = cast(u, state_type(u.dtype))

    # When custom_m returns a V, the `sru` package reads weight_c in the order of V, which is
    # (direction, unit, forget | reset).
    v = cell.weight_c if v_step is None else cell.weight_c.view(-1, 2).T.flatten()
    skips_input = cell.has_skip_term and cell.num_matrices == 3
    h, c = run_sru(
        given.caller,
        cell.hidden_size,
        u,
        v,
        bias,
        c0,
        x=sequence if skips_input else None,
        projected_skip=cell.num_matrices == 4,
        scale=cell.scale_x if skips_input and cell.rescale else None,
        v_step=v_step,
        dropout_mask=mask,
        pad=pad,
        direction="both" if cell.bidirectional else "forward",
        activation="tanh" if cell.activation == "tanh" else "identity",
    )
    if cell.layer_norm is not None and cell.normalize_after:
        h = cell.layer_norm(h)
    return h, returned_state(c, sequence.dtype)
