"""The forward pass of LSTM, GRU and RNN, and that of their cells."""

import functools
import importlib
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from trtrnn.nn.frames import train_cell, train_layers
from trtrnn.nn.handover import (
    hands_over,
    run_cell_in_torch,
    run_layers_in_torch,
    run_padded_in_torch,
)
from trtrnn.nn.padding import traced_lengths, zero_padding
from trtrnn.nn.recorded import recorded_cell, recorded_layers
from trtrnn.nn.resets import checked_resets, layer_with_resets
from trtrnn.nn.states import reorder_states, result_types, returned_state, state_depth
from trtrnn.ops.arguments import Arguments, cast, check_rank
from trtrnn.ops.lengths import Lengths, checked_lengths, padding_mask

# This runs one layer: (x, weight_ih, weight_hh, bias_ih, bias_hh, *states, ...) -> (y, *states).
Layer = Callable[..., Sequence[Tensor]]


def allow_compiling() -> None:
    """Let torch.compile trace torch.nn's recurrent layers. By default it refuses even ours."""
    config = importlib.import_module("torch._dynamo").config
    # An assignment holds for this thread only, and a layer may be compiled on any other.
    config.allow_rnn = config._config["allow_rnn"].default = True


def run_layers(
    module: nn.RNNBase,
    op: Layer,
    input: Tensor | PackedSequence,
    hx: Any,
    lengths: Lengths | None,
    resets: Tensor | None = None,
) -> tuple[Any, Any]:
    """Check a call of an LSTM, GRU or RNN, and return the output and state as torch.nn does."""
    if (
        lengths is None
        and resets is None
        and (result := recorded_layers(module, input, hx) or train_layers(module, input, hx))
    ):
        return result
    name = type(module).__name__
    if not isinstance(input, PackedSequence):
        given = Arguments(name, "input", input)
        if (rank := input.dim()) == 2:
            states = _checked_states(
                given, module, hx, (state_depth(module),), "layers * directions"
            )
            x, states = input[:, None], [state[:, None] for state in states]
            if resets is not None:
                resets = given.mask("resets", resets, "time", input.shape[:1])[:, None]
            y, finals = _run_padded(given, module, op, x, states, lengths, resets)
            types = result_types(module, input, hx)
            return cast(y[:, 0], types[0]), _as_hx([final[:, 0] for final in finals], types)
        if rank != 3:
            leading = "batch, time" if module.batch_first else "time, batch"
            check_rank(name, "input", input, 3, f"{leading}, input_size")
        x = input.transpose(0, 1) if module.batch_first else input
        states = _checked_states(
            given, module, hx, (state_depth(module), x.shape[1]), "layers * directions, batch"
        )
        if resets is not None:
            resets = checked_resets(name, resets, x, module.batch_first)
        y, finals = _run_padded(given, module, op, x, states, lengths, resets)
        types = result_types(module, input, hx)
        y = cast(y, types[0])
        return y.transpose(0, 1) if module.batch_first else y, _as_hx(finals, types)

    if resets is not None:
        raise ValueError(f"{name}: resets needs a padded batch and lengths, not a PackedSequence")
    if lengths is not None:
        raise ValueError(f"{name}: lengths must be None with a PackedSequence, which has its own")
    if torch.compiler.is_dynamo_compiling() and traced_lengths(input) is None:
        # Unpacking breaks the graph anyway, and torch 2.11 fails unless compiling is disabled.
        y, final = torch.compiler.disable(run_layers)(module, op, input, hx, lengths)
        return y, final
    return _run_packed(module, op, input, hx)


def run_cell(cell: nn.RNNCellBase, op: Layer, input: Tensor, hx: Any) -> Any:
    """Check a call of a cell, and return the next state as torch.nn does."""
    if (result := recorded_cell(cell, input, hx)) is not None:
        return result
    if (result := train_cell(cell, input, hx)) is not None:
        return result
    given = Arguments(type(cell).__name__, "input", input)
    if input.dim() != 1:
        check_rank(given.caller, "input", input, 2, "batch, input_size")
    leading, axes = tuple(input.shape[:-1]), "batch, " * (input.dim() - 1)
    given.check_shape("input", input.shape, f"{axes}input_size", (*leading, cell.input_size))
    weight_hh = cell.weight_hh
    given.check_parameter("the cell", weight_hh)
    new_axes = (None,) * (3 - input.dim())
    x = input[new_axes]
    states = [
        state[new_axes] for state in _checked_states(given, cell, hx, leading, axes.rstrip(", "))
    ]
    if hands_over(cell, x, states, 1, x.shape[1]):
        finals = run_cell_in_torch(cell, x, states)
    else:
        _, *finals = op(x, cell.weight_ih, weight_hh, cell.bias_ih, cell.bias_hh, *states)
    # These are copies because truncated backpropagation detaches in place, which a view refuses.
    copies = [final[(0,) * len(new_axes)].clone() for final in finals]
    return _as_hx(copies, result_types(cell, input, hx))


def _checked_states(
    given: Arguments,
    module: nn.RNNBase | nn.RNNCellBase,
    hx: Any,
    leading: tuple[int, ...],
    axes: str,
) -> list[Tensor]:
    """Return the initial states as a list, which is empty if `hx` is None.

    `leading` holds the sizes of all but their last axis, and `axes` names those.
    """
    if hx is None:
        return []
    axes = f"{axes}, size" if axes else "size"
    if not isinstance(module, nn.LSTM | nn.LSTMCell):
        return [given.state("hx", hx, axes, (*leading, module.hidden_size))]
    if not isinstance(hx, tuple | list) or len(hx) != 2:
        raise TypeError(f"{given.caller}: hx must be a pair (h, c), got {type(hx).__name__}")
    sizes = (getattr(module, "proj_size", 0) or module.hidden_size, module.hidden_size)
    return [given.state(f"hx[{i}]", hx[i], axes, (*leading, sizes[i])) for i in range(2)]


