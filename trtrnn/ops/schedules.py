"""Telling users which schedule each of their calls took."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple


class Scheduled(NamedTuple):
    """The record of one call: its op, such as "LstmRecurrence", and the name of its schedule."""

    op: str
    schedule: str


# All threads share the records, since autograd runs a GPU's backward pass on a thread of its own.
OPEN_RECORDS: dict[int, list[Scheduled]] = {}


@contextlib.contextmanager
def record_schedules() -> Iterator[list[Scheduled]]:
    """Yield a list that records `(op, schedule)` for each call that any thread makes in the block.

    The schedule is "cpu", a GPU schedule such as "polling" or "stepwise", or "torch" where a layer
    called PyTorch's own kernels.
    """
    calls: list[Scheduled] = []
    OPEN_RECORDS[id(calls)] = calls
    try:
        yield calls
    finally:
        del OPEN_RECORDS[id(calls)]


def record(op: str, schedule: str) -> None:
    for calls in list(OPEN_RECORDS.values()):
        calls.append(Scheduled(op, schedule))
