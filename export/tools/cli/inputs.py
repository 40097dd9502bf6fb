"""Reading --input, and making up the values and the inputs that it leaves out.

An input is given as a file (x=example.npy, inputs.npz), as a shape (x=35x8x128, ids=35x8:int64) or
as a scalar's value (rate=16000, speed=1.5, rate=scalar:16000).
"""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import Arrays, TensorSpec, fits
from trtrnn.export.base.text import shell_word
from trtrnn.export.graph.input_hints import InputHints, guess_hints, read_hints
from trtrnn.export.runtime.loading import is_engine
from trtrnn.export.runtime.made_up_inputs import made_up
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.sample_inputs import axis_sizes, random_input
from trtrnn.export.runtime.size_search import size_of_kind, sizes_at
from trtrnn.export.tools.cli.array_files import read_arrays
from trtrnn.export.tools.cli.parsing import parse_shape

_TYPES = ("float32", "float64", "float16", "int64", "int32", "int16", "int8", "uint8", "bool")
_SCALAR = "scalar:"
_NUMBER = re.compile(r"true|false|[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)


class Blank(NamedTuple):
    """An input for which the user gave only a shape, and perhaps a type. It gets made-up values."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None = None
    is_bare: bool = False
    """Whether the shape was one number with no brackets, which for a scalar input is its value."""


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
        return read_arrays(Path(text))
    if not (name := name.strip()) or not value:
        raise ValueError(f"--input must be as in x=example.npy or x=35x8x128, got {text!r}")
    literal, _, type_name = value.removeprefix(_SCALAR).partition(":")
    is_scalar, is_number = value.startswith(_SCALAR), _NUMBER.fullmatch(literal.strip())
    if Path(value).is_file() or (re.search(r"[/.]", value) and not (is_scalar or is_number)):
        arrays = read_arrays(Path(value).expanduser(), name)
        if name not in arrays and len(arrays) != 1:
            raise ValueError(f"{value} must hold one array or {name!r}, got {list(arrays)}")
        return {name: arrays[name if name in arrays else next(iter(arrays))]}
    if type_name and type_name not in _TYPES:
        raise ValueError(f"the type of {name!r} must be one of {list(_TYPES)}, got {type_name!r}")
    dtype, is_bare = np.dtype(type_name) if type_name else None, literal.strip().isdecimal()
    if is_scalar or (is_number and not is_bare):
        scalar = _scalar(name, literal.strip())
        return {name: scalar if dtype is None else as_type(name, scalar, dtype)}
    return {name: Blank(parse_shape(literal), dtype, is_bare)}


def _scalar(name: str, text: str) -> NDArray[Any]:
    if text.lower() in ("true", "false"):
        return np.asarray(text.lower() == "true")
    if not _NUMBER.fullmatch(text) or math.isinf(float(text)):
        raise ValueError(
            f"the scalar {name!r} must be a number such as 16000, true or false, got {text!r}"
        )
    is_int64 = text.lstrip("+-").isdecimal() and -(2**63) <= int(text) < 2**63
    return np.asarray(int(text) if is_int64 else float(text))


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


def fill_blanks(given: Given, types: Mapping[str, np.dtype[Any]]) -> Arrays:
    """Return the inputs as arrays of the given types, for a model that has no graph to ask.

    Each Blank gets random values, which are lengths if its name says so.
    """

    def steps(batch: tuple[int, ...]) -> int:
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


def hints_for(file: Path, runner: Runner) -> InputHints:
    """Return what is known about the inputs of the file that `runner` has loaded."""
    return guess_hints(runner.inputs) if is_engine(file) else read_hints(file)


def interpreted(hints: InputHints, given: Given) -> Given:
    """Check the names, and give each input of one element the number that the user wrote."""
    specs = {spec.name: spec for spec in hints.specs}
    result = dict(given)
    for name, value in given.items():
        if name not in specs:
            raise ValueError(f"the inputs are {list(specs)}, got {name!r}")
        if (shape := specs[name].shape) is None:
            continue
        ones = (1,) * len(shape)
        if not isinstance(value, Blank):
            result[name] = value.reshape(ones) if not value.shape and fits(ones, shape) else value
        elif value.shape == ones and hints.holds_lengths(name):
            continue  # For the lengths of a single row, 1 is the shape, as 3 is for three rows.
        elif value.is_bare and tuple(shape) == ones:
            result[name] = _scalar(name, str(value.shape[0])).reshape(ones)
    return result


def given_sizes(hints: InputHints, given: Given) -> dict[str, int]:
    """Return the size of each dynamic axis that the given inputs have."""
    return axis_sizes(given, {spec.name: spec.shape or () for spec in hints.specs})


def all_sizes(
    hints: InputHints, known: Mapping[str, int], *, time: int, batch: int
) -> dict[str, int]:
    """Return a size for every dynamic axis. An unknown one follows a known one of its kind."""
    steps = size_of_kind(hints.axes.time, known, time)
    return sizes_at(hints, known, steps, size_of_kind(hints.axes.batch, known, batch))


def completed(
    hints: InputHints, given: Given, sizes: Mapping[str, int], *, time: int, batch: int
) -> Arrays:
    """Return all of the model's inputs, with made-up values for those that are not given.

    A dynamic axis takes its size from `given`, or else from `sizes`. Failing both, it has the size
    `time` or `batch` if it is such an axis, and otherwise the one that the file asks for.
    """
    named = {axis for spec in hints.specs for axis in spec.shape or () if isinstance(axis, str)}
    for axis in sizes.keys() - named:
        raise ValueError(f"the dynamic axes are {sorted(named)}, got {axis!r}")
    given = interpreted(hints, given)
    known = all_sizes(hints, {**sizes, **given_sizes(hints, given)}, time=time, batch=batch)

    def array(spec: TensorSpec) -> NDArray[Any]:
        if (value := given.get(spec.name)) is None:
            if spec.shape is None:
                raise ValueError(
                    f"the file states no shape for {spec.name!r}. Give it with --input."
                )
            value = Blank(tuple(known[a] if isinstance(a, str) else a for a in spec.shape))
        if isinstance(value, Blank):
            return made_up(
                spec._replace(dtype=value.dtype or spec.dtype), value.shape, known, hints
            )
        return as_type(spec.name, value, spec.dtype)

    return {spec.name: array(spec) for spec in hints.specs}


def input_words(arrays: Arrays) -> list[str]:
    """Return each input as --input would give it: a scalar by its value, and others by shape."""
    return [
        f"{name}={str(array).lower() if not array.shape else 'x'.join(map(str, array.shape))}"
        for name, array in arrays.items()
    ]


def input_options(arrays: Arrays) -> str:
    """Return the options that give inputs like these, ready to be pasted into a command."""
    # Without brackets, the shape of a vector of one element could be read as its value.
    texts = (
        f"{name}=[1]" if array.shape == (1,) else text
        for (name, array), text in zip(arrays.items(), input_words(arrays), strict=True)
    )
    return " ".join(f"-i {shell_word(text)}" for text in texts)
