"""Replacing one of PyTorch's Python functions for the calling thread alone.

This swaps the function's code. Replacing the attribute of its module would miss a user's
`from torch.nn.utils.rnn import pack_padded_sequence`.
"""

import contextlib
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]

# The original and the replacement of each function by its name, and the thread that replaced it.
# An entry outlives its block, since another thread may be inside the swapped code.
_REDIRECTS: dict[str, tuple[Function, Function, int]] = {}


def function_for_this_thread(name: str) -> Function:
    original, replacement, thread = _REDIRECTS[name]
    return replacement if thread == threading.get_ident() else original


def _relay(*args: Any, **kwargs: Any) -> Any:
    # This runs with the globals of PyTorch's module, and "NAME" is replaced by the function's.
    from trtrnn.export.pytorch.redirection import function_for_this_thread

    return function_for_this_thread("NAME")(*args, **kwargs)


@contextlib.contextmanager
def redirected(function: Function, replacement: Function) -> Iterator[Function]:
    """Make this thread's calls of `function` go to `replacement`, and yield the original.

    Two threads must not redirect one function at once.
    """
    code, name, relay = function.__code__, function.__name__, _relay.__code__
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    _REDIRECTS[name] = original, replacement, threading.get_ident()
    constants = tuple(name if constant == "NAME" else constant for constant in relay.co_consts)
    function.__code__ = relay.replace(co_consts=constants)
    try:
        yield original
    finally:
        function.__code__ = code
