"""What a trace needs to know about a call of `scan`. The length and the batch are no part of it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


class Leaf(NamedTuple):
    """A tensor of a state, an input or an output."""

    shape: tuple[int, ...]
    """The sizes after the batch."""
    dtype: torch.dtype
    requires_grad: bool = False


class Structure(NamedTuple):
    """How tensors are nested. A leaf of the nesting may also be None."""

    spec: Any
    """This is None for a lone tensor, which is common enough to spare it the slower way."""
    absent: tuple[int, ...] = ()

    def nest(self, tensors: Iterable[Tensor]) -> Any:
        leaves: list[Tensor | None] = [*tensors]
        if self.spec is None:
            return leaves[0]
        for index in self.absent:
            leaves.insert(index, None)
        return self.spec.unflatten(leaves[: self.spec.num_leaves])


_LONE = Structure(None)


def flatten(tree: Any, name: str) -> tuple[list[Tensor], Structure]:
    """Return the tensors of a nesting, which errors call `name`, and its structure."""
    if isinstance(tree, Tensor):
        return [tree], _LONE
    leaves, spec = pytree.tree_flatten(tree)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if len(tensors) == len(leaves):
        return tensors, Structure(spec)
    return checked_leaves(leaves, name), Structure(spec, _absent(leaves))


def checked_leaves(leaves: Sequence[Any], name: str) -> list[Tensor]:
    for leaf in leaves:
        if leaf is not None and not isinstance(leaf, Tensor):
            raise TypeError(
                f"scan: {name} must be a tensor, or tuples, lists and dicts of tensors, got "
                f"{type(leaf).__name__}"
            )
    return [leaf for leaf in leaves if leaf is not None]


def _absent(leaves: Sequence[Any]) -> tuple[int, ...]:
    return tuple(i for i, leaf in enumerate(leaves) if leaf is None)


class Signature(NamedTuple):
    sequences: tuple[Leaf, ...]
    states: tuple[Leaf, ...]
    sequence_structure: Structure
    state_structure: Structure
    has_padding: bool
    has_resets: bool
    training: bool
    autocast: torch.dtype | None
    device: torch.device
    exporting: bool
    batch_symbol: Any = None
    """What stands for the batch in the symbolic sizes of a compiler or an exporter."""
