"""Tracing `[int(n) // 2 for n in lengths]` as arithmetic on the vector, which keeps it dynamic.

The loop runs once, on an object that stands for every element. Any use of that object but
arithmetic raises an error, and the model is then traced again with an ordinary loop.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from trtrnn.export.pytorch.redirection import redirected


class EveryElement:
    def __init__(self, vector: Tensor) -> None:
        self.vector = vector

    def item(self) -> Self:
        return self

    def _compute(self, function: Callable[[Tensor, int], Tensor], other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        return EveryElement(function(self.vector, other))

    def _refuse(self, *others: Any) -> NoReturn:
        raise TypeError("the lengths are used one by one")

    __add__ = __radd__ = functools.partialmethod(_compute, operator.add)
    __mul__ = __rmul__ = functools.partialmethod(_compute, operator.mul)
    __sub__ = functools.partialmethod(_compute, operator.sub)
    __floordiv__ = functools.partialmethod(_compute, operator.floordiv)
    __bool__ = __eq__ = __hash__ = _refuse


@contextlib.contextmanager
def looping_once() -> Iterator[list[Tensor]]:
    """Make each loop over a dynamic vector of integers run once, and yield those vectors."""
    looped: list[Tensor] = []

    def iterate(tensor: Tensor) -> Any:
        is_vector = isinstance(tensor, FakeTensor) and tensor.dim() == 1
        if is_vector and not tensor.is_floating_point() and not isinstance(tensor.shape[0], int):
            looped.append(tensor)
            return iter([EveryElement(tensor)])
        return original(tensor)

    with redirected(torch.Tensor.__iter__, iterate) as original:
        yield looped


def vector_of(value: Any) -> Tensor | None:
    """Return the vector that a list from such a loop stands for, or None for any other value."""
    is_one = isinstance(value, list | tuple) and len(value) == 1
    return value[0].vector if is_one and isinstance(value[0], EveryElement) else None
