"""Making up an input's values from what the model's graph shows about it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import Arrays, TensorSpec
from trtrnn.export.graph.input_hints import InputHints
from trtrnn.export.graph.input_values import Use
from trtrnn.export.runtime.sample_inputs import random_input


def made_up(
    spec: TensorSpec, shape: tuple[int, ...], sizes: Mapping[str, int], hints: InputHints
) -> NDArray[Any]:
    """Return values for one input, given the size of every dynamic axis.

    Lengths include the longest that is valid, and ids spread over their whole table. A single
    number that decides a branch gets the first value that it is compared with.
    """
    count, uses = math.prod(shape), hints.uses.get(spec.name, ())
    if span := value_range(spec, uses, sizes):
        low, high = span
        if hints.holds_lengths(spec.name):
            # The longest is not first, so that sorting the rows must change their order.
            values = np.roll(np.linspace(high, low, count, endpoint=False), 1)
        else:
            # Both ends come first, since a table that is cut or shifted shows there.
            random = np.random.default_rng([*spec.name.encode(), *shape])
            drawn = [high, low, *random.uniform(low, high, min(count, int(high - low)))][:count]
            every = count > high - low
            values = random.permutation(np.linspace(high, low, count) if every else drawn)
        whole = spec.dtype.kind != "f" or all(use.scale <= 1 for use in uses)
        return np.asarray(np.rint(values) if whole else values).astype(spec.dtype).reshape(shape)
    if count == 1 and (cases := case_values(spec, hints)):
        return np.full(shape, cases[0])
    # Where the graph shows nothing, or there is none, the input's name is the only clue.
    steps = min((sizes[axis] for axis in hints.axes.time if axis in sizes), default=1)
    return random_input(spec, shape, steps)


def made_positive(noise: Arrays) -> Arrays:
    """Return the noise moved to between 0 and 1, where roots and logarithms are defined."""
    return {name: np.asarray(1 / (1 + np.exp(-x)), x.dtype) for name, x in noise.items()}


def value_range(
    spec: TensorSpec, uses: Sequence[Use], sizes: Mapping[str, int]
) -> tuple[float, float] | None:
    """Return the least and the greatest value that suit all uses, or None if none sets a bound."""
    lows, highs = [0.0], []
    for use in uses:
        if size := sizes.get(use.size) if isinstance(use.size, str) else use.size:
            first = int(use.is_length)
            lows.append((first - use.offset) / use.scale)
            highs.append((first + size - 1 - use.offset) / use.scale)
    if not highs:
        return None
    low, high = max(lows), min(highs)
    if spec.dtype.kind != "f" or not any(use.is_length for use in uses):
        most = np.iinfo(spec.dtype).max if spec.dtype.kind in "iu" else math.inf
        low, high = math.ceil(low), min(math.floor(high), 1 if spec.dtype.kind == "b" else most)
    return min(low, high), high


def case_values(spec: TensorSpec, hints: InputHints) -> list[NDArray[Any]]:
    """Return the values that lead each way at the input's conditions, and that its type holds."""
    cases = hints.cases.get(spec.name, ())
    if spec.dtype.kind in "iu":
        limits = np.iinfo(spec.dtype)
        cases = [case for case in cases if limits.min <= case <= limits.max]
    elif spec.dtype.kind == "f":
        cases = [case for case in cases if abs(case) <= float(np.finfo(spec.dtype).max)]
    return [np.asarray(case).astype(spec.dtype) for case in cases]
