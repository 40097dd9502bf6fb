"""Reading --input, and making up the values and the inputs that it leaves out.

An input is given as a file (x=example.npy, inputs.npz) or as a shape (x=35x8x128, ids=35x8:int64).
"""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.files import existing_file
from trtrnn.export.base.specs import UNNAMED, Arrays, TensorSpec, is_batch, is_named
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.sample_inputs import axis_sizes, random_input
from trtrnn.export.tools.cli.parsing import parse_shape

_TYPES = ("float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")


class Blank(NamedTuple):
    """An input for which the user gave only a shape, and perhaps a type. It gets random values."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None = None


Given = Mapping[str, NDArray[Any] | Blank]


def read_inputs(texts: Sequence[str] | None) -> Given:
    given: dict[str, NDArray[Any] | Blank] = {}
    for text in texts or ():
        for name, value in _read(text).items():
            if name in given:
                raise ValueError(f"the input {name!r} is given twice")
            given[name] = value
    return given


def _read(text: str) -> Given:
    name, equals, value = text.partition("=")
    if text.lower().endswith(".npz") and (not equals or Path(text).exists()):
        return _arrays_in(Path(text))
    if not (name := name.strip()) or not value:
        raise ValueError(f"--input must be as in x=example.npy or x=35x8x128, got {text!r}")
    if re.search(r"[/.]", value) or Path(value).is_file():
        arrays = _arrays_in(Path(value).expanduser())
        if name not in arrays and len(arrays) != 1:
            raise ValueError(f"{value} must hold one array or {name!r}, got {list(arrays)}")
        return {name: arrays[name if name in arrays else next(iter(arrays))]}
    shape, _, dtype = value.partition(":")
    if dtype and dtype not in _TYPES:
        raise ValueError(f"the type of {name!r} must be one of {list(_TYPES)}, got {dtype!r}")
    return {name: Blank(parse_shape(shape), np.dtype(dtype) if dtype else None)}


def _arrays_in(path: Path) -> Arrays:
    try:
        loaded = np.load(existing_file(path), allow_pickle=False)
        arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"{path} is not a .npy or .npz file of numbers, or is cut short"
        ) from error
    return {name: a.astype(a.dtype.newbyteorder("="), "C") for name, a in arrays.items()}


def as_type(name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Cast an input to the model's type, and refuse if that changes more than a float's precision.

    NumPy creates float64 and int64 by default, so a user's file often has a wider type than the
    model.
    """
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "fiub":
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        if dtype.kind in "iub":
            if np.array_equal(cast, array):
                return cast
        elif np.array_equal(np.isfinite(cast), np.isfinite(array)):
            return cast
    raise TypeError(f"input {name!r} must be {dtype}, got {array.dtype} values that do not fit it")


def fill_blanks(
    given: Given, types: Mapping[str, np.dtype[Any]], time: int | None = None
) -> Arrays:
    """Return the inputs as arrays of the given types, with random values for each Blank.

    `time` is the longest that an input of sequence lengths may hold. If it is None, it is guessed
    from the shapes of the other inputs.
    """

    def steps(batch: tuple[int, ...]) -> int:
        if time is not None:
            return time
        # The first two axes of a sequence are time and batch in either order, so take the one that
        # is not the batch.
        leading = (value.shape[:2] for value in given.values() if len(value.shape) > 1)
        return next((sum(pair) - batch[0] for pair in leading if batch and batch[0] in pair), 1)

    return {
        name: random_input(
            TensorSpec(name, value.dtype or types[name], None), value.shape, steps(value.shape)
        )
        if isinstance(value, Blank)
        else as_type(name, value, types[name])
        for name, value in given.items()
    }


def sequence_length(runner: Runner, given: Given) -> int | None:
    """Return the size of the time axis, if the dynamic axes are a batch and exactly one other."""
    sizes = axis_sizes(given, {spec.name: spec.shape or () for spec in runner.inputs})
    lengths = [size for axis, size in sizes.items() if is_named(axis) and not is_batch(axis)]
    return lengths[0] if len(lengths) == 1 and any(map(is_batch, sizes)) else None


def checked_names(runner: Runner, given: Given) -> Given:
    for name in given.keys() - set(runner.input_names):
        raise ValueError(f"the inputs are {list(runner.input_names)}, got {name!r}")
    return given


def completed(
    runner: Runner, given: Given, sizes: Mapping[str, int], *, time: int, batch: int
) -> Arrays:
    """Return all of the model's inputs, with random values for those that are not given.

    A dynamic axis takes its size from `given`, or else from `sizes`. Failing both, it is `batch` if
    it is named like a batch or has no name, and `time` otherwise.
    """
    shapes = {spec.name: spec.shape or () for spec in runner.inputs}
    named = {axis for shape in shapes.values() for axis in shape if is_named(axis)}
    for axis in sizes.keys() - named:
        raise ValueError(f"the dynamic axes are {sorted(named)}, got {axis!r}")
    known = {**sizes, **axis_sizes(checked_names(runner, given), shapes), UNNAMED: batch}

    def blank(spec: TensorSpec) -> Blank:
        if spec.shape is None:
            raise ValueError(f"the file states no shape for {spec.name!r}. Give it with --input.")
        return Blank(
            tuple(
                axis
                if isinstance(axis, int)
                else known.get(axis, batch if is_batch(axis) else time)
                for axis in spec.shape
            )
        )

    every = {s.name: given[s.name] if s.name in given else blank(s) for s in runner.inputs}
    return fill_blanks(
        every, {s.name: s.dtype for s in runner.inputs}, sequence_length(runner, every)
    )
