"""Suggesting ranges that a model accepts, as options that can be pasted into a command."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from trtrnn.export.base.specs import Arrays, Profile, TensorSpec
from trtrnn.export.base.text import shell_word
from trtrnn.export.graph.derived_axes import derived_sizes
from trtrnn.export.graph.input_hints import InputHints, guess_hints, read_hints
from trtrnn.export.runtime.made_up_inputs import made_up
from trtrnn.export.runtime.onnxruntime import OnnxRunner
from trtrnn.export.runtime.size_search import (
    ROUND_SIZES,
    USUAL_STEPS,
    Sizes,
    SizeSearch,
    guarded_runner,
    size_of_kind,
    sizes_at,
)

# The (min, opt, max) sizes of each axis.
AxisRanges = Mapping[str, tuple[int, ...]]

_USUAL_TIME, _USUAL_BATCH = (1, USUAL_STEPS, 1024), (1, 8, 32)

_MOST_COUNTED = 512  # The search for the least length tries every one up to this.


class RangeAdvisor:
    """Advises on the ranges for one file. It reads and runs the file only once it is asked."""

    def __init__(self, source: Path, inputs: Sequence[TensorSpec], constants: Arrays) -> None:
        self._source, self._inputs, self._constants = source, inputs, constants

    @functools.cached_property
    def hints(self) -> InputHints:
        with contextlib.suppress(ValueError):  # TensorRT takes some files that onnx_ir does not.
            return read_hints(self._source)
        return guess_hints(self._inputs)

    @functools.cached_property
    def _search(self) -> SizeSearch | None:
        # A machine that builds may lack ONNX Runtime, and a file may need plugins or a GPU.
        with contextlib.suppress(ValueError, ImportError):
            if all(spec.shape is not None for spec in self._inputs):
                runner = guarded_runner(self._source) or OnnxRunner(
                    self._source, native=True, threads=None
                )
                return SizeSearch(runner, self.hints, self._inputs_at)
        return None

    def _inputs_at(self, sizes: Sizes) -> Arrays:
        return {
            spec.name: made_up(
                spec, tuple(map(int, spec.with_sizes(sizes).shape or ())), sizes, self.hints
            )
            for spec in self.hints.specs
        } | self._constants

    def for_missing(self, given: AxisRanges) -> str:
        """Return a sentence with a range for every axis that has none."""
        found, caveat = self._accepted_ranges(given), ""
        if not found:
            axes = self.hints.axes
            usual = dict.fromkeys(axes.time, _USUAL_TIME) | dict.fromkeys(axes.batch, _USUAL_BATCH)
            found = self._needed(usual, given)
            caveat = " These sizes are only examples, since ONNX Runtime could not run the model."
        return f"Add {_options(found)} (in Python, add {_literal(found)} to shapes).{caveat}"

    def for_refused(self, profiles: Sequence[Profile]) -> str:
        """Return a sentence with better ranges if the model refuses a bound, or else nothing."""
        if (search := self._search) is None:
            return ""
        shapes = {spec.name: spec.shape or () for spec in self.hints.specs}
        fixed = _axis_sizes(shapes, {name: a.shape for name, a in self._constants.items()})
        for profile in profiles:
            for bound in range(3):
                sizes = _axis_sizes(shapes, {name: each[bound] for name, each in profile.items()})
                if search.verdict(fixed | sizes) is False and (
                    found := self._accepted_ranges({axis: (n,) * 3 for axis, n in fixed.items()})
                ):
                    refused = " ".join(f"{axis}={size}" for axis, size in sizes.items())
                    return f"It refuses {refused}, and takes {_options(found)} instead."
        return ""

    def _accepted_ranges(self, given: AxisRanges) -> AxisRanges:
        """Return a range for each axis that needs one, or nothing if no size is accepted."""
        search, axes = self._search, self.hints.axes
        known = {axis: opt for axis, (_, opt, _) in given.items()}
        steps, rows = (
            size_of_kind(axes.time, known, USUAL_STEPS),
            size_of_kind(axes.batch, known, 1),
        )
        if search is None or (base := search.nearest(known, steps, rows)) is None:
            return {}
        base = {
            axis: base[axis] for axis in (*self._needed(dict.fromkeys(base, ()), given), *known)
        }

        def accepts(change: Mapping[str, int]) -> bool:
            if any(size % axes.frame for axis, size in change.items() if axis in axes.time):
                return False
            return bool(search.verdict(sizes_at(self.hints, {**base, **change}, 1, 1)))

        ranges: dict[str, tuple[int, ...]] = {axis: (size,) * 3 for axis, size in base.items()}
        for kind, widened in ((axes.time, _time_range), (axes.batch, _batch_range)):
            missing = [axis for axis in kind if axis in base and axis not in given]
            others = {axis: given[axis] for axis in kind if axis in given}
            shared = next(iter(others.values()), None)
            if shared and all(
                accepts({a: s[bound] for a, s in (others | dict.fromkeys(missing, shared)).items()})
                for bound in range(3)
            ):
                ranges |= dict.fromkeys(missing, shared)
                continue
            for size in dict.fromkeys(base[axis] for axis in missing):
                group = [axis for axis in missing if base[axis] == size]
                ranges |= dict.fromkeys(group, widened(size, _together(accepts, group)))
        return self._needed(ranges, given)

    def _needed(self, ranges: AxisRanges, given: AxisRanges) -> AxisRanges:
        """Leave out the axes whose sizes are given, are recorded, or follow from others."""
        axes = self.hints.axes
        every = dict.fromkeys([*axes.time, *axes.batch, *axes.sizes], USUAL_STEPS)
        settled = {*given, *axes.sizes, *derived_sizes(every, every)}
        return {axis: sizes for axis, sizes in ranges.items() if axis not in settled}


def _together(accepts: Callable[[Sizes], bool], axes: Iterable[str]) -> Callable[[int], bool]:
    return lambda size: accepts(dict.fromkeys(axes, size))


def _time_range(opt: int, accepts: Callable[[int], bool]) -> tuple[int, ...]:
    shorter = sorted({*range(1, min(opt, _MOST_COUNTED)), *(n for n in ROUND_SIZES if n < opt)})
    most = max(_USUAL_TIME[2], 4 * opt)
    longer = {*range(2 * opt, most + 1, opt), *(n for n in ROUND_SIZES if opt < n <= most)}
    low, high = (next(filter(accepts, each), opt) for each in (shorter, sorted(longer)[::-1]))
    # Among lengths that were skipped, bisection ends on an accepted one even if there are gaps.
    skipped = range(max((size for size in shorter if size < low), default=0) + 1, low)
    return skipped.start + bisect.bisect_left(skipped, True, key=accepts), opt, high


def _batch_range(rows: int, accepts: Callable[[int], bool]) -> tuple[int, ...]:
    return _USUAL_BATCH if all(map(accepts, _USUAL_BATCH)) else (rows,) * 3


def _axis_sizes(
    declared: Mapping[str, Sequence[int | str]], shapes: Mapping[str, Sequence[int]]
) -> Sizes:
    pairs = (pair for name in shapes for pair in zip(declared[name], shapes[name], strict=True))
    return {axis: size for axis, size in pairs if isinstance(axis, str)}


def _literal(ranges: AxisRanges) -> dict[str, int | tuple[int, ...]]:
    return {axis: sizes[0] if len(set(sizes)) == 1 else sizes for axis, sizes in ranges.items()}


def _options(ranges: AxisRanges) -> str:
    texts = {
        axis: str(sizes) if isinstance(sizes, int) else ":".join(map(str, sizes))
        for axis, sizes in _literal(ranges).items()
    }
    return " ".join(f"--shape {shell_word(f'{axis}={text}')}" for axis, text in texts.items())
