"""The classes of modules whose time loops `convert` has lifted.

Pickles store the names of this module, `_blank`, `_new` and `_found`, and their arguments, so
those must not change.
"""

import dataclasses
import functools
import gc
import importlib
import warnings
from collections.abc import Callable, Iterable, MutableMapping
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from trtrnn.loops.budget import Budget
from trtrnn.loops.frames import as_lists
from trtrnn.loops.report import Interrupted, LoopReport, NoTimeLoop, Unliftable
from trtrnn.loops.scope import Scope, lifting, sites_of
from trtrnn.loops.sites import Site
from trtrnn.nn.classes import Class, new_class_of

Loops = frozenset[tuple[FunctionType, Site]]

# Watching a step costs as much as running a few, so a shorter loop is faster in Python.
_FEWEST_STEPS = 8
_BUDGETS: MutableMapping[nn.Module, Budget] = WeakIdKeyDictionary()


def lift_loops_of(module: nn.Module, methods: Iterable[str], loops: Loops) -> None:
    """Give a module a class in which these methods lift these loops."""
    names = frozenset(methods)
    module.__class__ = new_class_of(module, lambda cls: _lifting_class(cls, names, loops))


@functools.lru_cache(256)
def _lifting_class(cls: Class, methods: frozenset[str], loops: Loops) -> Class:
    cls = vars(cls).get("_unlifted", cls)
    scope = Scope({f for f, _ in loops}, {site for _, site in loops}, _warn_if_left, _FEWEST_STEPS)

    # Pickle cannot find the new class by name, so it stores the original and derives it again.
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        is_converted = "__reduce_ex__" in vars(cls)
        maker = cls.__reduce_ex__(self, protocol)[:2] if is_converted else (_new, (cls,))
        places = [_Loop(function, site) for function, site in loops]
        return _blank, (*maker, sorted(methods), places), self.__getstate__()

    members = {name: _lifting_method(getattr(cls, name), scope) for name in methods}
    members |= {"__reduce_ex__": reduce, "__module__": cls.__module__, "_unlifted": cls}
    return type(cls)(cls.__name__, (cls,), members)


def _lifting_method(method: Callable[..., Any], scope: Scope) -> Callable[..., Any]:
    def run(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        budget = _BUDGETS.get(self) or _BUDGETS.setdefault(self, Budget())
        with lifting(dataclasses.replace(scope, budget=budget)) as is_in_charge:
            result = method(self, *args, **kwargs)
        return as_lists(result) if is_in_charge else result

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It would unroll the loop.
            return torch.compiler.disable(run)(*args, **kwargs)
        return run(*args, **kwargs)

    return call


def _warn_if_left(site: Site, refusal: Unliftable | None) -> None:
    if refusal is not None and not isinstance(refusal, NoTimeLoop | Interrupted):
        report = LoopReport(site.file, site.line, str(refusal))
        warnings.warn(f"in this call, {report}. It runs in Python.", stacklevel=1)


class _Loop:
    """A loop in a copy or a pickle. Only a pickle must find it again by its name."""

    def __init__(self, function: FunctionType, site: Site) -> None:
        self.function, self.site = function, site

    def __deepcopy__(self, memo: dict[int, Any]) -> list[tuple[FunctionType, Site]]:
        return list(self)

    def __iter__(self) -> Any:
        yield self.function, self.site

    def __reduce__(self) -> tuple[Any, ...]:
        function = self.function
        home, name = function.__globals__["__name__"], function.__code__.co_qualname
        return _found, (home, name, sites_of(function).index(self.site))


@functools.lru_cache(256)
def _found(home: str, name: str, number: int) -> list[tuple[FunctionType, Site]]:
    """Find a loop again. Its function may be behind a decorator, where no attribute leads."""
    scope = vars(importlib.import_module(home))
    functions = (each for each in gc.get_referrers(scope) if isinstance(each, FunctionType))
    try:
        named = [f for f in functions if f.__code__.co_qualname == name and f.__globals__ is scope]
        loops = [(f, site) for f in named for site in sites_of(f)[number : number + 1]]
    except Unliftable:
        loops = []
    if not loops:
        warnings.warn(
            f"a lifted loop of {home}.{name} is no longer in its source, so that code runs as it "
            "is written. Convert the model again.",
            stacklevel=1,
        )
    return loops


def _new(cls: Class) -> Any:
    return object.__new__(cls)


def _blank(maker: Any, arguments: tuple[Any, ...], methods: list[str], loops: list[Any]) -> Any:
    """Return an empty module that lifts these loops, for pickle to fill."""
    module = maker(*arguments)
    cls: Class = type(module)
    present = frozenset(name for name in methods if hasattr(cls, name))
    found = frozenset(loop for each in loops for loop in each)
    module.__class__ = _lifting_class(cls, present, found)
    return module
