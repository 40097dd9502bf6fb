"""Following which of some tensors each result of a call is computed from.

Comparing results would not do, since a state may matter only now and then, as a neuron's does
when it fires.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class Influence(TorchDispatchMode):
    """Hands the labels of each operation's arguments on to its results, while it is entered."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Labels go by storage, so that views share them.
        self._labels: dict[torch.UntypedStorage, set[str]] = defaultdict(set)
        self.on_python: set[str] = set()
        """The labels of the numbers that the model has taken out of tensors."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def label(self, tensors: Iterable[Tensor], labels: Iterable[str]) -> None:
        for tensor in tensors:
            self._labels[tensor.untyped_storage()].update(labels)

    def labels(self, tensors: Iterable[Tensor]) -> set[str]:
        return {label for t in tensors for label in self._labels.get(t.untyped_storage(), ())}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0]
        takes_only_a_shape = name.startswith("new_") or name.endswith("_like")
        if not takes_only_a_shape and (labels := self.labels(_tensors((args, kwargs)))):
            self.label(results := _tensors(result), labels)
            self.on_python |= set() if results else labels
        return result


def _tensors(tree: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(tree)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
