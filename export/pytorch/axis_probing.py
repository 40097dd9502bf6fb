"""Learning about a model by calling it: which axes can change, and whether it keeps state."""

import contextlib
import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtrnn.export.pytorch.example import Example, Path
from trtrnn.export.runtime.sample_inputs import LONG_ENOUGH, axis_sizes, resized

Axis = tuple[int, int]  # the index of a tensor among the inputs, and an axis of it

# The most sets of axes to try. Each is a call that mostly fails early.
_MAX_TRIALS = 512


class Probe:
    def __init__(self, model: nn.Module, example: Example) -> None:
        self.model, self.example = model, example

    def call(self, tensors: Sequence[Tensor]) -> dict[Path, Tensor]:
        """Leaves the tensors, and what the model caches, as they were."""
        with self._restoring():
            return self._call(tensors)

    def try_call(self, tensors: Sequence[Tensor]) -> dict[Path, Tensor] | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return self.call(tensors)
        except Exception:  # whatever the model raises, it has refused
            return None

    def refuse_hidden_state(self, tensors: Sequence[Tensor]) -> None:
        """A graph forgets everything between runs, and the exporter would not say so."""
        buffers = {name for name, _ in self.model.named_buffers()}
        with self._restoring():
            before = self._held()
            versions = {name: [t._version for t in held] for name, held in before.items()}
            first = [t.clone() for t in self._call(tensors).values()]
            written = [
                name
                for name, held in self._held().items()
                if list(map(id, held)) != list(map(id, before.get(name, ())))
                or [t._version for t in held] != versions[name]
            ]
            state = [f"the buffer {name!r}" for name in written if name in buffers]
            # An attribute may be a cache or a record, which the next call does not show.
            if written and not state and not all(map(_same, first, self._call(tensors).values())):
                state = [f"the attribute {name!r}" for name in written]
        if state:
            raise ValueError(
                f"the model keeps state between calls in {' and '.join(state)}, and the file would "
                "drop each update. Pass the state in as an argument, and out as a result."
            )

    def shortened(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """With each long axis cut, if the model accepts that, so that probing is quick."""
        result = list(tensors)
        for size in sorted({n for t in tensors for n in t.shape if n > LONG_ENOUGH}, reverse=True):
            arrays = {str(i): as_array(tensor) for i, tensor in enumerate(result)}
            shapes = {i: [str(n) if n > 1 else n for n in a.shape] for i, a in arrays.items()}
            sizes = axis_sizes(arrays, shapes) | {str(size): LONG_ENOUGH}
            cut = as_tensors(resized(arrays, shapes, sizes).values(), like=tensors)
            result = cut if self.try_call(cut) is not None else result
        return result

    def growing(self, tensors: Sequence[Tensor], fixed: Collection[Axis]) -> list[Axis]:
        """As many of the axes of size 1 as the model lets grow.

        The tracer takes a size of 1 to be constant. Which such axes are time or batch, and which a
        layer count or a width, only the model knows; and a batch must grow in all inputs at once.
        """
        units = [a for a in axes_of(tensors) if tensors[a[0]].shape[a[1]] == 1 and a not in fixed]
        if not units:
            return []
        # Axes that grow alone, such as time; then the most of the others that grow together.
        alone = [axis for axis in units if self._accepts_longer(tensors, [axis])]
        for together in _subsets([axis for axis in units if axis not in alone]):
            if self._accepts_longer(tensors, [*alone, *together]):
                return [*alone, *together]
        raise ValueError(
            f"cannot tell which of the example's {len(units)} axes of size 1 are time and batch. "
            "Give an example with a length and a batch above 1."
        )

    def resizable(self, tensors: Sequence[Tensor], axes: Sequence[Axis]) -> Iterator[Axis]:
        """One of each set among `axes` that the model also takes at another size."""
        for size in dict.fromkeys(tensors[i].shape[a] for i, a in axes):
            equal = [(i, a) for i, a in axes if tensors[i].shape[a] == size]
            sets = itertools.chain(([axis] for axis in equal), _subsets(equal, least=2))
            if found := next((s for s in sets if self._accepts_longer(tensors, s)), None):
                yield found[0]

    def _accepts_longer(self, tensors: Sequence[Tensor], axes: Sequence[Axis]) -> bool:
        # Two sizes, since one might happen to be a width that the axis broadcasts against.
        return all(self.try_call(longer(tensors, axes, extra)) is not None for extra in (1, 2))

    def _call(self, tensors: Sequence[Tensor]) -> dict[Path, Tensor]:
        with torch.random.fork_rng(devices=[]):
            return self.example.call(self.model, [tensor.clone() for tensor in tensors])

    def _held(self) -> dict[str, list[Tensor]]:
        return {
            f"{prefix}.{name}".lstrip("."): tensors
            for prefix, module in self.model.named_modules()
            for name, value in (vars(module) | module._buffers).items()
            if name not in ("_parameters", "_buffers", "_flat_weights")
            and (tensors := [t for t in pytree.tree_leaves(value) if isinstance(t, Tensor)])
        }

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        tables: list[dict[str, Any]] = [
            table for module in self.model.modules() for table in (vars(module), module._buffers)
        ]
        saved = [dict(table) for table in tables]
        try:
            yield
        finally:
            for table, entries in zip(tables, saved, strict=True):
                table.clear()
                table.update(entries)


def axes_of(tensors: Sequence[Tensor]) -> list[Axis]:
    return [(i, axis) for i, tensor in enumerate(tensors) for axis in range(tensor.dim())]


def as_array(tensor: Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def as_tensors(arrays: Iterable[NDArray[Any]], like: Sequence[Tensor]) -> list[Tensor]:
    return [torch.tensor(array, dtype=t.dtype) for array, t in zip(arrays, like, strict=True)]


def _subsets(axes: Sequence[Axis], least: int = 0) -> Iterator[Sequence[Axis]]:
    sets = (s for n in range(len(axes), least - 1, -1) for s in itertools.combinations(axes, n))
    return itertools.islice(sets, _MAX_TRIALS)


def longer(tensors: Sequence[Tensor], axes: Sequence[Axis], extra: int) -> list[Tensor]:
    """With the last slice repeated, so that ids and sorted lengths stay valid."""
    result = list(tensors)
    for i, axis in axes:
        size = result[i].shape[axis]
        result[i] = result[i].index_select(axis, torch.arange(size + extra).clamp(max=size - 1))
    return result


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)
