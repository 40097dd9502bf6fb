"""Lists and NumPy vectors of integers, such as lengths, and what stands for them in a trace."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trtrnn.export.pytorch.user_code import ValueReadError, current_line


class HostVector:
    """The result of `tolist()` or `numpy()` while tracing, which still holds the tensor.

    Models convert lengths only to hand them back to PyTorch, as in `pack_padded_sequence(x,
    lengths.tolist())`. A real list would fix the batch size, and a real array cannot be traced.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __getitem__(self, index: Any) -> Any:
        part = self.tensor[unwrapped(index)]
        return HostVector(part) if part.dim() else part.item()

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueReadError(current_line())

    def astype(self, dtype: Any) -> "HostVector":
        return HostVector(self.tensor.to(torch.from_numpy(np.empty(0, dtype)).dtype))

    def max(self) -> Any:
        return self.tensor.max().item()

    def tolist(self) -> Self:
        return self

    copy = tolist


def unwrapped(value: Any) -> Any:
    return value.tensor if isinstance(value, HostVector) else value


def is_host_vector(value: object) -> bool:
    """Return whether this is a list or a NumPy vector of integers."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu"
    return isinstance(value, list) and bool(value) and all(type(n) is int for n in value)
