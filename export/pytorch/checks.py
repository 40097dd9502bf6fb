"""Choosing the inputs on which to verify a graph, and computing the model's results for them."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trtrnn.export.base.specs import Arrays
from trtrnn.export.pytorch.assumptions import Assumptions
from trtrnn.export.pytorch.example import to_numpy, to_tensors
from trtrnn.export.pytorch.free_axes import Axis, FreeAxis, Sizes, axes_of, axis_sizes, resizings
from trtrnn.export.pytorch.observation import Observation
from trtrnn.export.pytorch.source import Source
from trtrnn.export.runtime.comparison import sizes_text
from trtrnn.nn.comparing import with_errors

# The large check adds this much to a batch, and to any other axis after cutting it to _CUT. More
# would make it slower, and seldom find more.
_EXTRA_ROWS, _EXTRA_STEPS, _CUT = 1, 9, 64

# The long check aims at this many steps of the recurrences, and stops short if the model would make
# a tensor of more bytes than this.
_LONG_STEPS, _LARGEST_TENSOR = 1000, 2**29

# The most sizes of one axis that are checked because they break an assumption of the tracer.
_MAX_BREAKING_SIZES = 8


class Check(NamedTuple):
    inputs: Arrays
    expected: Arrays
    line: str = ""
    """The user's line, if any, that does otherwise at these sizes than at the example's."""
    is_long: bool = False


class Checker:
    """Makes the checks for any graph of one model.

    Args:
        examples: the user's own calls, each given like `args`.
    """

    def __init__(self, source: Source, assumptions: Assumptions, examples: Sequence[Any]) -> None:
        _require_one_size_per_name(source)
        self._source, self._assumptions, self._multiple = source, assumptions, 1
        self.input_names = source.input_names
        # trtrnn's layers accept more than PyTorch's, such as a float32 state with 16-bit weights.
        accepted = source.eager.try_call(source.tensors)
        self._layers = contextlib.nullcontext if accepted else source.converted
        self._results = self._reference(source.tensors) or []
        self._own = []
        for i, tensors in enumerate(map(source.example.tensors_like, examples)):
            if results := self._reference(tensors):
                self._own.append(self._check(tensors, results))
            else:
                sizes = sizes_text(self._named(source.input_names, tensors))
                source.notes.append(
                    f"the model refuses example {i} of verify ({sizes}), so it was skipped"
                )

    def checks(
        self, dynamic: Sequence[FreeAxis], multiple: int = 1
    ) -> tuple[list[Check], list[FreeAxis]]:
        """Return the checks for a graph, and those of its axes that none of them resizes.

        Their lengths are rounded up to `multiple`, which a stream with a stride needs.
        """
        self._multiple = multiple
        found: dict[tuple[Any, ...], Check] = {}
        for check in self._resized(dynamic):
            vectors = [array.tobytes() for array in check.inputs.values() if array.ndim < 2]
            found.setdefault((sizes_text(check.inputs), check.is_long, *vectors), check)
        checks = [
            *found.values(),
            *filter(self._has_whole_strides, (*self._unresized(), *self._own)),
        ]

        def is_resized(free: FreeAxis) -> bool:
            name = self._source.input_names[free.first.input]
            return any(check.inputs[name].shape[free.first.dim] != free.size for check in checks)

        return checks, [free for free in dynamic if not is_resized(free)]

    def with_rounding(self, check: Check, error: float) -> Arrays:
        """Return the model's results with relative errors of this size in weights and inputs."""
        generator = torch.Generator().manual_seed(0)
        shaken = functools.partial(with_errors, size=error, generator=generator)
        weights = {weight: weight.data for weight in self._source.model.parameters()}
        try:
            for weight, values in weights.items():
                weight.data = shaken(values)
            inputs = to_tensors(check.inputs.values(), like=self._source.tensors)
            results = self._reference([shaken(t) if t.dim() > 1 else t for t in inputs])
        finally:
            for weight, values in weights.items():
                weight.data = values
        return self._named(self._source.output_names, results) if results else check.expected

    def _resized(self, dynamic: Sequence[FreeAxis]) -> Iterator[Check]:
        # Each axis gets a small size of its own, so that a graph that swaps two fails the check.
        unused = (n for n in itertools.count(3) if n not in [free.size for free in dynamic])
        small = {f: next(unused) for f in sorted(dynamic, key=lambda free: free.kind != "batch")}
        yield from self._first_accepted(
            {f: [n, f.size // 2 + 1, f.size - 1] for f, n in small.items()}
        )
        for check in self._first_accepted({free: _larger_sizes(free) for free in dynamic}):
            yield check
            yield from self._with_rows_reversed(check, dynamic)
        for free in dynamic:
            # With its lengths only clipped, a longer input has no row that fills it.
            yield from self._at({free: free.other_size or free.size}, every_form=True)
            if free.kind and free.size > 1:
                yield from self._at({free: 1})
            breaking = self._assumptions.breaking_sizes(self._source.tensors, free)
            for size in breaking[:_MAX_BREAKING_SIZES]:
                yield from self._at({free: size})
        times = [free for free in dynamic if free.kind == "time"]
        for free in times or [free for free in dynamic if not free.kind]:
            rows = {f: 2 for f in dynamic if f.kind == "batch" and f.size > 2}
            yield from self._long(free, rows if any(self._at(rows)) else {})

    def _with_rows_reversed(self, check: Check, dynamic: Sequence[FreeAxis]) -> Iterator[Check]:
        """Yield the same batch in the other order, since the example's lengths may be sorted."""
        tensors = to_tensors(check.inputs.values(), like=self._source.tensors)
        for index, dim in axes_of([free for free in dynamic if free.kind == "batch"]):
            tensors[index] = tensors[index].flip(dim)
        return self._accepted([tensors])

    def _unresized(self) -> Iterator[Check]:
        """Yield the example, and the same with each flag among its inputs reversed."""
        tensors = self._source.tensors
        if self._results:
            yield self._check(tensors, self._results)
        for i, tensor in enumerate(tensors):
            if tensor.dtype == torch.bool and tensor.numel() == 1:
                yield from self._accepted([[*tensors[:i], ~tensor, *tensors[i + 1 :]]])

    def _first_accepted(self, choices: Mapping[FreeAxis, Sequence[int]]) -> list[Check]:
        """Give each axis in turn the first of its sizes that the model accepts."""
        if checks := list(self._at({free: sizes[0] for free, sizes in choices.items()})):
            return checks
        chosen: dict[FreeAxis, int] = {}
        for free, sizes in choices.items():
            for size in sizes:
                if found := list(self._at(chosen | {free: size})):
                    chosen[free], checks = size, found
                    break
        return checks

    def _long(self, free: FreeAxis, others: dict[FreeAxis, int]) -> Iterator[Check]:
        """Yield a check with a long sequence, or as long a one as the model and memory allow."""
        goal = max(_LONG_STEPS, _LONG_STEPS * free.size // (free.steps or free.size))
        for axis in free.rates:
            goal = min(goal, self._source.overrides.bounds.get(axis, range(goal + 1)).stop - 1)
        size, largest = free.size, self._source.seen.operations.largest
        # Memory is taken to grow with the square of the length, as it does with attention.
        while (safe := int(size * math.sqrt(_LARGEST_TENSOR / max(largest, 1)))) < goal:
            seen = Observation()
            resized = resizings(self._source.tensors, others | {free: _on_grid(free, safe)})
            if safe < 1.5 * size or not any(self._reference(t, seen) for t in resized):
                goal = safe
                break
            size, largest = safe, seen.operations.largest
        while goal > free.size:
            for size in dict.fromkeys([_on_grid(free, goal), goal]):
                for check in self._at(others | {free: size}):
                    yield check._replace(is_long=True)
                    return
            goal //= 2

    def _at(self, sizes: Sizes, *, every_form: bool = False) -> Iterator[Check]:
        """Yield a check at these sizes, unless the model or the user's bounds refuse them."""
        tensors, bounds = self._source.tensors, self._source.overrides.bounds
        if self._multiple > 1 and (time := self._source.time):
            time = next((free for free in sizes if time.first in free.rates), time)
            length = sizes.get(time, time.size)
            sizes = {**sizes, time: length + -length % self._multiple}
        if all(n in bounds.get(axis, [n]) for axis, n in axis_sizes(tensors, sizes).items()):
            accepted = self._accepted(resizings(tensors, sizes))
            yield from itertools.islice(accepted, None if every_form else 1)

    def _has_whole_strides(self, check: Check) -> bool:
        if (time := self._source.time) is None:
            return True
        array = check.inputs[self._source.input_names[time.first.input]]
        return not array.shape[time.first.dim] % self._multiple

    def _accepted(self, candidates: Iterable[Sequence[Tensor]]) -> Iterator[Check]:
        for tensors in candidates:
            results = self._reference(tensors)
            if results and _is_undefined(results):  # The model may take a logarithm or a root.
                positive = [t.abs() if t.is_floating_point() else t for t in tensors]
                if (others := self._reference(positive)) and not _is_undefined(others):
                    tensors, results = positive, others
            # A new overflow or NaN, as from the variance of one row, counts as a refusal.
            if results and _is_undefined(results) <= _is_undefined(self._results):
                yield self._check(tensors, results)

    def _reference(
        self,
        tensors: Sequence[Tensor],
        mode: Any = contextlib.nullcontext(),  # noqa: B008
    ) -> list[Tensor] | None:
        """Return the outputs that the graph must give, or None if the model refuses the inputs."""
        if full_rows := self._source.full_rows:
            tensors = full_rows.fill(tensors)
        with self._layers():
            results = self._source.eager.try_call(tensors, mode)
        fits = results and len(results) == len(self._source.output_names)
        return list(results.values()) if results and fits else None

    def _check(self, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> Check:
        return Check(
            self._named(self._source.input_names, tensors),
            self._named(self._source.output_names, results),
            self._assumptions.other_branch(tensors),
        )

    @staticmethod
    def _named(names: Sequence[str], tensors: Sequence[Tensor]) -> Arrays:
        return dict(zip(names, map(to_numpy, tensors), strict=True))


def _require_one_size_per_name(source: Source) -> None:
    """Refuse names that the example contradicts, since the file would then refuse the example."""
    firsts: dict[str, Axis] = {}
    for axis, name in source.overrides.dynamic.items():
        pair = (firsts.setdefault(name, axis) if name else axis, axis)
        if len({a.size_in(source.tensors) for a in pair}) > 1:
            sizes = " and ".join(
                f"{a.size_in(source.tensors)} in axis {a.dim} of {source.input_names[a.input]!r}"
                for a in pair
            )
            raise ValueError(
                f"axes with one name must be equal, but in the example {name!r} is {sizes}. "
                "Give them different names in dynamic_shapes."
            )


def _larger_sizes(free: FreeAxis) -> list[int]:
    extra = _EXTRA_ROWS if free.kind == "batch" else _EXTRA_STEPS
    return [min(free.size, _CUT) + extra, free.size + extra, 2 * free.size]


def _on_grid(free: FreeAxis, size: int) -> int:
    """Round up to a size that a model with a hop accepts, given two sizes that it does accept."""
    step = abs((free.other_size or 2 * free.size) - free.size)
    return size + (free.size - size) % step


def _is_undefined(tensors: Sequence[Tensor]) -> bool:
    return any((tensor.isnan() | (tensor == torch.inf)).any() for tensor in tensors)
