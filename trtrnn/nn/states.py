"""The shapes, order and types of the states that layers take and return."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trtrnn.ops.arguments import cast
from trtrnn.ops.onnx_nodes import exporting_to_onnx


def state_depth(module: nn.RNNBase) -> int:
    """Return the size of a state's first axis, which is layers * directions."""
    return module.num_layers * (2 if module.bidirectional else 1)


def reorder_states(states: Sequence[Tensor], order: Tensor | None) -> Sequence[Tensor]:
    """Permute the batch of each state by a PackedSequence's indices, if it has any."""
    return states if order is None else [state.index_select(1, order) for state in states]


def returned_state(state: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a final state to the input's type, which is what torch.nn and `sru` return.

    An exported graph keeps it in float32, so that a stream does not round it between chunks.
    """
    return state if exporting_to_onnx() else cast(state, dtype)
