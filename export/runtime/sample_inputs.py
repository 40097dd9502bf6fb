"""Making valid inputs of other sizes, from an example or from nothing."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import Arrays, Shape, TensorSpec, is_batch

Sizes = Mapping[str, int]  # by the name of the axis

# A longer axis makes checking slower, and seldom stricter.
LONG_ENOUGH = 64


def varied(array: NDArray[Any]) -> NDArray[Any]:
    """Without what would hide a fault: all zeros, or equal rows. Masks and counts stay."""
    if array.dtype.kind != "f" or (array.any() and (array == np.round(array)).all()):
        return array.copy()
    noise = np.random.default_rng(0).random(array.shape)
    return np.asarray(array * (1 - noise / 4) if array.any() else noise, array.dtype)


def other_sizes(example: Arrays, shapes: Mapping[str, Shape]) -> Iterator[Iterator[Arrays]]:
    """Candidates for a small check, then for a large one. A model may refuse some of them."""
    old = axis_sizes(example, shapes)
    if not old:
        return
    # Distinct sizes, so that two axes cannot be mixed up unseen.
    spare = (n for n in itertools.count(3) if n not in old.values())
    small = {axis: next(spare) for axis in sorted(old, key=lambda axis: not is_batch(axis))}
    # Axes that are equal in the example may have to stay so.
    tied = {axis: min(small[a] for a in old if old[a] == old[axis]) for axis in old}
    half = {axis: size // 2 + 1 for axis, size in old.items()}
    large = {axis: size + (1 if is_batch(axis) else 9) for axis, size in old.items()}
    capped = {a: min(n, LONG_ENOUGH + (1 if is_batch(a) else 9)) for a, n in large.items()}
    for choices in ((small, tied, half), (capped, large, {a: 2 * n for a, n in old.items()})):
        yield (
            resized(example, shapes, sizes, scale_lengths=scale)
            for sizes in choices
            if sizes != old
            for scale in (True, False)
        )


def axis_sizes(arrays: Mapping[str, Any], shapes: Mapping[str, Shape]) -> dict[str, int]:
    pairs = (
        pair for name in arrays for pair in zip(shapes[name], arrays[name].shape, strict=False)
    )
    return {axis: size for axis, size in pairs if isinstance(axis, str)}


def resized(
    example: Arrays, shapes: Mapping[str, Shape], sizes: Sizes, *, scale_lengths: bool = True
) -> Arrays:
    """Stretched like an image, which keeps ids valid, lengths sorted and padding at the end."""
    old, result = axis_sizes(example, shapes), {}
    for name, original in example.items():
        array = original
        for position, axis in enumerate(shapes[name]):
            if isinstance(axis, str):
                index = np.arange(sizes[axis]) * original.shape[position] // max(sizes[axis], 1)
                array = array.take(index, position)
        if array.ndim == 1 and array.dtype.kind in "iu" and original.size and array.size:
            longest = int(original.max())
            others = [a for a in old if a not in shapes[name] and old[a] >= longest > 0]
            if time := min(others, key=old.__getitem__, default=None):
                full = scale_lengths and longest == old[time]
                array = _lengths(array, sizes[time]) if full else np.minimum(array, sizes[time])
        result[name] = varied(array)
    return result


def _lengths(lengths: NDArray[Any], steps: int) -> NDArray[Any]:
    """The longest fills the sequence, as it did; and not all do, or padding would go untested."""
    if (lengths == lengths[0]).all():
        return np.maximum(steps - np.arange(len(lengths)), 1).astype(lengths.dtype)
    return np.asarray(-(-lengths.astype(np.int64) * steps // lengths.max()), lengths.dtype)


def invented(spec: TensorSpec, shape: tuple[int, ...], steps: int) -> NDArray[Any]:
    """Values that any model should take. `steps` bounds an input that is named like lengths."""
    random = np.random.default_rng(list(spec.name.encode()))
    if spec.dtype.kind in "iu" and "len" in spec.name.lower() and len(shape) == 1:
        return _lengths(np.ones(shape, spec.dtype), steps) if shape[0] else np.ones(0, spec.dtype)
    if spec.dtype.kind in "iub":  # the ids that every table has
        return random.integers(0, 2, shape).astype(spec.dtype)
    return np.asarray(random.standard_normal(shape)).astype(spec.dtype)
