"""Choosing the inputs at which `trtrnn verify` compares, and finding sizes that a model accepts."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.specs import Arrays, Profile, TensorSpec, is_batch
from trtrnn.export.graph.input_hints import InputHints
from trtrnn.export.runtime.comparison import TOLERANCE
from trtrnn.export.runtime.larger_integers import LargerIntegers, count_steps
from trtrnn.export.runtime.made_up_inputs import case_values, made_positive, value_range
from trtrnn.export.runtime.sample_inputs import resized
from trtrnn.export.tools.cli.comparing import Comparison, Outcome, Skip
from trtrnn.export.tools.cli.inputs import (
    Blank,
    Given,
    all_sizes,
    completed,
    given_sizes,
    input_options,
    input_words,
)

Sizes = Mapping[str, int]

# These (time, batch) sizes cover one frame, odd sizes, and runs long enough for errors to add up.
_TYPICAL = (7, 3)
_SIZES = ((1, 1), _TYPICAL, (200, 2), (1000, 2))

# A refused length gives way to the nearest of these. They are multiples of the usual strides and
# frames, and reach a second of audio.
_LENGTHS = sorted(
    {odd << shift for odd in (1, 3, 5, 15, 25) for shift in range(12) if odd << shift <= 2048}
    | {4096, 8192, 16384}
)

# A long sequence is shortened until its inputs have no more elements than this. The layers' results
# are often a hundred times larger, and the system may kill a process that asks for too much.
_MOST_ELEMENTS = 2**24

# Each of these limits trades a more thorough check against the time that it takes.
_MOST_SETTINGS, _MOST_CRITICAL_SIZES, _MOST_RUNS_FOR_IDS = 64, 24, 16


class _Trial(NamedTuple):
    sizes: Sizes
    inputs: Arrays


class Trials:
    """Runs a comparison at several sizes, and on each side of the model's conditions.

    A setting gives one value to each input that decides a branch, unless the user gave that input.
    """

    def __init__(
        self, comparison: Comparison, hints: InputHints, given: Given, profiles: Sequence[Profile]
    ) -> None:
        self._comparison, self._hints, self._given = comparison, hints, given
        self._profiles, self._fixed = profiles, given_sizes(hints, given)
        self._example = completed(hints, given, {}, time=_TYPICAL[0], batch=1)
        self._free = [s for s in hints.specs if isinstance(given.get(s.name, Blank(())), Blank)]
        self._refusals: dict[str, str | None] = {}
        self._accepted: list[_Trial] = []
        self._own_sizes = self._near(_TYPICAL[0], 1, self._fixed) if self._fixed else []

    def run(self) -> None:
        """Run all trials. Raise a ValueError if none compares, or the user's own is refused."""
        self._at_all_sizes({})
        for setting in self._settings():
            before = self._comparison.count_never_ran()
            self._first_accepted(self._size_choices([_TYPICAL])[0], setting)
            if self._comparison.count_never_ran() < before:
                self._at_all_sizes(setting)
        if not any(not self._fixed or trial.sizes in self._own_sizes for trial in self._accepted):
            raise ValueError(self._refusal())
        for spec in self._free:
            if self._hints.holds_lengths(spec.name):
                self._with_shorter_lengths(spec)
            elif spec.name in self._hints.uses:
                self._with_remaining_ids(spec)
            if spec.dtype.kind in "iu" and self._comparison.checks_indices:
                self._with_larger_integers(spec)
        if not self._comparison.checks:
            raise ValueError(
                "nothing was compared, since every output is NaN or infinite for all inputs that "
                "were tried. Give real ones with --input NAME=FILE.npy."
            )

    def _refusal(self) -> str:
        reason = self._refusals.get(_label(self._example, "")) or self._comparison.skipped[0].reason
        what = "the given inputs" if self._fixed else "all inputs that were made up"
        return (
            f"the reference refuses {what}: {reason}\nGive ones that it takes, as files or by "
            f"changing these shapes and values: {input_options(self._example)}"
        )

    def _at_all_sizes(self, setting: Arrays) -> None:
        for choices in self._size_choices(_SIZES):
            self._first_accepted(choices, setting, report=True)
        if self._profiles:  # Other sizes might be outside an engine's ranges.
            return
        axes = self._hints.axes
        if not axes.time and not all(map(is_batch, axes.batch)):  # That batch may really be time.
            self._first_accepted([self._sizes(1, _SIZES[-1][0])], setting)
        critical = [size for size in self._hints.critical_sizes if size <= _LENGTHS[-1]]
        for size in critical[-_MOST_CRITICAL_SIZES:]:
            self._first_accepted([self._sizes(size, rows) for rows in self._rows(1)], setting)
            self._first_accepted([self._sizes(_TYPICAL[0], size)], setting)

    def _size_choices(self, wanted: Sequence[tuple[int, int]]) -> list[list[Sizes]]:
        """Return lists of sizes, of each of which the first that is accepted will do."""
        own = [self._own_sizes] if self._fixed else []
        if self._profiles:
            return own or [[sizes] for sizes in self._profile_sizes()]
        return own + [self._near(time, batch) for time, batch in wanted]

    def _profile_sizes(self) -> Iterator[Sizes]:
        for profile, bound in itertools.product(self._profiles, range(3)):
            blanks = {name: Blank(bounds[bound]) for name, bounds in profile.items()}
            yield self._sizes(1, 1, given_sizes(self._hints, blanks))

    def _near(self, time: int, batch: int, fixed: Sizes | None = None) -> list[Sizes]:
        """Return these sizes, and then those to try in their place, best first."""
        own = [size for axis, size in self._fixed.items() if axis in self._hints.axes.time]
        lengths = sorted({*_LENGTHS, *(size << shift for size in own for shift in range(4))})
        shorter = [length for length in reversed(lengths) if length < time]
        longer = [length for length in lengths if length > time]
        # A model that has a greatest length is spared the far longer ones.
        close = [length for length in longer if length <= 2 * time]
        order = [time, *longer, *shorter] if time <= _TYPICAL[0] else [time, *close, *shorter]
        return [self._sizes(t, rows, fixed) for t in order for rows in self._rows(batch)]

    def _rows(self, batch: int) -> list[int]:
        own = [size for axis, size in self._fixed.items() if axis in self._hints.axes.batch]
        return list(dict.fromkeys([batch, *own, *self._hints.axes.state_rows, 1, 2]))

    def _sizes(self, time: int, batch: int, fixed: Sizes | None = None) -> Sizes:
        others = {a: n for a, n in self._fixed.items() if a in self._hints.axes.sizes}
        return all_sizes(self._hints, {**others, **(fixed or {})}, time=time, batch=batch)

    def _settings(self) -> Iterator[Arrays]:
        """Yield settings in which ever more inputs differ from their usual values."""
        cases = {
            spec.name: values
            for spec in self._free
            if (
                values := [v for v in case_values(spec, self._hints) if not self._is_usual(spec, v)]
            )
        }
        settings = (
            dict(zip(names, values, strict=True))
            for count in range(1, len(cases) + 1)
            for names in itertools.combinations(cases, count)
            for values in itertools.product(*(cases[name] for name in names))
        )
        return itertools.islice(settings, _MOST_SETTINGS)

    def _is_usual(self, spec: TensorSpec, value: NDArray[Any]) -> bool:
        is_single = all(size == 1 for size in spec.shape or ())
        return is_single and bool((self._example[spec.name] == value).all())

    def _first_accepted(
        self, choices: Sequence[Sizes], setting: Arrays, *, report: bool = False
    ) -> None:
        skip: Skip | None
        for index, sizes in enumerate(self._within_reach(choices)):
            if sizes not in self._own_sizes and self._is_too_large(sizes):
                skip = Skip(" ".join(f"{a}={n}" for a, n in sizes.items()), "it is too large")
            else:
                inputs, note = self._inputs_at(sizes), []
                for name, value in setting.items():
                    inputs[name] = np.full(inputs[name].shape, value)
                    note += [f"{name} all {value}"] * (inputs[name].ndim > 0)
                if (skip := self._check(_Trial(sizes, inputs), ", ".join(note))) is None:
                    return
            if report and index == 0 and skip not in self._comparison.skipped:
                self._comparison.skipped.append(skip)

    def _within_reach(self, choices: Sequence[Sizes]) -> list[Sizes]:
        """Leave out lengths far beyond any that was accepted or asked for.

        Those are slow, and a model that has taken a short sequence refuses for another reason.
        """
        if not self._accepted:
            return list(choices)
        near = (choices[0], *(trial.sizes for trial in self._accepted))
        most = 4 * max((size for sizes in near for size in sizes.values()), default=1)
        return [sizes for sizes in choices if all(size <= most for size in sizes.values())]

    def _check(self, trial: _Trial, note: str) -> Skip | None:
        if (label := _label(trial.inputs, note)) not in self._refusals:
            self._refusals[label] = self._compare(trial, note)
        reason = self._refusals[label]
        return None if reason is None else Skip(label, reason)

    def _compare(self, trial: _Trial, note: str) -> str | None:
        """Compare, with positive noise if that gives fewer NaNs, or return the reason to skip."""
        if isinstance(outcome := self._comparison.run(trial.inputs), str):
            return outcome
        if outcome.lost and (noise := self._signed_noise(trial.inputs)):
            positive = trial._replace(inputs=trial.inputs | made_positive(noise))
            retry = self._comparison.run(positive.inputs)
            if isinstance(retry, Outcome) and retry.lost < outcome.lost:
                trial, outcome = positive, retry
                note = f"{note}, positive" if note else "positive"
        self._comparison.add(_label(trial.inputs, note), outcome)
        self._accepted.append(trial)
        return None

    def _signed_noise(self, inputs: Arrays) -> Arrays:
        """Return the made-up floats that have negative values, unless those decide a branch."""
        floats = (spec for spec in self._free if spec.dtype.kind == "f")
        return {
            spec.name: x
            for spec in floats
            if (x := inputs[spec.name]).min(initial=0) < 0
            and not np.isin(x, case_values(spec, self._hints)).all()
        }

    def _is_too_large(self, sizes: Sizes) -> bool:
        def count(sizes: Sizes) -> int:
            shapes = (spec.with_sizes(sizes).shape or () for spec in self._hints.specs)
            return sum(math.prod(map(int, shape)) for shape in shapes)

        return not self._profiles and count(sizes) > max(_MOST_ELEMENTS, count(self._sizes(1, 1)))

    def _inputs_at(self, sizes: Sizes) -> Arrays:
        """Return the user's arrays stretched to these sizes, and made-up values for the rest."""
        given, hints = dict(self._given), self._hints
        if any(sizes[axis] != size for axis, size in self._fixed.items()):
            shapes = {spec.name: spec.shape or () for spec in hints.specs}
            stretched = resized(self._example, shapes, sizes)
            for spec in (spec for spec in hints.specs if spec.name in given and spec.shape):
                if spec in self._free or hints.holds_lengths(spec.name):
                    del given[spec.name]
                elif spec.with_sizes(sizes) != spec:
                    given[spec.name] = stretched[spec.name]
        return completed(hints, given, sizes, time=1, batch=1)

    def _with_shorter_lengths(self, spec: TensorSpec) -> None:
        """Check once with no row at its full length, or a single row would never be padded."""
        for sizes, inputs in self._accepted:
            span = value_range(spec, self._hints.uses[spec.name], sizes)
            if span and 0 < 2 * span[0] < span[1]:
                lengths = inputs[spec.name]
                halved = np.maximum(lengths / 2, span[0])
                whole = np.array_equal(lengths, np.round(lengths)) and span[0] >= 1
                shorter = np.asarray(np.ceil(halved) if whole else halved).astype(lengths.dtype)
                self._check(_Trial(sizes, inputs | {spec.name: shorter}), f"{spec.name} halved")
                return

    def _with_remaining_ids(self, spec: TensorSpec) -> None:
        """Go on through a table that has more rows than the checks so far had ids."""
        sizes, inputs = max(self._accepted, key=lambda trial: trial.inputs[spec.name].size)
        span, ids = value_range(spec, self._hints.uses[spec.name], sizes), inputs[spec.name]
        if span is None or not ids.size or span[1] - span[0] > _MOST_ELEMENTS:
            return
        seen = np.concatenate([trial.inputs[spec.name].ravel() for trial in self._accepted])
        left = np.setdiff1d(np.arange(span[0], span[1] + 1), seen).astype(ids.dtype)
        if len(left) > (most := _MOST_RUNS_FOR_IDS * ids.size):
            left = left[np.linspace(0, len(left) - 1, most).astype(int)]
        for start in range(0, len(left), ids.size):
            more = np.resize(left[start : start + ids.size], ids.shape)
            self._check(
                _Trial(sizes, inputs | {spec.name: more}), f"{spec.name} from {left[start]}"
            )

    def _with_larger_integers(self, spec: TensorSpec) -> None:
        """Go beyond the values that the graph shows to be valid, as far as the reference allows."""

        def steps(trial: _Trial) -> int:
            return count_steps(self._hints, trial.sizes)

        short = min(self._accepted, key=lambda trial: abs(math.log(steps(trial) / _TYPICAL[0])))
        long = max(self._accepted, key=steps)
        rounded = self._comparison.tolerance > TOLERANCE
        search = LargerIntegers(spec, self._hints, self._comparison.accepts, rounded=rounded)
        for sizes, inputs in [short] if short is long else [short, long]:
            for values, note in search.at(sizes, inputs):
                self._check(_Trial(sizes, inputs | {spec.name: values}), note)


def _label(inputs: Arrays, note: str) -> str:
    return " ".join(input_words(inputs)) + (f" ({note})" if note else "")
