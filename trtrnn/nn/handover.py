"""Handing a call to PyTorch's own kernels, where ours would take the GPU's stepwise schedule.

That schedule has not been measured to beat cuDNN, and a converted model must not get slower.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from trtrnn.nn.states import reorder_states, state_depth
from trtrnn.ops.arguments import DIRECTIONS
from trtrnn.ops.dispatch import has_kernels
from trtrnn.ops.launcher import gpu_schedule, runs_on_gpu
from trtrnn.ops.schedules import record
from trtrnn.ops.tracers import is_traced

Module = nn.RNNBase | nn.RNNCellBase


def hands_over(
    module: Module,
    x: Tensor,
    states: Sequence[Tensor],
    steps: int,
    batch: int,
    lengths: Tensor | None = None,
) -> bool:
    """Return whether PyTorch should run this call, and warn if our schedule would be stepwise."""
    # A traced graph has symbolic sizes, so its schedule is not known until it runs.
    if not runs_on_gpu(x) or is_traced() or not has_kernels((x,)) or not x.numel():
        return False
    node, schedule = _schedule(module, x, steps, batch)
    if schedule != "stepwise" or not has_kernels((x, *states, *module.parameters())):
        return False
    layer = f"{type(module).__name__}({module.extra_repr()})"
    if obstacle := _obstacle(module, x, lengths):
        warnings.warn(
            f"{layer} takes trtrnn's stepwise schedule on this GPU, which launches a kernel for "
            f"each step. PyTorch's own kernels cannot take over, since {obstacle}.",
            stacklevel=1,
        )
        return False
    warnings.warn(
        f"{layer} runs on PyTorch's own kernels, since trtrnn has only its stepwise schedule for "
        "this layer, type and GPU.",
        stacklevel=1,
    )
    record(node, "torch")
    return True


def run_padded_in_torch(
    module: nn.RNNBase, x: Tensor, states: Sequence[Tensor], lengths: Tensor | None
) -> tuple[Tensor, Sequence[Tensor]]:
    """Run an input of shape (time, batch, size), packing it first if it has lengths."""
    if lengths is None:
        return run_layers_in_torch(module, x, None, states)
    packed: Any = pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
    data, sizes, order, inverse = packed
    y, finals = run_layers_in_torch(module, data, sizes, reorder_states(states, order))
    y = pad_packed_sequence(PackedSequence(y, sizes, order, inverse), total_length=len(x))[0]
    return y, reorder_states(finals, inverse)


def run_layers_in_torch(
    module: nn.RNNBase, x: Tensor, batch_sizes: Tensor | None, states: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """Make the call that torch.nn's forward makes. With `batch_sizes`, x is packed data."""
    batch = x.shape[1] if batch_sizes is None else int(batch_sizes[0])
    arguments = (
        _hx(_initial(module, x, states, (state_depth(module), batch))),
        [getattr(module, name) for name in module._flat_weights_names],
        module.bias,
        module.num_layers,
        module.dropout if module.training else 0.0,
        # Our layers have gradients in eval mode too, but cuDNN needs this flag for them.
        module.training or torch.is_grad_enabled(),
        module.bidirectional,
    )
    function = getattr(torch, _function_name(module))
    y, *finals = (
        function(x, *arguments, False)
        if batch_sizes is None
        else function(x, batch_sizes, *arguments)
    )
    return y.to(_computed_type(x)), finals


def run_cell_in_torch(cell: nn.RNNCellBase, x: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
    """Run one step. The input and all states, given or returned, are (1, batch, size)."""
    hx = _hx([state[0] for state in _initial(cell, x, states, x.shape[:2])])
    function = getattr(torch, f"{_function_name(cell)}_cell")
    finals = function(x[0], hx, cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh)
    return [final[None] for final in (finals if isinstance(finals, tuple) else [finals])]


def _schedule(module: Module, x: Tensor, steps: int, batch: int) -> tuple[str, str]:
    """Return the node of the module's layers, and their schedule, which is the same for all."""
    hidden, projection = module.hidden_size, getattr(module, "proj_size", 0)
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        node, gates, option = "LstmRecurrence", 4, projection
    elif isinstance(module, nn.GRU | nn.GRUCell):
        node, gates, option = "GruRecurrence", 3, int(bool(module.linear_before_reset))
    else:
        node, gates, option = "ElmanRecurrence", 1, 0  # The activation never changes the schedule.
    both = getattr(module, "bidirectional", False)
    directions = 2 if both else 1
    size = directions * gates * hidden
    shapes = [("gates", (steps, batch, size)), ("weight_hh", (size, projection or hidden))]
    if projection:
        shapes.append(("weight_hr", (directions * projection, hidden)))
    attributes = (hidden, DIRECTIONS["both" if both else "forward"], option)
    return node, gpu_schedule(node, attributes, tuple(shapes), _computed_type(x), x.device)


def _obstacle(module: Module, x: Tensor, lengths: Tensor | None) -> str | None:
    """Return why PyTorch's kernels cannot run this call, or None if they can."""
    if not getattr(module, "linear_before_reset", True):
        return "they lack linear_before_reset=False"
    if (nonlinearity := getattr(module, "nonlinearity", "tanh")) not in ("tanh", "relu"):
        return f"they lack the nonlinearity {nonlinearity!r}"
    if isinstance(module, nn.RNNBase) and not torch.backends.cudnn.enabled:
        return "cuDNN is disabled"
    if lengths is not None and x.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph cannot pack a sequence by its lengths"
    if lengths is not None and not lengths.all():
        return "they refuse a length of 0"
    return None


def _computed_type(x: Tensor) -> torch.dtype:
    """Return the type that the input product will have, which autocast may narrow."""
    kind = x.device.type
    casts = torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if casts else x.dtype


def _function_name(module: Module) -> str:
    if isinstance(module, nn.RNN | nn.RNNCell):
        return f"rnn_{module.nonlinearity}"
    return "lstm" if isinstance(module, nn.LSTM | nn.LSTMCell) else "gru"


def _initial(
    module: Module, x: Tensor, states: Sequence[Tensor], leading: Sequence[int]
) -> list[Tensor]:
    """Return the states as PyTorch needs them: present, contiguous and of the input's type."""
    if states:
        return [state.to(x.dtype).contiguous() for state in states]
    sizes = [getattr(module, "proj_size", 0) or module.hidden_size]
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        sizes.append(module.hidden_size)
    return [x.new_zeros(*leading, size) for size in sizes]


def _hx(states: Sequence[Tensor]) -> Any:
    return states if len(states) == 2 else states[0]
