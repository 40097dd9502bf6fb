"""Making up inputs that a model accepts, for `trtrnn bench` and `trtrnn run`."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path

from trtrnn.export.base.specs import Arrays
from trtrnn.export.base.text import shell_word
from trtrnn.export.graph.input_hints import InputHints
from trtrnn.export.graph.probes import GUARD
from trtrnn.export.runtime.loading import is_engine
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.size_search import (
    USUAL_STEPS,
    Sizes,
    SizeSearch,
    guarded_runner,
    size_of_kind,
)
from trtrnn.export.runtime.tensorrt.record import read_record
from trtrnn.export.tools.cli.inputs import (
    Blank,
    Given,
    completed,
    given_sizes,
    hints_for,
    input_options,
    input_words,
    interpreted,
)


def accepted_inputs(file: Path, runner: Runner, given: Given, sizes: Sizes) -> Arrays:
    """Return inputs that the model accepts. What the user gave is never changed."""
    hints = hints_for(file, runner)
    given = interpreted(hints, given)
    inputs_at = functools.partial(completed, hints, given, time=USUAL_STEPS, batch=1)
    if is_engine(file):
        return inputs_at(_engine_sizes(file, runner, hints, given, sizes))
    arrays = inputs_at(sizes)
    with contextlib.suppress(ValueError):  # A file that runs on a GPU may not load on the CPU.
        runner = guarded_runner(file) or runner
    try:
        runner.run(arrays)
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split()).removesuffix(".")
        reason = "a GRU would get an empty sequence" if GUARD in reason else reason
    else:
        return arrays

    advice = f"Give inputs that it takes, as files or by changing these: {input_options(arrays)}"
    fixed = given_sizes(hints, given)
    known = sizes | fixed
    near = (
        size_of_kind(hints.axes.time, known, USUAL_STEPS),
        size_of_kind(hints.axes.batch, known, 1),
    )
    search = SizeSearch(runner, hints, inputs_at)
    if (found := search.nearest(known, *near)) is not None:
        return inputs_at(found)
    if sizes and (found := search.nearest(fixed, *near)):
        advice = f"It takes: {_options({axis: found[axis] for axis in sizes})}"
    raise ValueError(f"the model refuses {' '.join(input_words(arrays))}: {reason}. {advice}")


def _engine_sizes(
    file: Path, runner: Runner, hints: InputHints, given: Given, sizes: Sizes
) -> Sizes:
    """Take the other axes from the opt shapes of the first profile that holds the user's sizes."""
    record = read_record(file)
    fixed = record.get("fixed_axes", {}) if record else {}
    dynamic = {axis for spec in hints.specs for axis in spec.shape or ()}
    for axis in (sizes.keys() & fixed.keys()) - dynamic:
        if sizes[axis] != fixed[axis]:
            raise ValueError(
                f"the engine was built for one size of {axis!r}, and refuses {sizes[axis]}. "
                f"It takes: {_options({axis: fixed[axis]})}"
            )
        sizes = {other: size for other, size in sizes.items() if other != axis}
    known = sizes | given_sizes(hints, given)
    bounds = [
        [given_sizes(hints, {n: Blank(each[i]) for n, each in profile.items()}) for i in range(3)]
        for profile in runner.profiles
    ]
    for low, opt, high in bounds:
        if all(low.get(axis, size) <= size <= high.get(axis, size) for axis, size in known.items()):
            return opt | sizes
    if not bounds or not sizes:
        return sizes  # The runner says which of the given inputs is out of range.
    low, _, high = bounds[0]
    nearest = {a: min(max(n, low.get(a, n)), high.get(a, n)) for a, n in sizes.items()}
    if nearest == sizes:
        return sizes
    raise ValueError(
        f"no profile of the engine holds {' '.join(f'{a}={n}' for a, n in sizes.items())}. "
        f"It takes: {_options(nearest)}"
    )


def _options(sizes: Mapping[str, int]) -> str:
    return " ".join(f"--shape {shell_word(f'{axis}={size}')}" for axis, size in sizes.items())
