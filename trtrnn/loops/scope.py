"""Which loops the calling thread lifts, and the swapping of their functions' code."""

import contextlib
import contextvars
import dataclasses
import numbers
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from trtrnn.cell.pytorch.stand_ins import is_tracing
from trtrnn.loops.budget import Budget
from trtrnn.loops.iterables import BUILTINS, METHODS, is_sequence, steps_of
from trtrnn.loops.recording import Recording, active_recording
from trtrnn.loops.report import Unliftable
from trtrnn.loops.rewriting import Variant, variant_of
from trtrnn.loops.sites import Site
from trtrnn.loops.step_numbers import INTEGERS
from trtrnn.loops.watching import FEWEST_FIXED_STEPS, Watcher


@dataclasses.dataclass(frozen=True)
class Scope:
    """The loops that a call lifts, and the functions that hold them."""

    functions: Collection[FunctionType]
    sites: Collection[Site]
    done: Callable[[Site, Unliftable | None], None]
    """This is told of each run of a loop: why it was not lifted, or else None."""
    fewest_steps: int = 1
    is_final: bool = False
    """Whether it also decides for the modules inside it that lift their own loops."""
    budget: Budget | None = None


_SCOPE: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


@contextlib.contextmanager
def lifting(scope: Scope) -> Iterator[bool]:
    """Lift these loops on this thread, and yield whether no other scope overrules this one.

    On other threads the functions behave as they always do.
    """
    if (outer := _SCOPE.get()) and outer.is_final and not scope.is_final:
        yield False
        return
    with _LOCK:
        swaps = [(function, _swap_of(function)) for function in scope.functions]
        for function, swap in swaps:
            if not swap.users:
                function.__code__ = swap.variant.code
            swap.users += 1
    token = _SCOPE.set(scope)
    try:
        yield True
    finally:
        _SCOPE.reset(token)
        with _LOCK:
            for function, swap in swaps:
                swap.users -= 1
                if not swap.users:
                    function.__code__ = swap.original


def is_lifting() -> bool:
    return _SCOPE.get() is not None


def sites_of(function: FunctionType) -> list[Site]:
    """Return a function's loops, or raise `Unliftable`."""
    with _LOCK:
        return _swap_of(function).variant.sites


@dataclasses.dataclass
class _Swap:
    original: CodeType
    variant: Variant
    users: int = 0


_LOCK = threading.RLock()
_SWAPS: weakref.WeakKeyDictionary[FunctionType, _Swap] = weakref.WeakKeyDictionary()


def _swap_of(function: FunctionType) -> _Swap:
    swap = _SWAPS.get(function)
    if swap is None or not (swap.users or function.__code__ is swap.original):
        _SWAPS[function] = swap = _Swap(function.__code__, variant_of(function, _Hooks))
    return swap


class _Hooks:
    """What the variants of functions call. See `rewriting`."""

    @staticmethod
    def loop(site: Site, source: Any, variables: FunctionType) -> Any:
        scope = _SCOPE.get()
        if scope is None or site not in scope.sites or _is_inside_a_step():
            return contextlib.nullcontext(source)
        if (steps := steps_of(source)) is None:
            return contextlib.nullcontext(_reporting(source, scope, site))
        if type(steps.count) is int and steps.count < scope.fewest_steps:
            return contextlib.nullcontext(source)
        return Watcher(site, steps, variables, scope.done, scope.budget)

    @staticmethod
    def builtin(name: str, usual: Callable[..., Any]) -> Callable[..., Any]:
        return _trying(BUILTINS[name], usual) if _SCOPE.get() else usual

    @staticmethod
    def method(owner: Any, name: str) -> Any:
        usual = getattr(owner, name)
        if not (_SCOPE.get() and (owner is torch or isinstance(owner, Tensor))):
            return usual
        return _trying(METHODS[name], usual, *[owner] * (owner is not torch))

    @staticmethod
    def are_integers(*bounds: Any) -> bool:
        """Return whether a `while` loop between these bounds may run as a `for` loop."""
        return all(isinstance(bound, INTEGERS) for bound in bounds)

    @staticmethod
    def indexed(items: Any) -> Any:
        if isinstance(items, Tensor) or (recording := active_recording()) is None:
            return items
        return _Indexed(items, recording)


class _Indexed:
    def __init__(self, items: Any, recording: Recording) -> None:
        self._items, self._recording = items, recording

    def __getitem__(self, index: Any) -> Any:
        return self._recording.item_of(self._items, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._recording.set_item(self._items, index, value)

    def __delitem__(self, index: Any) -> None:
        del self._items[index]


def _is_inside_a_step() -> bool:
    return active_recording() is not None or is_tracing() or torch._C._is_tracing()


def _trying(stand_in: Callable[..., Any], usual: Callable[..., Any], *first: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        result = NotImplemented
        if not _is_inside_a_step() or stand_in is METHODS["select"]:
            with contextlib.suppress(TypeError, IndexError):  # The usual call reports those.
                result = stand_in(*first, *args, **kwargs)
        return usual(*args, **kwargs) if result is NotImplemented else result

    return call


def _reporting(source: Iterable[Any], scope: Scope, site: Site) -> Iterator[Any]:
    """Yield the items of something that does not tell its steps, and report a time loop."""
    count, item = 0, None
    for count, item in enumerate(source, 1):  # noqa: B007
        yield item
    is_step = isinstance(item, numbers.Integral) or is_sequence([item])
    if is_step and count >= FEWEST_FIXED_STEPS and site.updates and not site.has_fixed_count:
        kind = type(source).__name__
        scope.done(
            site, Unliftable(f"iterates over a {kind}, whose steps are not known beforehand")
        )
