"""Finding out which input axes can change size, by calling the model.

The exporter gets one example call, and must write a file that takes any sequence length and any
batch size. The shapes do not say which axis is which, as in this example for a GRU:

    x: (1, 1, 40)    time, batch, features
    h: (1, 1, 128)   layers, batch, hidden size

So we probe: we resize some axes, call the model, and see whether it raises. Axes that must change
together nearly always have the same size, so each size is searched by itself. Writing x.0 for axis
0 of x, the search for size 1 goes:

1. Each axis is tried alone. Only x.0 passes, since time is tied to no other axis.
2. The rest are tried in sets, together with x.0, because a batch must grow in all inputs at once.
   {x.1, h.0, h.1} fails, and {x.1, h.1} passes, also without x.0.

That leaves two free axes, {x.0} and {x.1, h.1}. The first changes the number of steps that the GRU
takes, so it is time. The second changes its number of rows, so it is the batch.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from torch import Tensor

from trtrnn.export.pytorch.eager import EagerModel
from trtrnn.export.pytorch.example import to_numpy, to_tensors
from trtrnn.export.pytorch.free_axes import Axis, FreeAxis, all_axes, axes_of, resizings
from trtrnn.export.pytorch.observation import Observation
from trtrnn.export.runtime.sample_inputs import perturbed

Item = TypeVar("Item")

# The most sets of axes that one search tries. A higher limit would serve models with more inputs,
# and make a hopeless search last longer.
_MAX_SETS = 256

# A longer axis is probed by shrinking it first, which costs less time and memory.
_LONG = 256


def find_free_axes(
    eager: EagerModel, tensors: Sequence[Tensor], seen: Observation, fixed: Collection[Axis]
) -> list[FreeAxis]:
    """Return the quantities that the model lets vary, leaving out the axes in `fixed`.

    `seen` is the observation of the call on `tensors`.
    """
    search = _Search(eager, tensors)
    candidates = [a for a in all_axes(tensors) if a not in fixed and a.size_in(tensors)]
    classes = _grouped(candidates, lambda axis: axis.size_in(tensors))
    found = search.labelled([free for axes in classes for free in search.among(axes)], seen)
    if seen.recurrences and not any(free.kind == "time" for free in found):
        rest = [axis for axis in candidates if axis not in axes_of(found)]
        found = search.labelled([*found, *search.at_two_rates(rest)], seen)
    return found


class _Search:
    def __init__(self, eager: EagerModel, tensors: Sequence[Tensor]) -> None:
        self._eager = eager
        self._tensors = to_tensors((perturbed(to_numpy(tensor)) for tensor in tensors), tensors)
        self._accepted: dict[tuple[frozenset[tuple[Axis, int]], int], bool] = {}

    def among(self, axes: Sequence[Axis]) -> list[FreeAxis]:
        """Return the free axes that can be formed from these axes, which have one size."""
        size = axes[0].size_in(self._tensors)
        for other in _other_sizes(size):
            if groups := self._groups(axes, other):
                return [FreeAxis(dict.fromkeys(sorted(g), 1), size, other) for g in groups]
        return []

    def at_two_rates(self, axes: Sequence[Axis]) -> list[FreeAxis]:
        """Look for axes of two sizes that grow together, as frames and their samples do."""
        classes = _grouped(sorted(axes, key=self._size), self._size)
        for short, long in itertools.combinations(classes, 2):
            frames, samples = self._size(short[0]), self._size(long[0])
            # A window or a kernel takes some frames away, or adds some.
            spans = (n for n in range(frames - 16, frames + 2) if n > 0 and samples % n == 0)
            for rate in dict.fromkeys([samples // frames, 1, *(samples // n for n in spans)]):
                rates = dict.fromkeys(short, 1) | dict.fromkeys(long, rate)
                if self._accepts(free := FreeAxis(rates, frames, 2 * frames)):
                    return [free]
        return []

    def labelled(self, found: Sequence[FreeAxis], before: Observation) -> list[FreeAxis]:
        """Tell time and batch by what they change at the recurrences, and put them in that order.

        If two axes change one recurrence, as a chunk and its cached context do, the first counts.
        """
        owners: dict[tuple[int, int], FreeAxis] = {}
        result = []
        for free in sorted(found, key=lambda free: free.first):
            after = self._observe(free)
            pairs = enumerate(zip(before.recurrences, after.recurrences, strict=False))
            changed = [(i, k) for i, (old, new) in pairs for k in (0, 1) if old[k] != new[k]]
            owned = [key for key in changed if owners.setdefault(key, free) is free]
            steps = [before.recurrences[i].time for i, k in owned if k == 0]
            loops = len(after.recurrences) != len(before.recurrences)
            more = after.operations.count - before.operations.count
            unrolls = loops or (not changed and abs(more) >= abs(_other(free) - free.size) > 0)
            labelled = dataclasses.replace(
                free,
                kind="time" if steps or unrolls else "batch" if owned else None,
                steps=max(steps, default=0),
                unrolls=unrolls,
            )
            result.append((min(owned, default=(len(before.recurrences), 0)), labelled))
        return [free for _, free in sorted(result, key=lambda pair: pair[0])]

    def _groups(self, axes: Sequence[Axis], size: int) -> list[list[Axis]]:
        def accepts(group: Iterable[Axis]) -> bool:
            return self._accepts(FreeAxis(dict.fromkeys(group, 1), self._size(axes[0]), size))

        alone = [axis for axis in axes if accepts([axis])]
        rest = [axis for axis in axes if axis not in alone]
        groups = []
        while tied := next((s for s in self._sets(rest) if accepts([*s, *alone])), None):
            # An axis that is broadcast can grow only with another, which grows without it too.
            needed = [a for a in alone if not accepts([*tied, *(b for b in alone if b != a)])]
            groups += _split([*tied, *needed], accepts)
            rest = [axis for axis in rest if axis not in tied]
            alone = [axis for axis in alone if axis not in needed]
        return groups + [[axis] for axis in alone]

    def _sets(self, axes: Sequence[Axis]) -> Iterator[list[Axis]]:
        """Yield sets of these axes, first those that treat similar inputs alike."""
        shapes = [tensor.shape for tensor in self._tensors]
        keys: list[Callable[[Axis], Hashable]] = [
            lambda axis: (len(shapes[axis.input]), axis.dim),
            lambda axis: (shapes[axis.input], axis.dim),
            lambda axis: axis,
        ]
        for key in keys:
            units = _grouped(axes, key)
            for chosen in _subsets(units, reversed(range(1, len(units) + 1))):
                yield [axis for unit in chosen for axis in unit]

    def _accepts(self, free: FreeAxis) -> bool:
        key = frozenset(free.rates.items()), _other(free)
        if key not in self._accepted:
            # One size could pass by luck, if it equals a width that a 1 is broadcast against.
            sizes = (_other(free), 2) if free.size == 1 else (_other(free),)
            self._accepted[key] = all(
                any(map(self._eager.try_call, self._resized(free, size))) for size in sizes
            )
        return self._accepted[key]

    def _observe(self, free: FreeAxis) -> Observation:
        for tensors in self._resized(free, _other(free)):
            if self._eager.try_call(tensors, seen := Observation()):
                break
        return seen

    def _resized(self, free: FreeAxis, size: int) -> Iterator[list[Tensor]]:
        return resizings(self._tensors, {free: size}, perturb=False)

    def _size(self, axis: Axis) -> int:
        return axis.size_in(self._tensors)


def _other(free: FreeAxis) -> int:
    assert free.other_size is not None
    return free.other_size


def _other_sizes(size: int) -> list[int]:
    """Return the sizes to probe. A model may need a multiple of its hop, or one more than that.

    A near size would not do: an image's height of 33 may be pooled to the same row as 32.
    """
    if size == 1:
        return [3]  # The tracer takes 1 for a constant, and this is the size that it gets.
    smaller = [size // 2] if size > 3 else []
    larger = [2 * size, 2 * size - 1]
    return smaller + larger if size > _LONG else larger + smaller


def _split(group: list[Axis], accepts: Callable[[Iterable[Axis]], bool]) -> list[list[Axis]]:
    """Take apart a group in which time and batch met because they have the same size."""
    if len({axis.input for axis in group}) < len(group):
        for part in _subsets(group, range(1, len(group) // 2 + 1)):
            if accepts(part) and accepts(rest := [axis for axis in group if axis not in part]):
                return [list(part), *_split(rest, accepts)]
    return [group]


def _grouped(axes: Iterable[Axis], key: Callable[[Axis], Hashable]) -> list[list[Axis]]:
    groups: dict[Hashable, list[Axis]] = {}
    for axis in axes:
        groups.setdefault(key(axis), []).append(axis)
    return list(groups.values())


def _subsets(items: Sequence[Item], counts: Iterable[int]) -> Iterator[Sequence[Item]]:
    subsets = (subset for count in counts for subset in itertools.combinations(items, count))
    return itertools.islice(subsets, _MAX_SETS)
