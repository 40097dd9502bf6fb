"""What the references of the column recurrences share: directions, padding and the time loop."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

Direction = Literal["forward", "reverse", "both"]
DIRECTIONS = {"forward": 0, "reverse": 1, "both": 2}
Activation = Literal["identity", "tanh", "relu"]
ACTIVATIONS = {"identity": 0, "tanh": 1, "relu": 2}

Step = Callable[..., tuple[Tensor, Tensor]]


def sequence_axes(batch_first: bool) -> str:
    return "batch, time" if batch_first else "time, batch"


def walk(
    step: Step,
    initial: Tensor | None,
    sequences: Sequence[Tensor],
    pad: Tensor | None,
    direction: int,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run `output, state = step(state, *sequences at t)` over (time, batch, width) tensors."""
    if batch_first:
        outputs, state = walk(step, initial, [x.transpose(0, 1) for x in sequences], pad, direction)
        return outputs.transpose(0, 1), state
    steps, batch, width = sequences[0].shape
    state = sequences[0].new_zeros(batch, width) + (0 if initial is None else initial)
    reverse_from = {0: width, 1: 0, 2: width // 2}[direction]

    def flip_reverse_columns(x: Tensor) -> Tensor:
        return torch.cat([x[..., :reverse_from], x[..., reverse_from:].flip(0)], dim=-1)

    padded = state.new_zeros((), dtype=torch.bool) if pad is None else pad.bool()[..., None]
    padded = flip_reverse_columns(padded.expand(steps, batch, width))
    # Zeroed first, since NaN would pass through the gradient of a later `where`.
    sequences = [flip_reverse_columns(x).masked_fill(padded, 0) for x in sequences]
    results = []
    for skip, *inputs in zip(padded, *sequences, strict=True):
        output, updated = step(state, *inputs)
        state = torch.where(skip, state, updated)
        results.append(output.masked_fill(skip, 0))
    return flip_reverse_columns(torch.stack(results) if results else sequences[0]), state
