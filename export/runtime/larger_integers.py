"""Finding how large an integer input may be by running the model, where its graph does not show it.

Lengths and ids that reach their use by an unknown way are made up as 0 and 1, and the columns of
one input share the smallest of their ranges. A fault in any larger value would go unseen.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import Arrays, TensorSpec
from trtrnn.export.graph.input_hints import InputHints
from trtrnn.export.runtime.made_up_inputs import value_range

# The search ends here. The first is more than any vocabulary. The second is for an input that sets
# a size, or several, which multiply.
_LARGEST_ID, _LARGEST_SIZE = 2**20, 64

# A value without a bound may be a feature or a factor. In 16 bits or TF32, larger ones than this
# magnify rounding errors beyond the tolerance.
_LARGEST_WHEN_ROUNDED = 7

# A fixed axis up to this size may list different things, such as a word and its tag. Each of them
# takes a search of up to 20 runs.
_MOST_COLUMNS = 16

Index = tuple[int | slice, ...]


def count_steps(hints: InputHints, sizes: Mapping[str, int]) -> int:
    """Return the size of the time axis. A fixed one is likely the longest but for the features."""
    shapes = [spec.shape or () for spec in hints.specs]
    fixed = (n for shape in shapes for n in shape[: max(2, len(shape) - 1)] if isinstance(n, int))
    return max([1, *([sizes[axis] for axis in hints.axes.time] or fixed)])


class LargerIntegers:
    """Makes larger values for one input.

    Args:
        accepts: says whether the model runs on some inputs.
        rounded: whether a model computes with less precision than float32's.
    """

    def __init__(
        self,
        spec: TensorSpec,
        hints: InputHints,
        accepts: Callable[[Arrays], bool],
        *,
        rounded: bool,
    ) -> None:
        self._spec, self._hints, self._accepts = spec, hints, accepts
        self._uses = hints.uses.get(spec.name, ())
        allocates = any(use.allocates for use in self._uses)
        self._limit = min(_LARGEST_SIZE if allocates else _LARGEST_ID, np.iinfo(spec.dtype).max)
        self._unbounded_limit = _LARGEST_WHEN_ROUNDED if rounded else self._limit

    def at(self, sizes: Mapping[str, int], inputs: Arrays) -> Iterator[tuple[NDArray[Any], str]]:
        """Yield values to try in place of the input's among `inputs`, each with a description."""
        name, steps = self._spec.name, count_steps(self._hints, sizes)
        span = value_range(self._spec, self._uses, sizes)
        if (span and self._hints.holds_lengths(name)) or not inputs[name].size:
            return
        known = max(int(span[1]), 1) if span else 1
        for label, column in self._columns(steps).items():
            shape = np.shape(inputs[name][column])
            if (greatest := self._greatest(inputs, column, known)) == self._limit:
                if known == 1 and self._may_be_mask(shape):
                    continue
                # The model sets no bound, so go as far as lengths would, or well past a table.
                greatest = min(max(steps, 2 * known), self._unbounded_limit)
            for top in sorted({min(steps, greatest), greatest}):
                if top > known:
                    values = _replaced(inputs[name], column, _spread(top, shape))
                    yield values, f"{label} up to {top}"

    def _may_be_mask(self, column_shape: tuple[int, ...]) -> bool:
        """Return whether a column has a value for each step, and not just one for each row."""
        shape, time = self._spec.shape or (), self._hints.axes.time
        is_matrix = sum(size > 1 for size in column_shape) > 1
        return is_matrix or (any(axis in time for axis in shape) if time else len(shape) > 1)

    def _columns(self, steps: int) -> dict[str, Index]:
        """Return the parts of the input that may each have a range of their own, by name."""
        name, shape = self._spec.name, self._spec.shape or ()
        for axis, size in reversed(list(enumerate(shape))):
            is_few = isinstance(size, int) and 1 < size <= _MOST_COLUMNS
            if is_few and len(shape) > 1 and (self._hints.axes.time or size != steps):
                before = (slice(None),) * axis
                return {f"{name}[{':, ' * axis}{i}]": (*before, i) for i in range(int(size))}
        return {name: ()}

    def _greatest(self, inputs: Arrays, column: Index, known: int) -> int:
        """Return the greatest value that the whole column may have, given that `known` is valid."""

        def is_refused(value: int) -> bool:
            name = self._spec.name
            return not self._accepts(inputs | {name: _replaced(inputs[name], column, value)})

        # Most searches end at one of the two extremes.
        if known >= self._limit or is_refused(known + 1):
            return known
        if not is_refused(self._limit):
            return self._limit
        return bisect.bisect_left(range(self._limit), True, lo=known + 2, key=is_refused) - 1


def _spread(top: int, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return whole numbers in random order, evenly spaced from `top` down to at least 1."""
    values = np.ceil(np.linspace(top, 0, math.prod(shape), endpoint=False))
    return np.random.default_rng(top).permutation(values).reshape(shape)


def _replaced(array: NDArray[Any], column: Index, values: NDArray[Any] | int) -> NDArray[Any]:
    result = array.copy()
    result[column] = values
    return result
