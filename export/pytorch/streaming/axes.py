"""Choosing the axis along which a model is streamed, and its batch.

The recurrences usually show both. A model of convolutions has none, and one that also runs along
frequency has too many. Then calls decide: a batch may be reordered, and along time a shorter input
gives the start of a longer one's results.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trtrnn.export.pytorch.eager import EagerModel
from trtrnn.export.pytorch.example import to_numpy
from trtrnn.export.pytorch.free_axes import Axis, FreeAxis, axis_sizes, resizings
from trtrnn.export.runtime.comparison import TOLERANCE, error_of

# Reordering the rows of a batch changes only the rounding.
_ROUNDING = 1e-5


class StreamAxes(NamedTuple):
    time: FreeAxis | None
    batch: FreeAxis | None
    others: Sequence[FreeAxis] = ()
    """The lengths of the inputs that are not streamed, which stay dynamic."""
    rival: FreeAxis | None = None
    """An axis that could be time as well."""


def stream_axes(
    eager: EagerModel,
    tensors: Sequence[Tensor],
    found: Sequence[FreeAxis],
    names: Mapping[Axis, str | None],
    kept: int,
) -> StreamAxes:
    """Choose time and the batch among the free axes.

    `names` are those that the user gave. The last `kept` tensors are the model's own state.
    """
    kinds = sorted(str(free.kind) for free in found)
    if kinds in (["batch", "time"], ["time"]) and "time" not in names.values():
        by_kind = {free.kind: free for free in found}
        return StreamAxes(by_kind["time"], by_kind.get("batch"))

    is_causal = functools.cache(functools.partial(_is_causal, eager, tensors))

    def is_called(free: FreeAxis, name: str) -> bool:
        return name in map(names.get, free.rates)

    def sizes_a_state(free: FreeAxis) -> bool:
        return any(axis.input >= len(tensors) - kept for axis in free.rates)

    def doubts(free: FreeAxis) -> tuple[bool, ...]:
        """Return the reasons against taking an axis for time, the strongest first."""
        return not is_called(free, "time"), free in rows, not is_causal(free), free.kind != "time"

    unnamed = (free for free in found if not is_called(free, "time") and is_causal(free))
    rows = [free for free in found if is_called(free, "batch")]
    rows = rows or [free for free in unnamed if _can_be_reordered(eager, tensors, free)]
    batch = min(
        rows, key=lambda f: (not sizes_a_state(f), f.kind != "batch", f.first), default=None
    )
    rest = [free for free in found if free is not batch and not sizes_a_state(free)]
    batch = batch and dataclasses.replace(batch, kind="batch")
    if not rest:
        return StreamAxes(None, batch)
    time, *rest = sorted(rest, key=lambda free: (doubts(free), -free.size))
    best = doubts(time)
    for free in list(rest):
        is_apart = not _inputs(free) & _inputs(time) and free.size == time.size
        if is_apart and (is_called(free, "time") or _cuts_results(eager, tensors, free)):
            time = dataclasses.replace(time, rates={**time.rates, **free.rates})
            rest.remove(free)
    others = [
        dataclasses.replace(free, kind=None)
        for free in rest
        if free.kind == "time" and not _inputs(free) & _inputs(time)
    ]

    def is_rival(free: FreeAxis) -> bool:
        # The recurrence may run across frequency, and only a convolution along time.
        is_mixed = time.kind == "time" != free.kind and free not in rows
        is_mixed = is_mixed and bool(_inputs(free) & _inputs(time))
        return doubts(free) == best or (is_mixed and _cuts_results(eager, tensors, free))

    rival = None if is_called(time, "time") else next(filter(is_rival, rest), None)
    return StreamAxes(dataclasses.replace(time, kind="time"), batch, others, rival)


def _inputs(free: FreeAxis) -> set[int]:
    return {axis.input for axis in free.rates}


def _cuts_results(eager: EagerModel, tensors: Sequence[Tensor], free: FreeAxis) -> bool:
    """Return whether a shorter axis gives shorter results, as with each of a `zip`'s sequences."""
    shorter = next(resizings(tensors, {free: max(free.size // 2, 1)}))
    results = ((eager.try_call(inputs) or {}).values() for inputs in (tensors, shorter))
    return any(one.shape != other.shape for one, other in zip(*results, strict=False))


def _can_be_reordered(eager: EagerModel, tensors: Sequence[Tensor], free: FreeAxis) -> bool:
    for inputs, results in _calls(eager, tensors, free):
        for index, dim in free.rates:
            inputs[index] = inputs[index].flip(dim)
        pairs = zip((eager.try_call(inputs) or {}).values(), results, strict=False)
        arrays = [[np.sort(to_numpy(tensor), axis=None) for tensor in pair] for pair in pairs]
        return bool(arrays) and all(error_of(*pair) <= _ROUNDING for pair in arrays)
    return False


def _is_causal(eager: EagerModel, tensors: Sequence[Tensor], free: FreeAxis) -> bool:
    shorter = min(free.size, free.other_size or free.size)
    for inputs, results in _calls(eager, tensors, free):
        for (index, dim), size in axis_sizes(tensors, {free: shorter}).items():
            inputs[index] = inputs[index].narrow(dim, 0, size)
        pairs = zip((eager.try_call(inputs) or {}).values(), results, strict=False)
        errors = [
            error_of(to_numpy(part), to_numpy(whole[tuple(map(slice, part.shape))]))
            for part, whole in pairs
            if part.shape != whole.shape and part.dim() == whole.dim()
        ]
        return bool(errors) and max(errors) <= TOLERANCE
    return False


def _calls(
    eager: EagerModel, tensors: Sequence[Tensor], free: FreeAxis
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Yield inputs and their results, at the larger of the two sizes that an axis can have."""
    for inputs in resizings(tensors, {free: max(free.size, free.other_size or 0)}):
        if results := eager.try_call(inputs):
            yield inputs, list(results.values())
