"""Making inputs that a model will accept, by resizing an example or from random values.

An axis is identified by its name, such as "time", so that it changes in all inputs at once.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import Arrays, Shape, TensorSpec, is_batch

# The size of each dynamic axis, by its name.
Sizes = Mapping[str, int]

# The size to which long axes are cut. A larger one makes checks slower, and seldom finds more.
LONG_ENOUGH = 64

# The large check adds this much to a batch axis, and to any other. More would make it slower.
_EXTRA_ROWS, _EXTRA_STEPS = 1, 9


def perturbed(array: NDArray[Any]) -> NDArray[Any]:
    """Return a copy with noise added, since all zeros or equal rows could hide a wrong graph.

    Integers and nonzero arrays of whole numbers stay as they are, as they may be ids, counts or
    masks.
    """
    if array.dtype.kind != "f" or (array.any() and (array == np.round(array)).all()):
        return array.copy()
    noise = np.random.default_rng(0).random(array.shape)
    return np.asarray(array * (1 - noise / 4) if array.any() else noise, array.dtype)


def other_sizes(example: Arrays, shapes: Mapping[str, Shape]) -> Iterator[Iterator[Arrays]]:
    """Yield two series of resized examples: one for a small check, and one for a large check.

    A model may refuse some sizes, so the caller takes from each series the first that it accepts.
    """
    old = axis_sizes(example, shapes)
    if not old:
        return
    # Each axis gets a size of its own, so that a graph that swaps two axes fails the check.
    unused = (n for n in itertools.count(3) if n not in old.values())
    small = {axis: next(unused) for axis in sorted(old, key=lambda axis: not is_batch(axis))}
    # The second choice is for a model that needs axes to stay equal if they are so in the example.
    equal_kept = {axis: min(small[a] for a in old if old[a] == old[axis]) for axis in old}
    half = {axis: size // 2 + 1 for axis, size in old.items()}
    growth = {axis: _EXTRA_ROWS if is_batch(axis) else _EXTRA_STEPS for axis in old}
    capped = {axis: min(size, LONG_ENOUGH) + growth[axis] for axis, size in old.items()}
    large = {axis: size + growth[axis] for axis, size in old.items()}
    double = {axis: 2 * size for axis, size in old.items()}
    for choices in ((small, equal_kept, half), (capped, large, double)):
        yield (
            resized(example, shapes, sizes, scale_lengths=scale)
            for sizes in choices
            if sizes != old
            for scale in (True, False)
        )


def axis_sizes(arrays: Mapping[str, Any], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Return the size that each named axis of `shapes` has in `arrays`."""
    pairs = (
        pair for name in arrays for pair in zip(shapes[name], arrays[name].shape, strict=False)
    )
    return {axis: size for axis, size in pairs if isinstance(axis, str)}


def resized(
    example: Arrays, shapes: Mapping[str, Shape], sizes: Sizes, *, scale_lengths: bool = True
) -> Arrays:
    """Return the example with its named axes resampled to `sizes`.

    Slices are repeated or dropped, as in nearest-neighbour scaling of an image. That keeps ids
    valid, lengths sorted and padding at the end.

    Sequence lengths must also follow the new time axis. They are clipped to it, or with
    `scale_lengths` they are scaled to fill it, if the longest filled the old one.
    """
    old, result = axis_sizes(example, shapes), {}
    for name, original in example.items():
        array = original
        for position, axis in enumerate(shapes[name]):
            if isinstance(axis, str):
                index = np.arange(sizes[axis]) * original.shape[position] // max(sizes[axis], 1)
                array = array.take(index, position)
        # Any vector of integers may be lengths. Its time is the shortest axis that they fit in.
        if array.ndim == 1 and array.dtype.kind in "iu" and original.size and array.size:
            longest = int(original.max())
            others = [a for a in old if a not in shapes[name] and old[a] >= longest > 0]
            if time := min(others, key=old.__getitem__, default=None):
                full = scale_lengths and longest == old[time]
                array = _fit_lengths(array, sizes[time]) if full else np.minimum(array, sizes[time])
        result[name] = perturbed(array)
    return result


def _fit_lengths(lengths: NDArray[Any], steps: int) -> NDArray[Any]:
    """Scale the lengths so that the longest is `steps`.

    Lengths that are all equal are made to decrease instead, or no check would meet padding.
    """
    if (lengths == lengths[0]).all():
        return np.maximum(steps - np.arange(len(lengths)), 1).astype(lengths.dtype)
    return np.asarray(-(-lengths.astype(np.int64) * steps // lengths.max()), lengths.dtype)


def random_input(spec: TensorSpec, shape: tuple[int, ...], steps: int) -> NDArray[Any]:
    """Return random values that any model should accept.

    An integer vector with "len" in its name gets sequence lengths of at most `steps`.
    """
    random = np.random.default_rng(list(spec.name.encode()))
    if spec.dtype.kind in "iu" and "len" in spec.name.lower() and len(shape) == 1:
        ones = np.ones(shape, spec.dtype)
        return _fit_lengths(ones, steps) if ones.size else ones
    # An embedding table of any useful size has the ids 0 and 1.
    if spec.dtype.kind in "iub":
        return random.integers(0, 2, shape).astype(spec.dtype)
    return np.asarray(random.standard_normal(shape)).astype(spec.dtype)
