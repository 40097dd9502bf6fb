"""Descriptions of the tensors that a model takes and returns."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trtrnn.export.base.text import printable

Arrays = dict[str, NDArray[Any]]

# A string is the name of a dynamic axis, or UNNAMED for a dynamic axis that has none.
Shape = Sequence[int | str]
UNNAMED = "?"

# The min, opt and max shapes of an input, in TensorRT's terms.
Bounds = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
# An optimization profile holds the bounds of each input that has a dynamic axis.
Profile = Mapping[str, Bounds]


class _Array(Protocol):
    """An array in host or device memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...


_ArrayT = TypeVar("_ArrayT", bound=_Array)


class TensorSpec(NamedTuple):
    """An input or an output of a model. Its shape is None if even the rank is unknown."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None

    def with_sizes(self, sizes: Mapping[str, int]) -> "TensorSpec":
        """Return this spec with each axis that `sizes` names fixed at that size."""
        if self.shape is None:
            return self
        shape = (sizes.get(axis, axis) if is_named(axis) else axis for axis in self.shape)
        return self._replace(shape=tuple(shape))

    def accept(self, value: ArrayLike, sizes: dict[str, int]) -> NDArray[Any]:
        """Return `value` as a contiguous NumPy array, after checking it as `check` does."""
        return self.check(np.asarray(value, order="C"), sizes)

    def check(self, array: _ArrayT, sizes: dict[str, int]) -> _ArrayT:
        """Return `array`, or raise if its type or shape does not match this spec.

        `sizes` collects the size of each named axis. Pass the same dict for all inputs of a run, so
        that they must agree on those axes.
        """
        if array.dtype != self.dtype:
            raise TypeError(f"input {self.name!r} must be {self.dtype}, got {array.dtype}")
        if self.shape is None:
            return array
        if not fits(array.shape, self.shape):
            raise ValueError(
                f"input {self.name!r} must be {shape_text(self.shape)}, got {array.shape}"
            )
        expected = tuple(
            sizes.setdefault(axis, size) if is_named(axis) else size
            for axis, size in zip(self.shape, array.shape, strict=True)
        )
        if array.shape != expected:
            raise ValueError(
                f"input {self.name!r} must be {shape_text(self.shape)} = {expected}, "
                f"got {array.shape}"
            )
        return array


def is_named(axis: int | str) -> TypeGuard[str]:
    return isinstance(axis, str) and axis != UNNAMED


def is_dynamic(shape: Shape) -> bool:
    return any(isinstance(axis, str) for axis in shape)


def fits(first: Shape, second: Shape) -> bool:
    """Return whether the two shapes could be equal, given that a dynamic axis matches any size."""
    return len(first) == len(second) and all(
        isinstance(a, str) or isinstance(b, str) or a == b
        for a, b in zip(first, second, strict=True)
    )


def shape_text(shape: Shape) -> str:
    return printable(f"({', '.join(map(str, shape))})")


def is_batch(axis: str) -> bool:
    """Return whether an axis has a usual name for the batch, such as "batch_size", "B" or "N"."""
    return re.search(r"batch|^[bn]$|^bs$", axis, re.IGNORECASE) is not None
