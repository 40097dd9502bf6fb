"""Seeing the calls of users' autograd functions, which no mode of PyTorch's does."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.autograd.function import _SingleLevelFunction

Handler = Callable[..., Any]

_HANDLER: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("handler", default=None)
_LOCK = threading.Lock()
_entered: list[None] = []


@dataclass(frozen=True)
class Apply:
    """Applies an autograd function, and shows the call to no handler."""

    kind: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super(_SingleLevelFunction, self.kind).apply(*args, **kwargs)  # type: ignore[misc]


@contextlib.contextmanager
def intercepting_functions(handler: Handler) -> Iterator[None]:
    """Make this thread's calls of any `Function.apply` go to `handler(function, *args)`."""
    with _LOCK:
        if not _entered:
            _SingleLevelFunction.apply = classmethod(_apply)  # type: ignore[attr-defined]
        _entered.append(None)
    token = _HANDLER.set(handler)
    try:
        yield
    finally:
        _HANDLER.reset(token)
        with _LOCK:
            _entered.pop()
            if not _entered:
                del _SingleLevelFunction.apply  # type: ignore[attr-defined]


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    handler = _HANDLER.get()
    return handler(function, *args, **kwargs) if handler else Apply(function)(*args, **kwargs)
