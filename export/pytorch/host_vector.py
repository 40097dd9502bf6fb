"""Lists and NumPy vectors of integers, such as lengths, and what stands for them in a trace."""

import functools
import operator
from collections.abc import Callable, Iterator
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

    def __init__(self, tensor: Tensor, *, is_list: bool = False) -> None:
        self.tensor, self._is_list = tensor, is_list

    def __getitem__(self, index: Any) -> Any:
        part = self.tensor[unwrapped(index)]
        return HostVector(part, is_list=self._is_list) if part.dim() else part.item()

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[Any]:
        return (element.item() for element in self.tensor)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueReadError(current_line())

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options or not hasattr(torch, ufunc.__name__):
            raise ValueReadError(current_line())
        tensors = (torch.as_tensor(unwrapped(operand)) for operand in operands)
        return HostVector(getattr(torch, ufunc.__name__)(*tensors))

    def astype(self, dtype: Any) -> "HostVector":
        return HostVector(self.tensor.to(torch.from_numpy(np.empty(0, dtype)).dtype))

    def tolist(self) -> "HostVector":
        return HostVector(self.tensor, is_list=True)

    def copy(self) -> Self:
        return self

    def _reduce(self, function: Callable[[Tensor], Tensor]) -> Any:
        return function(self.tensor).item()

    def _compute(self, function: Callable[[Any, Any], Tensor], other: Any) -> Any:
        if self._is_list:  # Adding to a list would lengthen it.
            return NotImplemented
        return HostVector(function(self.tensor, unwrapped(other)))

    max = functools.partialmethod(_reduce, torch.max)
    min = functools.partialmethod(_reduce, torch.min)
    sum = functools.partialmethod(_reduce, torch.sum)
    __add__ = __radd__ = functools.partialmethod(_compute, operator.add)
    __mul__ = __rmul__ = functools.partialmethod(_compute, operator.mul)
    __sub__ = functools.partialmethod(_compute, operator.sub)
    __truediv__ = functools.partialmethod(_compute, operator.truediv)
    __floordiv__ = functools.partialmethod(_compute, operator.floordiv)


def unwrapped(value: Any) -> Any:
    return value.tensor if isinstance(value, HostVector) else value


def is_host_vector(value: object) -> bool:
    """Return whether this is a list or a NumPy vector of integers."""
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iu"
    return isinstance(value, list) and bool(value) and all(type(n) is int for n in value)
