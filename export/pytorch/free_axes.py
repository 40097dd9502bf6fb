"""The axes of a model's inputs that may change size, and resizing the example along them."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from trtrnn.export.pytorch.example import to_numpy, to_tensors
from trtrnn.export.runtime.sample_inputs import resized


class Axis(NamedTuple):
    """One axis of one input tensor: Axis(1, 0) is the first axis of the second tensor."""

    input: int
    dim: int

    def size_in(self, tensors: Sequence[Tensor]) -> int:
        return tensors[self.input].shape[self.dim]


@dataclasses.dataclass(frozen=True, eq=False)
class FreeAxis:
    """One quantity that may vary, such as the batch, with all the input axes that follow it.

    Its size is that of its first axis.
    """

    rates: Mapping[Axis, int]
    """How much each axis grows when the size grows by 1. Samples grow by a hop for each frame."""
    size: int
    """The size in the example."""
    other_size: int | None = None
    """Another size that the model accepts."""
    kind: Literal["time", "batch"] | None = None
    steps: int = 0
    """For time, the most steps that a recurrence takes along it in the example, if known."""
    unrolls: bool = False
    """Whether the number of operations grows with it, as with a Python loop."""

    @property
    def first(self) -> Axis:
        return next(iter(self.rates))


Sizes = Mapping[FreeAxis, int]


def all_axes(tensors: Sequence[Tensor]) -> list[Axis]:
    return [Axis(i, dim) for i, tensor in enumerate(tensors) for dim in range(tensor.dim())]


def axes_of(free_axes: Collection[FreeAxis]) -> set[Axis]:
    return {axis for free in free_axes for axis in free.rates}


def axis_sizes(tensors: Sequence[Tensor], sizes: Sizes) -> dict[Axis, int]:
    """Return the size of each axis that follows one of these free axes."""
    return {
        axis: axis.size_in(tensors) + rate * (size - free.size)
        for free, size in sizes.items()
        for axis, rate in free.rates.items()
    }


def resizings(
    tensors: Sequence[Tensor], sizes: Sizes, *, perturb: bool = True
) -> Iterator[list[Tensor]]:
    """Yield the example at other sizes: with any lengths scaled to fit, and then only clipped.

    Nothing says which vectors hold lengths, so the caller takes the first that the model accepts.
    """
    new = axis_sizes(tensors, sizes)
    if any(size < 1 for size in new.values()):
        return
    # Equal axes of one quantity share a name, which tells `resized` that lengths have a batch axis.
    names = {a: f"{i}/{new[a]}" for i, free in enumerate(sizes) for a in free.rates}
    arrays = {str(i): to_numpy(tensor) for i, tensor in enumerate(tensors)}
    shapes = {
        str(i): [names.get(Axis(i, dim), n) for dim, n in enumerate(tensor.shape)]
        for i, tensor in enumerate(tensors)
    }
    by_name = {names[axis]: size for axis, size in new.items()}
    has_vectors = any(tensor.dim() < 2 for tensor in tensors)
    for scale in (True, False) if has_vectors else (True,):
        result = resized(arrays, shapes, by_name, scale_lengths=scale, perturb=perturb)
        yield to_tensors(result.values(), tensors)
