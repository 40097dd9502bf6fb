"""Calling a model outside the tracer, in a way that leaves no trace on it or on its inputs."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtrnn.export.pytorch.example import Example, TreePath


class EagerModel:
    """A model that is called like its example, with other tensors in place of the example's."""

    def __init__(self, model: nn.Module, example: Example) -> None:
        self._model, self._example = model, example

    def call(self, tensors: Sequence[Tensor]) -> dict[TreePath, Tensor]:
        """Return the model's result tensors, and undo its assignments to attributes and buffers."""
        with self._restoring_attributes():
            return self._call(tensors)

    def try_call(self, tensors: Sequence[Tensor]) -> dict[TreePath, Tensor] | None:
        """Return what `call` does, or None if the model raises any exception."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.call(tensors)
        except Exception:
            return None

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        return self.try_call(tensors) is not None

    def check_stateless(self, tensors: Sequence[Tensor]) -> None:
        """Raise if the model keeps state in a buffer or an attribute from one call to the next.

        An ONNX graph remembers nothing between runs, and PyTorch would drop the updates silently.
        """
        buffers = {name for name, _ in self._model.named_buffers()}
        with self._restoring_attributes():
            before = self._stored_tensors()
            # PyTorch increments `_version` at each in-place write.
            versions = {name: [t._version for t in stored] for name, stored in before.items()}
            first = [t.clone() for t in self._call(tensors).values()]
            written = [
                name
                for name, stored in self._stored_tensors().items()
                if list(map(id, stored)) != list(map(id, before.get(name, ())))
                or [t._version for t in stored] != versions[name]
            ]
            state = [f"the buffer {name!r}" for name in written if name in buffers]
            # A plain attribute may be a cache or a log. It is state only if it changes the results.
            if written and not state and not all(map(_equal, first, self._call(tensors).values())):
                state = [f"the attribute {name!r}" for name in written]
        if state:
            raise ValueError(
                f"the model keeps state between calls in {' and '.join(state)}, and the file would "
                "drop each update. Pass the state in as an argument, and out as a result."
            )

    def _call(self, tensors: Sequence[Tensor]) -> dict[TreePath, Tensor]:
        with torch.random.fork_rng(devices=[]):
            return self._example.call(self._model, [tensor.clone() for tensor in tensors])

    def _stored_tensors(self) -> dict[str, list[Tensor]]:
        """Return the tensors in each buffer and plain attribute, by its dotted name."""
        return {
            f"{prefix}.{name}".lstrip("."): tensors
            for prefix, module in self._model.named_modules()
            for name, value in (vars(module) | module._buffers).items()
            if name not in ("_parameters", "_buffers", "_flat_weights")
            and (tensors := [t for t in pytree.tree_leaves(value) if isinstance(t, Tensor)])
        }

    @contextlib.contextmanager
    def _restoring_attributes(self) -> Iterator[None]:
        tables: list[dict[str, Any]] = [
            table for module in self._model.modules() for table in (vars(module), module._buffers)
        ]
        saved = [dict(table) for table in tables]
        try:
            yield
        finally:
            for table, entries in zip(tables, saved, strict=True):
                table.clear()
                table.update(entries)


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)
