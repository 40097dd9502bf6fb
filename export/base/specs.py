"""Descriptions of the tensors that a model takes and returns."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trtrnn.export.runtime.gpu.arrays import GpuArray

Arrays = dict[str, NDArray[Any]]
_Array = TypeVar("_Array", NDArray[Any], GpuArray)

Shape = Sequence[int | str]  # a string names a dynamic axis
UNNAMED = "?"

Bounds = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]  # min, opt and max shapes
Profile = Mapping[str, Bounds]  # of each input that has a dynamic axis


class TensorSpec(NamedTuple):
    """An input or an output. The shape is None if even the rank is unknown."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None

    def accept(self, value: ArrayLike, sizes: dict[str, int]) -> NDArray[Any]:
        """`sizes` collects the named axes, on which the inputs must agree."""
        return self.check(np.asarray(value, order="C"), sizes)

    def check(self, array: _Array, sizes: dict[str, int]) -> _Array:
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


def fits(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(
        isinstance(a, str) or isinstance(b, str) or a == b
        for a, b in zip(first, second, strict=True)
    )


def shape_text(shape: Shape) -> str:
    return f"({', '.join(map(str, shape))})"


def is_batch(axis: str) -> bool:
    return re.search(r"batch|^[bn]$|^bs$", axis, re.IGNORECASE) is not None
