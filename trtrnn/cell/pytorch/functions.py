"""Seeing the calls of users' autograd functions, which no mode of PyTorch's does."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import Function, _SingleLevelFunction

Handler = Callable[..., Any]

_HANDLER: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("handler", default=None)
_LOCK = threading.Lock()
_entered: list[None] = []
# Before torch 2.14 `Function.apply` is Python, and calls that of its base. Replacing the base's
# also serves a caller that has looked the method up already.
_OWNER: Any = _SingleLevelFunction if isinstance(vars(Function)["apply"], classmethod) else Function
_NATIVE = vars(torch._C._FunctionBase)["apply"]


@dataclass(frozen=True)
class Apply:
    """Applies an autograd function, and shows the call to no handler."""

    kind: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _NATIVE(self.kind, *args, **kwargs)


@contextlib.contextmanager
def intercepting_functions(handler: Handler) -> Iterator[None]:
    """Make this thread's calls of any `Function.apply` go to `handler(function, *args)`."""
    with _LOCK:
        if not _entered:
            _OWNER.apply = classmethod(_apply)
        _entered.append(None)
    token = _HANDLER.set(handler)
    try:
        yield
    finally:
        _HANDLER.reset(token)
        with _LOCK:
            _entered.pop()
            if not _entered:
                _OWNER.apply = _NATIVE


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    handler = _HANDLER.get()
    return handler(function, *args, **kwargs) if handler else Apply(function)(*args, **kwargs)
