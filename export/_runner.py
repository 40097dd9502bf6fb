"""The interface that all runtimes share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Arrays = dict[str, NDArray[Any]]


class InputSpec(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None  # a string names a dynamic axis

    def accept(self, value: ArrayLike) -> NDArray[Any]:
        array = np.asarray(value, order="C")
        if array.dtype != self.dtype:
            raise TypeError(f"input {self.name!r} must be {self.dtype}, got {array.dtype}")
        if self.shape is not None and not fits(array.shape, self.shape):
            raise ValueError(
                f"input {self.name!r} must be {shape_text(self.shape)}, got {array.shape}"
            )
        return array


def fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    return len(sizes) == len(shape) and all(
        isinstance(axis, str) or axis == size for size, axis in zip(sizes, shape, strict=True)
    )


def shape_text(shape: Sequence[int | str]) -> str:
    return f"({', '.join(map(str, shape))})"


class Runner(ABC):
    """A loaded model. Get one from `trtrnn.export.load`."""

    def __init__(self, inputs: Sequence[InputSpec], output_names: Sequence[str]) -> None:
        self._inputs = {spec.name: spec for spec in inputs}
        self.input_names = tuple(self._inputs)
        self.output_names = tuple(output_names)

    def run(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        """Run the model on arrays given by input name, and return arrays by output name."""
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"inputs must be a dict with the keys {list(self._inputs)}, "
                f"got {type(inputs).__name__}"
            )
        if inputs.keys() != self._inputs.keys():
            raise ValueError(f"the inputs must be {list(self._inputs)}, got {list(inputs)}")
        return self._run({name: spec.accept(inputs[name]) for name, spec in self._inputs.items()})

    @abstractmethod
    def _run(self, inputs: Arrays) -> Arrays: ...
