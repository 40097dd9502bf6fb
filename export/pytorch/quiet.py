"""Hiding the warnings and log records of one thread, while other threads keep theirs.

`warnings.catch_warnings` and a logger's level would silence the whole process.
"""

import contextlib
import contextvars
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch.export._trace

_QUIET = contextvars.ContextVar("quiet", default=False)

# These have handlers of their own, and report on internals, such as torchvision being absent.
_NOISY_LOGGERS = ("torch", "onnxscript")


class _WhileQuiet(type):
    def __subclasscheck__(cls, category: type) -> bool:
        return _QUIET.get()


class _AnyWarningWhileQuiet(Warning, metaclass=_WhileQuiet):
    """A filter on this category matches every warning of a quiet thread, and no other."""


def _passes(record: logging.LogRecord) -> bool:
    return not _QUIET.get()


def _print(*args: Any, **kwargs: Any) -> None:
    if not _QUIET.get():
        print(*args, **kwargs)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    if not _QUIET.get():
        _add_filters()
    token = _QUIET.set(True)
    try:
        yield
    finally:
        _QUIET.reset(token)


def _add_filters() -> None:
    # That module prints the whole graph when a trace fails.
    vars(torch.export._trace)["print"] = _print
    warnings.simplefilter("ignore", _AnyWarningWhileQuiet)
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.startswith(_NOISY_LOGGERS) and isinstance(logger, logging.Logger):
            # The handlers also serve the loggers that an import makes during the block.
            for filterer in (logger, *logger.handlers):
                filterer.addFilter(_passes)
