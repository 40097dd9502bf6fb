"""Lists of a tensor's steps, which stay one tensor for as long as their use allows.

That keeps a traced length dynamic, and spares training an operator for each step.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from trtrnn.loops.report import Unliftable
from trtrnn.loops.step_numbers import INTEGERS, Size
from trtrnn.ops.tracers import is_traced

_JOINS = {torch.stack, torch.cat, torch.concat, torch.concatenate}


class Block:
    """Consecutive items of a list. Each tensor in `steps` has an entry for every one of them."""

    __slots__ = ("count", "is_reversed", "steps")

    def __init__(self, steps: Any, count: Size, is_reversed: bool = False) -> None:
        self.steps, self.count, self.is_reversed = steps, count, is_reversed

    def map(self, function: Callable[[Tensor], Any]) -> Any:
        return pytree.tree_map_only(Tensor, function, self.steps)

    def item(self, index: Size) -> Any:
        return self.map(lambda steps: steps[-1 - index if self.is_reversed else index])

    def in_order(self) -> Any:
        return self.map(lambda steps: steps.flip(0)) if self.is_reversed else self.steps

    def items(self) -> list[Any]:
        leaves, nesting = pytree.tree_flatten(self.steps)
        if is_traced():  # An exporter's `unbind` would return a block again.
            return [self.item(index) for index in range(self.count)]
        columns = [x.unbind() if isinstance(x, Tensor) else [x] * self.count for x in leaves]
        items = [nesting.unflatten(row) for row in zip(*columns, strict=True)]
        return items[::-1] if self.is_reversed else items


class Frames(list[Any]):
    """A list whose parts are items and blocks. Any use that it does not know unpacks the blocks.

    PyTorch reads a list's memory directly, and finds a `_Placeholder` there until then.
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts: list[Any] | None = list(parts)
        super().__init__([_Placeholder()])

    @property
    def size(self) -> Size:
        if self.parts is None:
            return super().__len__()
        return sum(part.count if type(part) is Block else 1 for part in self.parts)

    def unpacked(self) -> "Frames":
        if self.parts is not None:
            super().__setitem__(slice(None), _unpacked(self.parts))
            self.parts = None
        return self

    def __len__(self) -> int:
        return int(self.size)

    def __bool__(self) -> bool:
        return bool(self.parts) or super().__len__() > (self.parts is not None)

    def __getitem__(self, index: Any) -> Any:
        parts = self.parts
        if parts and isinstance(index, slice) and (cut := _sliced(parts, index)) is not None:
            return Frames(cut)
        if parts and isinstance(index, INTEGERS):
            for part in parts if index >= 0 else reversed(parts):
                count = part.count if type(part) is Block else 1
                if -count <= index < count:
                    return part.item(index) if type(part) is Block else part
                index += count if index < 0 else -count
            raise IndexError("list index out of range")
        return list.__getitem__(self.unpacked(), index)

    def append(self, item: Any) -> None:
        self.extend([item])

    def extend(self, items: Iterable[Any]) -> None:
        if self.parts is None:
            super().extend(items)
        else:
            self.parts += parts_of(items)

    def insert(self, index: SupportsIndex, item: Any) -> None:
        if self.parts is not None and index == 0:
            self.parts.insert(0, item)
        else:
            list.insert(self.unpacked(), index, item)

    def reverse(self) -> None:
        if self.parts is None:
            super().reverse()
        else:
            self.parts[:] = _reversed(self.parts)

    def copy(self) -> "Frames":
        return Frames(parts_of(self))

    def __iadd__(self, items: Iterable[Any]) -> "Frames":
        self.extend(items)
        return self

    def __add__(self, items: Iterable[Any]) -> "Frames":
        return Frames([*parts_of(self), *parts_of(items)])

    def __radd__(self, items: Iterable[Any]) -> "Frames":
        return Frames([*parts_of(items), *parts_of(self)])

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return list, (list(self),)


