"""Reading a stream's state and resetting rows of it, in host memory or on a GPU.

A copy to or from a GPU is only enqueued on `stream`, for which the caller then waits.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.runtime.gpu.arrays import AnyArray, GpuArray
from trtrnn.export.runtime.gpu.cuda import copy


def chosen_rows(rows: object, count: int | None) -> list[int]:
    """Return the rows that an index, indices or a mask choose among `count`, if that is known."""
    is_lazy = isinstance(rows, Iterable) and not hasattr(rows, "shape")
    chosen = np.asarray(list(rows) if is_lazy else rows)  # type: ignore[call-overload]
    is_mask = chosen.dtype.kind == "b" and chosen.ndim == 1
    if chosen.ndim > 1 or not (is_mask or chosen.dtype.kind in "iu" or chosen.size == 0):
        raise TypeError(f"rows must be an index, a list of them or a boolean mask, got {rows!r}")
    if count is None:
        return []
    if is_mask:
        if len(chosen) != count:
            raise ValueError(f"a mask of rows must have {count} elements, got {len(chosen)}")
        return [int(row) for row in np.flatnonzero(chosen)]
    indices = [int(row) for row in chosen.flat]
    if not all(-count <= row < count for row in indices):
        raise ValueError(f"rows must be below the stream's batch size of {count}, got {indices}")
    return sorted({row % count for row in indices})


def host_copy(array: AnyArray, stream: int) -> NDArray[Any]:
    if not isinstance(array, GpuArray):
        return array.copy()
    result = np.empty(array.shape, array.dtype)
    copy(result.ctypes.data, array.address, array.nbytes, stream)
    return result


def with_rows_from(
    source: NDArray[Any], array: AnyArray, axis: int, rows: list[int], stream: int
) -> AnyArray:
    """Return the array with these rows of `source`. One on a GPU is changed in place."""
    if not isinstance(array, GpuArray):
        result = array.copy()
        result.swapaxes(0, axis)[rows] = source.swapaxes(0, axis)[rows]
        return result
    size = math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize
    for outer in range(math.prod(array.shape[:axis])):
        for row in rows:
            offset = (outer * array.shape[axis] + row) * size
            copy(array.address + offset, source.ctypes.data + offset, size, stream)
    return array
