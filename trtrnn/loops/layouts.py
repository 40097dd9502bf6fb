"""Guessing which axis of each tensor in a step is the batch.

A wrong guess cannot give wrong results, since `scan` refuses a step that mixes its rows.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from trtrnn.cell.pytorch.stand_ins import fixed

# Each guess costs a trace of the step.
_MOST_GUESSES = 8


class _Size(NamedTuple):
    number: int
    is_symbolic: bool


Shape = tuple[_Size, ...]
Layout = tuple[int | None, ...]
"""The batch axis of each tensor, or None for one that has none."""


def layouts(
    with_rows: Sequence[torch.Size], frames: Sequence[torch.Size], *, may_lack_batch: bool
) -> Iterator[Layout]:
    """Yield layouts for all these shapes, the likeliest first. Only frames may lack a batch."""
    shapes, needed = [tuple(map(_size, shape)) for shape in (*with_rows, *frames)], len(with_rows)
    found = (each for size in _batch_sizes(shapes, needed) for each in _with(size, shapes, needed))
    yield from (guesses := list(itertools.islice(found, _MOST_GUESSES)))
    # A step that mixes the rows of a batch would also compile as one row, but would be slow.
    if may_lack_batch and (not guesses or min(map(len, with_rows)) < 2):
        yield (None,) * len(shapes)


def batch_of(layout: Layout, shapes: Sequence[torch.Size]) -> Any:
    """Return the batch size, or None if the layout does not fit."""
    sizes = [shape[axis] for axis, shape in zip(layout, shapes, strict=True) if axis is not None]
    return (sizes or [1])[0] if len(set(map(fixed, sizes))) <= 1 else None


def _size(size: Any) -> _Size:
    return _Size(fixed(size), isinstance(size, torch.SymInt) and not size.node.expr.is_number)


def _batch_sizes(shapes: Sequence[Shape], needed: int) -> list[_Size]:
    def unlikeliness(size: _Size) -> tuple[Any, ...]:
        is_features = any(len(s) > 1 and size not in s[:-1] for s in shapes[:needed])
        lacking = sum(size not in shape for shape in shapes)
        return not size.is_symbolic, is_features, lacking, size.number == 1

    common = [size for size in shapes[0] if all(size in shape for shape in shapes[:needed])]
    return sorted(dict.fromkeys(common), key=unlikeliness)


def _with(batch: _Size, shapes: Sequence[Shape], needed: int) -> Iterator[Layout]:
    """Yield the layouts with this batch size. Tensors of one shape get the same axis."""
    choices: dict[Shape, list[int | None]] = {
        shape: [axis for axis, size in enumerate(shape) if size == batch] for shape in shapes
    }
    for shape in choices.keys() - shapes[:needed]:
        choices[shape] += [None] * (len(shape) < 2 or not choices[shape])
    for axes in itertools.product(*choices.values()):
        by_shape = dict(zip(choices, axes, strict=True))
        yield tuple(by_shape[shape] for shape in shapes)