def _as_hx(finals: Sequence[Tensor], types: Sequence[torch.dtype]) -> Tensor | tuple[Tensor, ...]:
    """Return the final states in torch.nn's form: a pair for an LSTM, and otherwise a tensor."""
    states = [returned_state(final, types[i]) for i, final in enumerate(finals)]
    return states[0] if len(states) == 1 else tuple(states)


def _check_input_size(given: Arguments, module: nn.RNNBase, x: Tensor) -> None:
    if x.shape[-1] != module.input_size:
        raise ValueError(
            f"{given.caller}: the last axis of input must be input_size = {module.input_size}, "
            f"got {x.shape[-1]}"
        )


def _run_padded(
    given: Arguments,
    module: nn.RNNBase,
    op: Layer,
    x: Tensor,
    states: Sequence[Tensor],
    lengths: Lengths | None,
    resets: Tensor | None,
) -> tuple[Tensor, Sequence[Tensor]]:
    """Run the layers on an input of shape (time, batch, size), on our kernels or PyTorch's."""
    _check_input_size(given, module, x)
    steps, batch, _ = x.shape
    if lengths is not None:
        lengths = checked_lengths(given.caller, lengths, steps, batch)
    if resets is not None:
        op = functools.partial(layer_with_resets, module, resets)
    elif hands_over(module, x, states, steps, batch, lengths):
        given.check_parameter("the layer", typing.cast(Tensor, module.weight_ih_l0))
        return run_padded_in_torch(module, x, states, lengths)
    return _run_on_kernels(given, module, op, x, states, lengths)


def _run_packed(
    module: nn.RNNBase, op: Layer, input: PackedSequence, hx: Any
) -> tuple[PackedSequence, Any]:
    """Run a PackedSequence. The rows stay sorted, so that the output packs as the input did."""
    data, sizes, traced = input.data, input.batch_sizes, traced_lengths(input)
    given = Arguments(type(module).__name__, "input", data)
    check_rank(given.caller, "input", data, 2, "sum of lengths, input_size")
    _check_input_size(given, module, data)
    data = data if traced is None else traced.padded(data)
    steps, batch = (len(sizes), int(sizes[0])) if traced is None else data.shape[:2]
    unsorted = _checked_states(
        given, module, hx, (state_depth(module), batch), "layers * directions, batch"
    )
    states = reorder_states(unsorted, input.sorted_indices)
    if traced is not None:
        lengths = checked_lengths(given.caller, traced.lengths, steps, batch)
        y, finals = _run_on_kernels(given, module, op, data, states, lengths)
        y = traced.flattened(y)
    elif hands_over(module, data, states, steps, batch):
        given.check_parameter("the layer", typing.cast(Tensor, module.weight_ih_l0))
        y, finals = run_layers_in_torch(module, data, sizes, states)
    else:
        x, lengths = pad_packed_sequence(PackedSequence(data, sizes))
        y, finals = _run_on_kernels(given, module, op, x, states, lengths)
        y = pack_padded_sequence(y, lengths).data
    types = result_types(module, data, hx, packed=True)
    packed = PackedSequence(cast(y, types[0]), sizes, input.sorted_indices, input.unsorted_indices)
    return packed, _as_hx(reorder_states(finals, input.unsorted_indices), types)


def _run_on_kernels(
    given: Arguments,
    module: nn.RNNBase,
    op: Layer,
    x: Tensor,
    states: Sequence[Tensor],
    lengths: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    pad = None
    if lengths is not None:
        pad = padding_mask(lengths, x.shape[0], x.device)
        x = zero_padding(x, pad)

    directions = 2 if module.bidirectional else 1
    finals = []
    for layer in range(module.num_layers):
        if layer > 0 and module.training and module.dropout:
            x = nn.functional.dropout(x, module.dropout)
        weight_ih = _parameter(module, "weight_ih", layer)
        weight_hh = _parameter(module, "weight_hh", layer)
        given.check_parameter("the layer", weight_ih)
        biases = [
            _parameter(module, name, layer) if module.bias else None
            for name in ("bias_ih", "bias_hh")
        ]
        options = {"weight_hr": _parameter(module, "weight_hr", layer)} if module.proj_size else {}
        initial = (
            states
            if module.num_layers == 1
            else [s[layer * directions : (layer + 1) * directions] for s in states]
        )
        x, *final = op(
            x,
            weight_ih,
            weight_hh,
            *biases,
            *initial,
            pad=pad,
            direction="both" if module.bidirectional else "forward",
            **options,
        )
        finals.append(final)
    if len(finals) == 1:
        return x, finals[0]
    return x, [torch.cat(parts) for parts in zip(*finals, strict=True)]


def _parameter(module: nn.RNNBase, name: str, layer: int) -> Tensor:
    """Return a layer's parameter, with that of the reverse direction after it if there is one.

    It is looked up at each call, so that weight drop, pruning and parametrizations take effect.
    """
    forward: Tensor = getattr(module, f"{name}_l{layer}")
    if not module.bidirectional:
        return forward
    return torch.cat([forward, getattr(module, f"{name}_l{layer}_reverse")])
