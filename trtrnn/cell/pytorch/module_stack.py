"""Trying a module, and surviving its error, while `torch.export` is tracing."""

import contextlib
from collections.abc import Iterator

import torch

_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY


@contextlib.contextmanager
def restoring_module_stack() -> Iterator[None]:
    """Undo what failed calls of modules in this block leave behind in the tracer.

    It lists the modules that are running, forgets to drop one that raises, and fails later on.
    """
    before_dispatch = torch._ops._get_dispatch_mode_pre_dispatch(_PROXY_MODE)
    mode = before_dispatch or torch._C._get_dispatch_mode(_PROXY_MODE)
    stack = getattr(getattr(mode, "tracer", None), "module_stack", {})
    depth = len(stack)
    try:
        yield
    finally:
        while len(stack) > depth:
            stack.popitem()
