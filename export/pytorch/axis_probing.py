"""Finding out which axes of a model's inputs may change size, by calling the model.

The exporter gets one example call, and must write a file that takes any sequence length and any
batch size. PyTorch's tracer can keep an axis dynamic only if its size in the example is above 1.
But a streaming model is often exported from one frame of one sequence, as this GRU is:

    x: (1, 1, 40)    time, batch, features
    h: (1, 1, 128)   layers, batch, hidden size

Time and batch must grow before tracing, and the number of layers must not. The shapes do not say
which axis is which, so we probe: we lengthen some axes, call the model, and see whether it raises.
Each try uses sizes 2 and 3, since one size could pass by luck. Writing x.0 for axis 0 of x:

1. Each axis of size 1 is tried alone. Only x.0 passes, since time is tied to no other axis.
2. The rest are tried in sets, largest first, because a batch must grow in all inputs at once. Each
   set grows together with x.0. {x.1, h.0, h.1} fails, {x.1, h.0} fails, and {x.1, h.1} passes.

So x.0, x.1 and h.1 can grow, and the exporter traces with x: (3, 3, 40) and h: (1, 3, 128).

`growable_axes` is that search. Before it, `shortened` cuts a long example so that the many calls
are quick. After tracing, `wrongly_fixed_axes` probes the axes that came out fixed, to tell a true
constant, such as the 40 features, from a length that the user should be warned about.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trtrnn.export.pytorch.example import to_numpy, to_tensors
from trtrnn.export.runtime.sample_inputs import LONG_ENOUGH, axis_sizes, resized

# Calls the model on these input tensors, and returns False if it raises.
Accepts = Callable[[Sequence[Tensor]], bool]

# The most sets of axes that one search tries: all the sets of nine axes. A higher limit would
# serve models with more inputs, and make a hopeless search last longer.
_MAX_SETS = 512


class Axis(NamedTuple):
    """One axis of one input tensor: Axis(1, 0) is the first axis of the second tensor."""

    input: int
    dim: int

    def size_in(self, tensors: Sequence[Tensor]) -> int:
        return tensors[self.input].shape[self.dim]


def all_axes(tensors: Sequence[Tensor]) -> list[Axis]:
    return [Axis(i, dim) for i, tensor in enumerate(tensors) for dim in range(tensor.dim())]


def growable_axes(
    accepts: Accepts, tensors: Sequence[Tensor], fixed: Collection[Axis]
) -> list[Axis]:
    """Return as many axes of size 1 as the model lets grow, leaving out those in `fixed`."""
    candidates = [a for a in all_axes(tensors) if a.size_in(tensors) == 1 and a not in fixed]
    if not candidates:
        return []
    independent = [axis for axis in candidates if _can_grow(accepts, tensors, [axis])]
    others = [axis for axis in candidates if axis not in independent]
    for tied in _subsets_largest_first(others):
        if _can_grow(accepts, tensors, [*independent, *tied]):
            return [*independent, *tied]
    # Either the search reached its limit, or the independent axes cannot grow together.
    raise ValueError(
        f"cannot tell which of the example's {len(candidates)} axes of size 1 are time and batch. "
        "Give an example with a length and a batch above 1."
    )


def wrongly_fixed_axes(
    accepts: Accepts, tensors: Sequence[Tensor], candidates: Sequence[Axis]
) -> Iterator[Axis]:
    """Yield those of the fixed `candidates` that the model also accepts at a larger size.

    Axes of equal size may be one quantity, such as the length of both x and its mask. So they are
    tried alone and then together. One warning covers them all, so only one of them is yielded.
    """
    for size in dict.fromkeys(axis.size_in(tensors) for axis in candidates):
        equal = [axis for axis in candidates if axis.size_in(tensors) == size]
        alone = [[axis] for axis in equal]
        for axes in itertools.chain(alone, _subsets_largest_first(equal, smallest=2)):
            if _can_grow(accepts, tensors, axes):
                yield axes[0]
                break


def lengthened(tensors: Sequence[Tensor], axes: Sequence[Axis], by: int) -> list[Tensor]:
    """Return the tensors with the last slice of each of `axes` repeated `by` more times.

    Repeating a slice, unlike inventing values, keeps token ids valid and lengths sorted.
    """
    result = list(tensors)
    for axis in axes:
        size = axis.size_in(result)
        index = torch.arange(size + by).clamp(max=size - 1)
        result[axis.input] = result[axis.input].index_select(axis.dim, index)
    return result


def shortened(accepts: Accepts, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors with each long axis cut to LONG_ENOUGH (64), if the model accepts that.

    Axes of equal size are cut together, so that a sequence and its mask still match.
    """
    result = list(tensors)
    long_sizes = {size for tensor in tensors for size in tensor.shape if size > LONG_ENOUGH}
    for size in sorted(long_sizes, reverse=True):
        if accepts(candidate := _resample(result, size, LONG_ENOUGH)):
            result = candidate
    return result


def _can_grow(accepts: Accepts, tensors: Sequence[Tensor], axes: Sequence[Axis]) -> bool:
    # One size could pass by luck, if it equals a width that the axis is broadcast against.
    return all(accepts(lengthened(tensors, axes, by)) for by in (1, 2))


def _subsets_largest_first(axes: Sequence[Axis], smallest: int = 0) -> Iterator[Sequence[Axis]]:
    counts = reversed(range(smallest, len(axes) + 1))
    subsets = (subset for count in counts for subset in itertools.combinations(axes, count))
    return itertools.islice(subsets, _MAX_SETS)


def _resample(tensors: Sequence[Tensor], old_size: int, new_size: int) -> list[Tensor]:
    """Bring every axis of `old_size` to `new_size`, by taking evenly spaced slices.

    An integer vector whose values fit such an axis is taken for lengths, and is scaled too.
    """
    arrays = {str(i): to_numpy(tensor) for i, tensor in enumerate(tensors)}
    # `resized` identifies axes by name, so each axis is named after its size.
    shapes = {key: [str(n) if n > 1 else n for n in array.shape] for key, array in arrays.items()}
    sizes = axis_sizes(arrays, shapes) | {str(old_size): new_size}
    return to_tensors(resized(arrays, shapes, sizes).values(), like=tensors)
