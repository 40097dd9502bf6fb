"""Calling a model outside the tracer, in a way that leaves no trace on it or on its inputs."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from trtrnn.export.pytorch.attributes import check_stateless, restoring_attributes
from trtrnn.export.pytorch.example import Example, TreePath
from trtrnn.export.pytorch.quiet import quiet
from trtrnn.export.pytorch.redirection import redirected

Results = dict[TreePath, Tensor]

_PLAIN = contextlib.nullcontext()


class EagerModel:
    """A model that is called like its example, with other tensors in place of the example's.

    With `has_cond`, `torch.cond` runs as a Python `if`. PyTorch would compile both branches at each
    new size, and unroll its recurrent layers in them, which takes minutes for a long sequence.
    """

    def __init__(self, model: nn.Module, example: Example, *, has_cond: bool = False) -> None:
        self.model, self.example, self._has_cond = model, example, has_cond
        self._has_script = has_script(model)

    def with_example(self, example: Example) -> "EagerModel":
        return EagerModel(self.model, example, has_cond=self._has_cond)

    def call(
        self, tensors: Sequence[Tensor], mode: AbstractContextManager[Any] = _PLAIN
    ) -> Results:
        """Return the model's result tensors, and undo its assignments to attributes and buffers.

        `mode` is entered around the model's own code, to watch it.
        """
        with restoring_attributes(self.model):
            return self.call_and_keep(tensors, mode)

    def try_call(
        self, tensors: Sequence[Tensor], mode: AbstractContextManager[Any] = _PLAIN
    ) -> Results | None:
        """Return what `call` does, or None if the model raises any exception."""
        try:
            return self.call(tensors, mode)
        except Exception:
            return None

    def check_stateless(self, tensors: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        """Raise if a call on `others` changes the results of a later call on `tensors`."""

        def other_call() -> None:
            with contextlib.suppress(Exception):
                self.call_and_keep(others)

        check_stateless(self.model, lambda: list(self.call_and_keep(tensors).values()), other_call)

    def call_and_keep(
        self, tensors: Sequence[Tensor], mode: AbstractContextManager[Any] = _PLAIN
    ) -> Results:
        """Return what `call` does, but leave the model's attributes as it sets them."""
        with (
            redirected(torch.cond, _cond) if self._has_cond else _PLAIN,
            # Autograd would take a script's recurrent layers apart before any mode saw them.
            torch._C._AutoDispatchBelowAutograd() if self._has_script else _PLAIN,
            quiet(),
            mode,
        ):
            return self.example.call(self.model, [tensor.clone() for tensor in tensors])


def has_script(model: nn.Module) -> bool:
    return any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())


def _cond(pred: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any] = ()) -> Any:
    """Run the other branch too, so that its recurrences are observed."""
    taken, other = (true_fn, false_fn) if pred else (false_fn, true_fn)
    with contextlib.suppress(IndexError):  # The condition may be there to prevent this.
        other(*operands)
    return taken(*operands)
