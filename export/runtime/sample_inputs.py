"""Making inputs that a model will accept, by resizing an example or from random values.

An axis is identified by its name, such as "time", so that it changes in all inputs at once.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import Arrays, Shape, TensorSpec

# The size of each dynamic axis, by its name.
Sizes = Mapping[str, int]


def perturbed(array: NDArray[Any]) -> NDArray[Any]:
    """Return a copy with noise added, since all zeros or equal rows could hide a wrong graph.

    Integers and nonzero arrays of whole numbers stay as they are, as they may be ids, counts or
    masks. So does a vector whose maximum is 1, which may be lengths as fractions of the longest.
    """
    if array.dtype.kind != "f" or (
        array.any() and (_is_whole(array) or (array.ndim == 1 and array.max() == 1))
    ):
        return array.copy()
    noise = np.random.default_rng(0).random(array.shape)
    return np.asarray(array * (1 - noise / 4) if array.any() else noise, array.dtype)


def _is_whole(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "iuf" and bool((np.isfinite(array) & (array == array.round())).all())


def axis_sizes(arrays: Mapping[str, Any], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Return the size that each named axis of `shapes` has in `arrays`."""
    pairs = (
        pair for name in arrays for pair in zip(shapes[name], arrays[name].shape, strict=False)
    )
    return {axis: size for axis, size in pairs if isinstance(axis, str)}


def resized(
    example: Arrays,
    shapes: Mapping[str, Shape],
    sizes: Sizes,
    *,
    scale_lengths: bool = True,
    perturb: bool = True,
) -> Arrays:
    """Return the example with its named axes resampled to `sizes`.

    Slices are repeated or dropped, as in nearest-neighbour scaling of an image. That keeps ids
    valid, lengths sorted and padding at the end.

    Sequence lengths must also follow the new time axis. They are clipped to it, or with
    `scale_lengths` they are scaled with it.
    """
    old, result = axis_sizes(example, shapes), {}
    for name, original in example.items():
        array = original
        for position, axis in enumerate(shapes[name]):
            if isinstance(axis, str):
                index = np.arange(sizes[axis]) * original.shape[position] // max(sizes[axis], 1)
                array = array.take(index, position)
        # Any vector of whole numbers may be lengths, of any other axis that they fit in.
        if array.ndim == 1 and original.size and array.size and _is_whole(original):
            longest = int(original.max())
            others = [a for a in old if a not in shapes[name] and old[a] >= longest > 0]
            if others and scale_lengths:
                time = min(others, key=old.__getitem__)
                array = _fit_lengths(array, -(-longest * sizes[time] // old[time]))
            elif others:
                array = array.clip(None, min(longest, *(sizes[axis] for axis in others)))
        result[name] = perturbed(array) if perturb else array
    return result


def _fit_lengths(lengths: NDArray[Any], steps: int) -> NDArray[Any]:
    """Scale the lengths so that the longest is `steps`.

    Lengths that are all equal are made to decrease instead, or no check would meet padding.
    """
    if (lengths == lengths[0]).all():
        return np.maximum(steps - np.arange(len(lengths)), 1).astype(lengths.dtype)
    return np.asarray(-(-lengths.astype(np.int64) * steps // (lengths.max() or 1)), lengths.dtype)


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
