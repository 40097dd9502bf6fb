"""Stand-ins for `range`, `zip`, `unbind` and their kin, which know a loop's steps in advance."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtrnn.loops.frames import Block, Frames
from trtrnn.loops.step_numbers import INTEGERS, Size, StepNumber
from trtrnn.ops.tracers import is_traced

# This returns an item of a list or a tuple, given a step number.
Lookup = Callable[[Sequence[Any], Any], Any]


class Steps:
    """An iterator that can also make the item of any step."""

    def __init__(
        self,
        count: Size,
        item: Callable[[Any, Lookup], Any],
        usual: Callable[[], Iterator[Any]],
        *,
        is_list: bool = False,
    ) -> None:
        self.count, self.item, self.usual = count, item, usual
        self.is_list = is_list
        """Whether a plain list gives the count, which then follows no axis of a tensor."""
        self.frames: Frames | None = None
        self.started: Iterator[Any] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self.started = self.started or self.usual()
        return next(self.started)


class SymbolicRange(Sequence[int]):
    """A range whose bounds an exporter traces. Any use but in a lifted loop fixes them."""

    def __init__(self, start: Size, size: Size, step: int) -> None:
        self.start, self.size, self.step = start, size, step

    def __len__(self) -> int:
        return max(int(self.size), 0)

    def reverse(self) -> None:
        """This also stands for the list of a range."""
        self.start, self.step = self.start + (self.size - 1) * self.step, -self.step

    def __getitem__(self, index: Any) -> Any:
        if index == slice(None, None, -1):
            (other := copy.copy(self)).reverse()
            return other
        return range(self.start, self.start + self.size * self.step, self.step)[index]


def steps_of(source: Any) -> Steps | None:
    """Return the steps of what a loop iterates over, or None unless they are numbers or tensors."""
    usual = functools.partial(iter, source)
    if isinstance(source, Steps):
        return None if source.started else source
    source = _as_range(source)
    if isinstance(source, range | SymbolicRange):
        count = len(source) if isinstance(source, range) else source.size
        return Steps(count, lambda t, _: t * source.step + source.start, usual)
    if isinstance(source, Tensor) and source.dim():
        return Steps(source.shape[0], lambda t, _: source[t], usual)
    if is_sequence(source):
        is_list = not isinstance(source, Frames)
        count = len(source) if is_list else source.size
        return Steps(count, lambda t, lookup: lookup(source, t), usual, is_list=is_list)
    return None


def _as_range(source: Any) -> Any:
    """Return the range that a list or an array of consecutive integers is, or else the argument."""
    items = source.tolist() if isinstance(source, np.ndarray) and source.ndim == 1 else source
    if type(items) is not list or len(items) < 2 or {*map(type, items)} != {int}:
        return source
    step = 1 if items[1] > items[0] else -1
    numbers = range(items[0], items[0] + step * len(items), step)
    return numbers if list(numbers) == items else source


def is_sequence(items: Any) -> bool:
    """Return whether this is a list or a tuple that starts with activations."""
    if not isinstance(items, list | tuple) or not items:
        return False
    first = getattr(items, "parts", None) or items
    leaves = pytree.tree_leaves(first[0].steps if type(first[0]) is Block else first[0])
    return bool(leaves) and all(
        isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter) for leaf in leaves
    )


def _range(*bounds: Any) -> Any:
    if not any(isinstance(bound, torch.SymInt) for bound in bounds):
        return NotImplemented
    start, stop, step, *_ = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)
    if type(step) is not int or StepNumber in map(type, bounds):
        return NotImplemented
    span = stop - start if step > 0 else start - stop
    return SymbolicRange(start, (span + abs(step) - 1) // abs(step), step)


def _reversed(source: Any) -> Any:
    if isinstance(source, Steps) or (steps := steps_of(source)) is None:
        return NotImplemented
    last = steps.count - 1
    result = Steps(
        steps.count,
        lambda t, lookup: steps.item(-t + last, lookup),
        lambda: iter(reversed(source)),
        is_list=steps.is_list,
    )
    result.frames = source[::-1] if isinstance(source, Frames) else None
    return result


def _enumerate(iterable: Any, start: int = 0) -> Any:
    if (steps := steps_of(iterable)) is None:
        return NotImplemented
    return Steps(
        steps.count,
        lambda t, lookup: (t + start, steps.item(t, lookup)),
        lambda: enumerate(iterable, start),
        is_list=steps.is_list,
    )


def _zip(*sources: Any, strict: bool = False) -> Any:
    parts = [steps for source in sources if (steps := steps_of(source)) is not None]
    # One iterator that is passed twice gives its items in turn.
    if not parts or len(set(parts)) < len(sources):
        return NotImplemented
    counts = [steps.count for steps in parts]
    if strict and any(count != counts[0] for count in counts):
        return NotImplemented
    return Steps(
        counts[0] if all(count == counts[0] for count in counts) else min(counts),
        lambda t, lookup: tuple(steps.item(t, lookup) for steps in parts),
        lambda: zip(*sources, strict=strict),
        is_list=any(steps.is_list for steps in parts),
    )


def _len(source: Any) -> Any:
    return source.size if isinstance(source, Frames | SymbolicRange) else NotImplemented


def _list(source: Any = ()) -> Any:
    if isinstance(source, SymbolicRange):
        return copy.copy(source)
    frames = source.frames if isinstance(source, Steps) and not source.started else source
    return frames.copy() if isinstance(frames, Frames) else NotImplemented


def _tuple(source: Any = ()) -> Any:
    """A real tuple would fix a traced length."""
    return _list(source) if is_traced() else NotImplemented


def _blanks(count: Any) -> Any:
    """This stands for `[None] * count`."""
    return Frames([Block(None, count)]) if isinstance(count, torch.SymInt) else NotImplemented


def unbind(tensor: Tensor, dim: int = 0) -> Frames:
    return Frames([Block(tensor.movedim(dim, 0), tensor.shape[dim])])


def split(tensor: Tensor, split_size: Any = None, dim: int = 0, **named: Any) -> Any:
    width = named.get("split_size_or_sections", split_size)
    if not isinstance(width, INTEGERS) or str(width) != "1":
        return NotImplemented
    return Frames(
        [Block(tensor.movedim(dim, 0).unsqueeze(dim % tensor.dim() + 1), tensor.shape[dim])]
    )


def _chunk(tensor: Tensor, chunks: Size, dim: int = 0) -> Any:
    return split(tensor, 1, dim) if str(chunks) == str(tensor.shape[dim]) else NotImplemented


def _select(tensor: Tensor, dim: int, index: Any) -> Any:
    """Index instead, since `select` would make an int of a step number before any mode saw it."""
    if type(index) is not StepNumber:
        return NotImplemented
    before: list[Any] = [slice(None)] * (dim % tensor.dim())
    return tensor[*before, index]


BUILTINS: dict[str, Callable[..., Any]] = {
    "range": _range,
    "reversed": _reversed,
    "enumerate": _enumerate,
    "zip": _zip,
    "len": _len,
    "list": _list,
    "tuple": _tuple,
    "blanks": _blanks,
}
METHODS: dict[str, Callable[..., Any]] = {
    "unbind": unbind,
    "split": split,
    "chunk": _chunk,
    "select": _select,
}
