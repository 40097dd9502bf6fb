"""A cell, or one frame of a layer, inside a loop that is being lifted.

The recording sees no native call, so these use PyTorch's cell functions, which it knows. Each
function here returns None for a call that it does not serve.
"""

from typing import Any

import torch
from torch import Tensor, nn

from trtrnn.loops.recording import active_recording
from trtrnn.nn.frames import CELLS, kind_of


def recorded_cell(cell: nn.RNNCellBase, x: Any, hx: Any) -> Any:
    if not (_is_recorded() and kind_of(cell)):
        return None
    bases = nn.LSTMCell, nn.GRUCell, nn.RNNCell
    return next(base for base in bases if isinstance(cell, base)).forward(cell, x, hx)  # type: ignore[arg-type]


def recorded_layers(module: nn.RNNBase, x: Any, hx: Any) -> tuple[Tensor, Any] | None:
    if not (_is_recorded() and (kind := kind_of(module))) or module.bidirectional:
        return None
    time_axis = int(module.batch_first)
    if module.proj_size or not isinstance(x, Tensor) or x.dim() != 3 or x.shape[time_axis] != 1:
        return None
    h, is_lstm, finals = x.squeeze(time_axis), kind == "lstm", list[Any]()
    if hx is None:
        zeros = x.new_zeros(module.num_layers, h.shape[0], module.hidden_size)
        hx = (zeros, zeros) if is_lstm else zeros
    for layer, names in enumerate(module._all_weights):
        if layer:
            h = nn.functional.dropout(h, module.dropout, module.training)
        state = (hx[0][layer], hx[1][layer]) if is_lstm else hx[layer]
        finals.append(CELLS[kind][0](h, state, *(getattr(module, name) for name in names)))
        h = finals[-1][0] if is_lstm else finals[-1]
    last = tuple(map(torch.stack, zip(*finals, strict=True))) if is_lstm else torch.stack(finals)
    return h.unsqueeze(time_axis), last


def _is_recorded() -> bool:
    return not torch.compiler.is_dynamo_compiling() and active_recording() is not None
