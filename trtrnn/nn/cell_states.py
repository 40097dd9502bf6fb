"""What a user's cell takes as its state, and how it returns the next one.

Pickles store the names of this module and its class, so they must not change.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtrnn.cell.pytorch.module_stack import restoring_module_stack
from trtrnn.ops.tracers import has_values

Cell = Callable[[Tensor, Any], Any]

# A cell that unpacks a pair would also unpack a lone tensor of two rows, and fail on three.
_TRIAL_BATCH = 3
_MISUSE = (TypeError, ValueError, AttributeError, IndexError, RuntimeError)


def cell_step(cell: Cell, state: Any, x: Tensor) -> tuple[Any, Tensor]:
    """Call a cell as `scan` calls a step."""
    result = cell(x, state)
    leaves, nesting = pytree.tree_leaves(result), pytree.tree_structure(state)
    if len(leaves) == nesting.num_leaves + 1:  # The cell returned (output, state).
        return nesting.unflatten(leaves[1:]), leaves[0]
    return nesting.unflatten(leaves) if len(leaves) == nesting.num_leaves else result, leaves[0]


@dataclass(frozen=True)
class ZeroState:
    shapes: tuple[tuple[int, ...], ...]
    """The sizes of each tensor after the batch."""
    container: Any
    """The kind of tuple that holds them, or None for a lone tensor."""

    def for_batch(self, x: Tensor, dtype: torch.dtype) -> Any:
        zeros = [x.new_zeros(x.shape[1], *shape, dtype=dtype) for shape in self.shapes]
        if self.container is None:
            return zeros[0]
        return getattr(self.container, "_make", self.container)(zeros)


@torch.no_grad()
def zero_state(cell: nn.Module, x: Tensor, hidden_size: int | None) -> ZeroState:
    """Find the shapes of a cell's state, by calling it on a frame like those of x."""
    frames = x.new_ones(1, _TRIAL_BATCH, *x.shape[2:])
    dtype = next(cell.parameters(), x).dtype
    causes: list[Exception] = []

    def called(state: Any) -> Any:
        try:
            with restoring_module_stack():
                return cell(frames[0], state)
        except _MISUSE as error:
            causes.append(error)
            return None

    default = called(None)
    for candidate in _candidates(default, hidden_size):
        if (result := called(candidate.for_batch(frames, dtype))) is None:
            continue
        # A cell that draws random numbers gets a better error from `scan`.
        if default is not None and _differ(result, default) and not _differ(called(None), default):
            raise ValueError(
                "Recurrent: without a state the cell does not start from zeros. Give it a method "
                "initial_state(batch), or pass hx."
            )
        return candidate
    raise ValueError(
        "Recurrent: the cell takes neither None nor zeros of hidden_size as its state. Give it a "
        f"method initial_state(batch), or pass hx. It raised: {causes[-1] if causes else None}"
    )


def _candidates(result: Any, hidden_size: int | None) -> Iterator[ZeroState]:
    """Yield the states that a cell may take, given what it returned for None, if anything."""
    for state in (result, result[-1] if isinstance(result, tuple) else None):
        if isinstance(state, Tensor):
            yield ZeroState((tuple(state.shape[1:]),), None)
        elif isinstance(state, tuple | list) and all(isinstance(part, Tensor) for part in state):
            yield ZeroState(tuple(tuple(part.shape[1:]) for part in state), type(state))
    if hidden_size:
        yield ZeroState(((hidden_size,),), None)
        yield ZeroState(((hidden_size,),) * 2, tuple)


def _differ(first: Any, second: Any) -> bool:
    pairs = zip(pytree.tree_leaves(first), pytree.tree_leaves(second), strict=True)
    return any(has_values(a) and not a.allclose(b, 1e-3, 1e-5, True) for a, b in pairs)