def _after_unpacking(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: method(self.unpacked(), *args, **kwargs)


for _name in vars(list).keys() - vars(Frames).keys() - {"__new__", "__getattribute__", "__hash__"}:
    if _name != "__class_getitem__":
        setattr(Frames, _name, _after_unpacking(getattr(list, _name)))


def parts_of(items: Iterable[Any]) -> list[Any]:
    return list(items if not isinstance(items, Frames) or items.parts is None else items.parts)


def stacked(items: Sequence[Any]) -> Any:
    """Return the items of a list as (time, ...) tensors, which are nested as each item is."""
    parts = parts_of(items)
    if len(parts) == 1 and type(parts[0]) is Block:
        return parts[0].in_order()
    if not any(type(part) is Block for part in parts):
        return pytree.tree_map(_alike_stacked, *parts)
    return pytree.tree_map(lambda *steps: torch.cat(steps), *map(_steps_of, parts))


def as_lists(tree: Any) -> Any:
    """Return a nesting with a plain list for each `Frames`, or the same one if it has none."""
    if not any(isinstance(leaf, Frames) for leaf in pytree.tree_leaves(tree)):
        return tree
    return pytree.tree_map_only(Frames, list, tree)


class _Placeholder:
    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _JOINS and kwargs.keys() <= {"dim", "axis"}:
            frames, dim = args[0], [*args[1:], *kwargs.values(), 0][0]
            join = functools.partial(_joined, dim=dim, stacks=func is torch.stack)
            return torch.cat([*map(join, parts_of(frames))], dim).contiguous()
        return func(*as_lists(args), **as_lists(kwargs))


def _joined(part: Any, dim: int, stacks: bool) -> Any:
    """Return what `stack` or `cat` makes of one part of a list."""
    if type(part) is not Block:
        return part.unsqueeze(dim) if stacks else part
    steps = part.in_order()
    if stacks:
        return steps.movedim(0, dim)
    dim = range(steps.dim() - 1)[dim]
    moved = steps.movedim(0, dim)
    return (
        moved.squeeze(dim + 1) if str(moved.shape[dim + 1]) == "1" else moved.flatten(dim, dim + 1)
    )


def _alike_stacked(*steps: Tensor) -> Tensor:
    kinds = [isinstance(step, Tensor) and (step.shape, step.dtype) for step in steps]
    if any(kind != kinds[0] for kind in kinds):
        raise Unliftable("reads a list whose tensors differ in shape or type")
    return torch.stack(steps)


def _steps_of(part: Any) -> Any:
    return part.in_order() if type(part) is Block else pytree.tree_map(lambda x: x[None], part)


def _unpacked(parts: list[Any]) -> list[Any]:
    return [item for part in parts for item in (part.items() if type(part) is Block else [part])]


def _reversed(parts: list[Any]) -> list[Any]:
    return [
        Block(part.steps, part.count, not part.is_reversed) if type(part) is Block else part
        for part in reversed(parts)
    ]


def _sliced(parts: list[Any], cut: slice) -> list[Any] | None:
    """Return the parts of `[::-1]`, or of a slice that drops items at the ends, or else None."""
    if cut == slice(None, None, -1):
        return _reversed(parts)
    front, back = cut.start or 0, cut.stop
    if cut.step is not None or type(front) is not int or type(back or 0) is not int:
        return None
    if front < 0 or (back is not None and back >= 0):
        return None
    return _reversed(_without(_reversed(_without(parts, front)), -(back or 0)))


def _without(parts: list[Any], count: int) -> list[Any]:
    """Drop this many items from the front."""
    if not (parts and count):
        return parts
    first, *rest = parts
    if type(first) is not Block or first.count <= count:
        return _without(rest, count - (int(first.count) if type(first) is Block else 1))
    steps = first.map(lambda x: x[:-count] if first.is_reversed else x[count:])
    return [Block(steps, first.count - count, first.is_reversed), *rest]
