"""The record in a streaming file of its states, and of the axes along which it is cut into chunks.

Each fact is an entry of the file's metadata, so that a program in any language can look it up by a
tensor's name. docs/streaming.md lists the keys.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

# Stored files have these keys, so they must not change.
_PREFIX = "trtrnn.stream."
_VERSION_KEY, _VERSION = f"{_PREFIX}version", "1"

_Fact = TypeVar("_Fact")


@dataclasses.dataclass(frozen=True)
class StreamRecord:
    """How a model is run a chunk at a time. Each field goes by the names of inputs or outputs."""

    states: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """For each input that is a state, the output that is its next value."""
    initial: Mapping[str, NDArray[Any]] = dataclasses.field(default_factory=dict)
    """The first values of the states that do not start from zero, flat and in row-major order. Each
    holds one number for all elements, or the elements of one row of the batch, or of all rows."""
    time_axes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The time axis of each input and output that has one."""
    batch_axes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The batch axis of each input that is known to have one."""
    multiples: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The number that an input's length must be a multiple of, if that is more than 1."""

    def entries(self) -> dict[str, str]:
        """Return the record as metadata."""
        numbers = {name: " ".join(map(str, _widened(a).flat)) for name, a in self.initial.items()}
        tables: dict[str, Mapping[str, object]] = {
            "next": self.states,
            "initial": numbers,
            "time": self.time_axes,
            "batch": self.batch_axes,
            "multiple": self.multiples,
        }
        return {_VERSION_KEY: _VERSION} | {
            f"{_PREFIX}{kind}.{name}": str(fact)
            for kind, table in tables.items()
            for name, fact in table.items()
        }


def read_stream_record(metadata: Mapping[str, str]) -> StreamRecord | None:
    """Return the record among a file's metadata, or None if it was not exported for streaming."""
    if (version := metadata.get(_VERSION_KEY)) is None:
        return None
    if version != _VERSION:
        raise ValueError(
            f"the metadata {_VERSION_KEY!r} is {version!r}, and this trtrnn reads {_VERSION}. "
            "Upgrade trtrnn."
        )

    def table(kind: str, parse: Callable[[str], _Fact]) -> dict[str, _Fact]:
        prefix, found = f"{_PREFIX}{kind}.", {}
        for key in (key for key in metadata if key.startswith(prefix)):
            try:
                found[key.removeprefix(prefix)] = parse(metadata[key])
            except ValueError as error:
                raise ValueError(f"the metadata {key!r} is damaged: {error}") from error
        return found

    return StreamRecord(
        states=table("next", str),
        initial=table("initial", lambda text: np.array(text.split(), np.float64)),
        time_axes=table("time", int),
        batch_axes=table("batch", int),
        multiples=table("multiple", int),
    )


def _widened(array: NDArray[Any]) -> NDArray[Any]:
    """Return the array in a type whose elements print as numbers that C's strtod reads exactly."""
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float64)
