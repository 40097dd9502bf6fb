"""Assignments to one step of a tensor or a list, such as `y[:, t] = h`."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from trtrnn.loops.frames import Block, Frames
from trtrnn.loops.report import Unliftable
from trtrnn.loops.sequences import Indexing, Positions, Span, memory_of
from trtrnn.loops.step_numbers import StepNumber


class TensorWrite(NamedTuple):
    indexing: Indexing
    value: int

    @property
    def number(self) -> StepNumber:
        return self.indexing.number

    @property
    def target(self) -> Hashable:
        return self.indexing.place.identity

    def check(self, span: Span) -> None:
        self.indexing.positions.within(self.indexing.place.steps(), span)

    def store_one(self, value: Tensor) -> None:
        self.indexing.frame().copy_(value)

    def store(self, steps: Tensor, span: Span) -> None:
        place, positions = self.indexing.place, self.indexing.positions
        whole, steps = place.steps(), positions.ordered(steps, span)
        if (target := positions.within(whole, span)) is whole:
            # An exporter then has no use for the old contents.
            target, steps = place.view(), steps.movedim(0, place.axis)
        target.copy_(steps)


class ListWrite(NamedTuple):
    items: list[Any]
    number: StepNumber
    value: int

    @property
    def target(self) -> Hashable:
        return id(self.items)

    def check(self, span: Span) -> None:
        size = self.items.size if isinstance(self.items, Frames) else len(self.items)
        first = 0 if self.number.stride > 0 else size - 1
        if (self.number.start, abs(self.number.stride), span.first + span.count) != (
            first,
            1,
            size,
        ):
            raise Unliftable("assigns to only some items of a list")

    def store_one(self, value: Tensor) -> None:
        self.items[self.number.value] = value

    def store(self, steps: Tensor, span: Span) -> None:
        items, is_forward = self.items, self.number.stride > 0
        block = Block(steps, span.count, is_forward == span.is_reverse)
        if isinstance(items, Frames) and items.parts:
            items.parts = [block]
        else:
            items[slice(span.first, None) if is_forward else slice(span.count)] = block.items()


Write = TensorWrite | ListWrite


def positions_of(write: Write) -> Positions:
    return Positions(write.number.start, write.number.stride)


class Unwritten:
    """The writes of the watched steps. They are put off, since a lifted loop makes all at once."""

    def __init__(self) -> None:
        self._writes: list[tuple[Write, Tensor]] = []
        self._memories: set[int] = set()

    def add(self, write: Write, value: Tensor) -> None:
        self._writes.append((write, value))
        if isinstance(write, TensorWrite):
            self._memories.add(memory_of(write.indexing.place.tensor))

    def write_out(self, before_step: float = math.inf) -> None:
        writes, self._writes, self._memories = self._writes, [], set()
        for write, value in writes:
            if write.number.uses.step < before_step:
                write.store_one(value)

    def write_out_before(self, read: Iterable[Tensor]) -> None:
        if self._memories and not self._memories.isdisjoint(map(memory_of, read)):
            self.write_out()
