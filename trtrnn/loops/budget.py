"""Keeping a model from compiling new steps faster than running them can pay for."""

import collections
from collections.abc import Hashable

import torch

from trtrnn.loops.report import Unliftable

# Modes, types and gradients give a loop a few programs, which are compiled at once.
_FREE = 8
# Any other is compiled once it has been wanted this often. Python has then taken about as long.
_CALLS = 16
_REMEMBERED = 4096


class Budget:
    def __init__(self) -> None:
        self._compiled = 0
        self._wanted: collections.Counter[Hashable] = collections.Counter()

    def charge(self, step: Hashable) -> None:
        """Allow a step to be compiled now, or raise `Unliftable`."""
        if len(self._wanted) > _REMEMBERED:
            self._wanted.clear()
        self._wanted[step] += 1
        # Activation checkpointing calls the model again, and must see the same operators.
        if self._compiled >= _FREE and self._wanted[step] < _CALLS and not is_checkpointed():
            raise Unliftable(
                "needs another program for almost every call, as its step has a size or a number "
                "that keeps changing"
            )
        self._compiled += 1
        self._wanted.pop(step, None)


def is_checkpointed() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
