"""Training on a single frame on the CPU, with PyTorch's own cell functions.

There the Python of a custom autograd function takes longer than the kernels save. Each function
here returns None for a call that it does not serve, which includes every call with a wrong
argument, so that the usual path reports it. The checks are few and inline, because at one frame
they show in the time.
"""

from typing import Any

import torch
from torch import Tensor, nn

from trtrnn.ops.dispatch import is_unobserved
from trtrnn.ops.launcher import runs_on_gpu
from trtrnn.ops.schedules import OPEN_RECORDS, record

# For each kind of cell, this has PyTorch's function and the node that it stands in for.
CELLS: dict[str, tuple[Any, str]] = {
    "lstm": (torch.lstm_cell, "LstmRecurrence"),
    "gru": (torch.gru_cell, "GruRecurrence"),
    "tanh": (torch.rnn_tanh_cell, "ElmanRecurrence"),
    "relu": (torch.rnn_relu_cell, "ElmanRecurrence"),
}
_GATES = {"lstm": 4, "gru": 3}


def train_cell(cell: nn.RNNCellBase, x: Any, hx: Any) -> Any:
    """Return the next state of a batch, or None."""
    if not _is_plain_training(x, 2) or x.shape[1] != cell.input_size:
        return None
    weights = cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh
    kind, shape = kind_of(cell), (x.shape[0], cell.hidden_size)
    if kind is None or (states := _states(kind, x, hx, shape, weights[0])) is None:
        return None
    if not _fit(kind, weights, x.dtype, x.shape[1], cell.hidden_size):
        return None
    state = _step(kind, x, states, weights)
    return state if kind in _GATES else state.clone()  # `train_layers` says why.


def train_layers(module: nn.RNNBase, x: Any, hx: Any) -> tuple[Tensor, Any] | None:
    """Return the output and the state for a batch of one step, or None."""
    if not _is_plain_training(x, 3) or module.bidirectional or module.proj_size:
        return None
    time_axis, layers = int(module.batch_first), module.num_layers
    if x.shape[time_axis] != 1 or x.shape[2] != module.input_size:
        return None
    weights = [[getattr(module, name) for name in names] for names in module._all_weights]
    kind, shape = kind_of(module), (layers, x.shape[1 - time_axis], module.hidden_size)
    if kind is None or (states := _states(kind, x, hx, shape, weights[0][0])) is None:
        return None
    for index, parameters in enumerate(weights):
        if not _fit(kind, parameters, x.dtype, shape[2] if index else x.shape[2], shape[2]):
            return None
    by_layer = zip(*[(s.squeeze(0),) if layers == 1 else s.unbind() for s in states], strict=True)
    h = x.squeeze(time_axis)
    finals: list[Any] = []
    for initial, parameters in zip(by_layer, weights, strict=True):
        if finals and module.training and module.dropout:
            h = nn.functional.dropout(h, module.dropout)
        finals.append(final := _step(kind, h, initial, parameters))
        h = final[0] if kind == "lstm" else final
    state = (
        tuple(map(torch.stack, zip(*finals, strict=True)))
        if kind == "lstm"
        else torch.stack(finals)
    )
    # The caller must be free to change the output in place, and to detach it, which no view allows.
    # The gradient of Elman's activation needs its result, so that is copied.
    return h.unsqueeze_(time_axis) if kind in _GATES else torch.stack([h], time_axis), state


def _is_plain_training(x: Any, rank: int) -> bool:
    """Tell this first, so that a tracer never sees a comparison of a symbolic size."""
    return (
        torch.is_grad_enabled()
        and is_unobserved((x,))
        and x is not None
        and x.dim() == rank
        and x.is_cpu
        # In 16 bits PyTorch would round the states, which ours keep in float32.
        and x.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
        and not runs_on_gpu(x)
    )


def kind_of(module: Any) -> str | None:
    """Return the key of the module's cell, or None if PyTorch lacks it."""
    if isinstance(module, (nn.GRU, nn.GRUCell)):
        return "gru" if getattr(module, "linear_before_reset", True) else None
    if isinstance(module, (nn.LSTM, nn.LSTMCell)):
        return "lstm"
    return str(module.nonlinearity) if module.nonlinearity in ("tanh", "relu") else None


def _states(kind: str, x: Tensor, hx: Any, shape: tuple[int, ...], weight: Tensor) -> Any:
    """Return the initial states, or None unless they suit x and a gradient is needed."""
    if not (weight.requires_grad or x.requires_grad):
        return None
    count = 2 if kind == "lstm" else 1
    if hx is None:
        return (x.new_zeros(shape),) * count
    states = (hx,) if count == 1 else hx
    if type(states) not in (tuple, list) or len(states) != count:
        return None
    for state in states:
        if (
            type(state) is not Tensor
            or state.shape != shape
            or state.dtype != x.dtype
            or not state.is_cpu
        ):
            return None
    return states


def _fit(kind: str, weights: Any, dtype: torch.dtype, input_size: int, hidden: int) -> bool:
    """Return whether the weights suit the input. PyTorch would broadcast a short bias."""
    rows = hidden * _GATES.get(kind, 1)
    shapes = (rows, input_size), (rows, hidden), (rows,), (rows,)
    for weight, shape in zip(weights, shapes, strict=False):
        if weight is not None and not (
            weight.shape == shape and weight.dtype is dtype and weight.is_cpu
        ):
            return False
    return True


def _step(kind: str, x: Tensor, states: Any, weights: Any) -> Any:
    function, node = CELLS[kind]
    if OPEN_RECORDS:
        record(node, "torch")
    return function(x, states if kind == "lstm" else states[0], *weights)
