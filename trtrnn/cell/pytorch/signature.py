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

    kind: Any
    """A pytree's spec. The commonest nestings have their type here instead, which is faster."""
    size: int
    absent: tuple[int, ...] = ()

    def nest(self, tensors: Iterable[Tensor]) -> Any:
        leaves: list[Tensor | None] = [*tensors]
        if isinstance(self.kind, type):
            return leaves[0] if self.kind is Tensor else self.kind(leaves)
        for index in self.absent:
            leaves.insert(index, None)
        return self.kind.unflatten(leaves[: self.size])

    def tensors_of(self, tree: Any) -> list[Tensor] | None:
        """Return the tensors of a tree that is nested in this way, and None for any other."""
        count = self.size - len(self.absent)
        try:
            leaves = pytree.tree_structure(self.nest([torch.empty(0)] * count)).flatten_up_to(tree)
            tensors = _checked_leaves(leaves, "the state")
        except (ValueError, TypeError):
            return None
        return tensors if _absent(leaves) == self.absent else None


_LONE, _ONLY_TENSORS = Structure(Tensor, 1), {Tensor}


def flatten(tree: Any, name: str) -> tuple[Sequence[Tensor], Structure]:
    """Return the tensors of a nesting, which errors call `name`, and its structure."""
    if isinstance(tree, Tensor):
        return [tree], _LONE
    if type(tree) in (tuple, list) and {*map(type, tree)} == _ONLY_TENSORS:
        return tree, Structure(type(tree), len(tree))
    leaves, spec = pytree.tree_flatten(tree)
    return _checked_leaves(leaves, name), Structure(spec, len(leaves), _absent(leaves))


def _checked_leaves(leaves: Sequence[Any], name: str) -> list[Tensor]:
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
