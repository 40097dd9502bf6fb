"""The shapes, order and types of the states that layers take and return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trtrnn.ops.arguments import cast, under_autocast
from trtrnn.ops.onnx_nodes import exporting_to_onnx


def state_depth(module: nn.RNNBase) -> int:
    """Return the size of a state's first axis, which is layers * directions."""
    return module.num_layers * (2 if module.bidirectional else 1)


def reorder_states(states: Sequence[Tensor], order: Tensor | None) -> Sequence[Tensor]:
    """Permute the batch of each state by a PackedSequence's indices, if it has any."""
    return states if order is None else [state.index_select(1, order) for state in states]


def result_types(
    module: nn.RNNBase | nn.RNNCellBase, x: Tensor, hx: Any, *, packed: bool = False
) -> tuple[torch.dtype, torch.dtype]:
    """Return the type that torch.nn gives the output and h, and the type that it gives c."""
    if not under_autocast(device := x.device) or x.dtype == torch.float64:
        return x.dtype, x.dtype
    narrow, projects = torch.get_autocast_dtype(device.type), getattr(module, "proj_size", 0) > 0
    takes_onednn = (
        isinstance(module, nn.LSTM)
        and not (packed or projects)
        and x.dtype == torch.float32
        and _uses_onednn()
    )
    if device.type != "cpu" or takes_onednn or isinstance(module, nn.RNN | nn.RNNCell):
        return narrow, narrow
    # Here autocast narrows only the products, and mixing the old state into them widens the result.
    mixed = x if hx is None else hx if isinstance(hx, Tensor) else hx[1]
    wide = torch.promote_types(narrow, mixed.dtype)
    return narrow if projects else wide, wide


def _uses_onednn() -> bool:
    return torch._C._has_mkldnn and torch._C._get_mkldnn_enabled()


# Dynamo must call this function instead of tracing it. See the same mark in `ops.shape_rules`.
_uses_onednn._dynamo_marked_constant = True  # type: ignore[attr-defined]


def returned_state(state: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a final state to the type in which torch.nn or `sru` returns it.

    An exported graph keeps it in float32, so that a stream does not round it between chunks.
    """
    return state if exporting_to_onnx() else cast(state, dtype)
