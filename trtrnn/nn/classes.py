"""Giving a module another class, in a way that keeps its parametrizations removable."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

# This stands for type[nn.Module], which mypy does not accept as hashable.
Class = Any


def new_class_of(module: nn.Module, derive: Callable[[Class], Class]) -> Class:
    """Return the class for a module whose present one is to be replaced with `derive(cls)`."""
    cls = type(module)
    if not parametrize.is_parametrized(module):
        return derive(cls)
    # torch gives each parametrized module a class of its own, and restores that class's first base
    # when the parametrizations are removed.
    return type(cls.__name__, (derive(cls.__bases__[0]),), dict(vars(cls)))
