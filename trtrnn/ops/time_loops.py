"""The loops over time that the references share, with their directions and padding."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trtrnn.ops.arguments import DIRECTIONS, state_type


def column_loop(
    step: Callable[..., tuple[Tensor, Tensor]],
    initial: Tensor | None,
    sequences: Sequence[Tensor],
    pad: Tensor | None,
    direction: int,
    batch_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """Run a cell whose units are independent, and return all its outputs and the final state.

    Each step is `output, state = step(state, *sequences at t)`. The sequences are (time, batch,
    width). With the direction "both", the second half of the width runs in reverse.
    """
    if batch_first:
        outputs, state = column_loop(
            step, initial, [x.transpose(0, 1) for x in sequences], pad, direction
        )
        return outputs.transpose(0, 1), state
    steps, batch, width = sequences[0].shape
    state = sequences[0].new_zeros(batch, width) + (0 if initial is None else initial)
    reverse_from = {0: width, 1: 0, 2: width // 2}[direction]

    def flip_reverse_columns(x: Tensor) -> Tensor:
        return torch.cat([x[..., :reverse_from], x[..., reverse_from:].flip(0)], dim=-1)

    padded = state.new_zeros((), dtype=torch.bool) if pad is None else pad.bool()[..., None]
    padded = flip_reverse_columns(padded.expand(steps, batch, width))
    # Padding is zeroed first, since a NaN there would pass through the gradient of `where`.
    sequences = [flip_reverse_columns(x).masked_fill(padded, 0) for x in sequences]
    results = []
    for skip, *inputs in zip(padded, *sequences, strict=True):
        output, updated = step(state, *inputs)
        state = torch.where(skip, state, updated)
        results.append(output.masked_fill(skip, 0))
    return flip_reverse_columns(torch.stack(results) if results else sequences[0]), state


def dense_loop(
    step: Callable[..., Sequence[Tensor]],
    gates: Tensor,
    parameters: Sequence[Tensor | None],
    states: Sequence[tuple[Tensor | None, int]],
    pad: Tensor | None,
    direction: int,
) -> tuple[Tensor, ...]:
    """Run a cell that multiplies h by a matrix, and return all h and then the final states.

    Each step is `states = step(gates at t, *states, *one direction's parameters)`, and h is the
    first state. `states` pairs each initial state with its size. Absent parameters and states
    are zero.
    """
    steps, batch, _ = gates.shape
    dtype, directions = state_type(gates.dtype), 2 if direction == DIRECTIONS["both"] else 1
    padded = (
        gates.new_zeros(steps, batch, 1, dtype=torch.bool) if pad is None else pad.bool()[..., None]
    )
    outputs, finals = [], []
    for d, part in enumerate(gates.to(dtype).masked_fill(padded, 0).chunk(directions, 2)):
        zero = part.new_zeros(part.shape[2])
        weights = [zero if p is None else p.to(dtype).chunk(directions)[d] for p in parameters]
        current = [part.new_zeros(batch, size) + (0 if s is None else s[d]) for s, size in states]
        # An extra, empty entry keeps y in the autograd graph when there are no steps.
        ys = [part[:0, :, : states[0][1]]] * (steps + 1)
        reverse = d == 1 or direction == DIRECTIONS["reverse"]
        for t in reversed(range(steps)) if reverse else range(steps):
            updated = step(part[t], *current, *weights)
            ys[t] = updated[0].masked_fill(padded[t], 0)[None]
            current = [
                torch.where(padded[t], old, new) for old, new in zip(current, updated, strict=True)
            ]
        outputs.append(torch.cat(ys))
        finals.append(current)
    return torch.cat(outputs, 2).to(gates.dtype), *map(torch.stack, zip(*finals, strict=True))
