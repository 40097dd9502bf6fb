"""Where the frames of a step come from, and where its results go, over all steps."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtrnn.cell.pytorch.weights import storage_of
from trtrnn.loops.report import Unliftable
from trtrnn.loops.step_numbers import INTEGERS, Size, StepNumber


class Span(NamedTuple):
    """The steps that the kernels take over. A reverse span stores the last of them first."""

    first: int
    count: Size
    is_reverse: bool


class Positions(NamedTuple):
    """The index `start + stride * step`."""

    start: Size
    stride: int

    def within(self, steps: Tensor, span: Span) -> Tensor:
        """Return the view of a (time, ...) tensor that holds the span, in the tensor's order."""
        size = steps.shape[0]
        first = self.start + self.stride * span.first
        low, high = (first, first + self.stride * (span.count - 1))[:: 1 if self.stride > 0 else -1]
        if high < 0 and low < 0:
            low, high = low + size, high + size
        if low < 0 or high >= size:
            raise Unliftable("indexes a sequence beyond one of its ends")
        if statically_known_true(span.count == size):
            return steps
        return steps[low : high + 1 : abs(self.stride)]

    def ordered(self, steps: Tensor, span: Span) -> Tensor:
        """Turn the tensor's order into the span's, or back."""
        return steps.flip(0) if (self.stride < 0) != span.is_reverse else steps


class Place(NamedTuple):
    """An axis of a tensor, as in `x[:, t, 0]`. `cuts` has a whole slice for that axis."""

    tensor: Tensor
    cuts: tuple[Any, ...]
    axis: int
    """Where the axis is after indexing."""

    @property
    def identity(self) -> Hashable:
        return id(self.tensor), str(self.cuts), self.axis

    def view(self) -> Tensor:
        is_whole = all(item is ... or item == slice(None) for item in self.cuts)
        return self.tensor if is_whole else self.tensor[self.cuts]

    def steps(self) -> Tensor:
        return self.view().movedim(self.axis, 0) if self.axis else self.view()


class Indexing(NamedTuple):
    place: Place
    number: StepNumber
    keeps_axis: bool
    """Whether the index is `t:t + 1`."""

    @property
    def positions(self) -> Positions:
        return Positions(self.number.start, self.number.stride)

    def frame(self) -> Tensor:
        return self.place.view().select(self.place.axis, self.number.value)


def indexing_of(tensor: Tensor, index: Any) -> Indexing | None:
    """Understand an index with one step number, or return None."""
    items = list(index) if isinstance(index, tuple) else [index]
    found = [i for i, item in enumerate(items) if _has_number(item)]
    simple = (*INTEGERS, slice, type(None), type(...))
    if len(found) != 1 or not all(isinstance(x, simple) and type(x) is not bool for x in items):
        return None
    [at] = found
    number, items[at] = items[at], slice(None)
    if keeps_axis := type(number) is slice:
        cut, number = number, number.start
        if type(number) is not StepNumber or type(cut.stop) is not StepNumber or cut.step:
            return None
        if str(cut.stop - number) != "1" or cut.stop.stride != number.stride or number.start < 0:
            return None
    taken = sum(item is not None and item is not ... for item in items)
    axes = {slice: 1, type(None): 1, type(...): tensor.dim() - taken}
    axis = sum(axes.get(type(item), 0) for item in items[:at])
    return Indexing(Place(tensor, tuple(items), axis), number, keeps_axis)


def _has_number(item: Any) -> bool:
    parts = (item.start, item.stop, item.step) if type(item) is slice else (item,)
    return StepNumber in map(type, parts)


class Read(NamedTuple):
    """Frames that are the steps of a tensor, of a list, or else the step numbers themselves."""

    positions: Positions
    identity: Hashable
    steps: Callable[[], Tensor] | None
    place: Place | None = None

    def sequence(self, span: Span, device: torch.device) -> Tensor:
        if self.steps is not None:
            return self.positions.ordered(self.positions.within(self.steps(), span), span)
        start, stride = self.positions
        numbers: Tensor = (torch.arange(span.count, device=device) + span.first) * stride + start
        return numbers.flip(0) if span.is_reverse else numbers


class Draw(NamedTuple):
    """Frames of random numbers."""

    again: Callable[[], Tensor]


def memory_of(tensor: Tensor) -> int:
    return storage_of(tensor) if tensor.layout is torch.strided else id(tensor)
