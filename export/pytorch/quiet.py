"""Hiding the warnings and log records of one thread, while other threads keep theirs.

`warnings.catch_warnings` and a logger's level would silence the whole process.
"""

import contextlib
import contextvars
import logging
import warnings
from collections.abc import Iterator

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


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    warnings.simplefilter("ignore", _AnyWarningWhileQuiet)
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.startswith(_NOISY_LOGGERS) and isinstance(logger, logging.Logger):
            # The handlers also serve the loggers that an import makes during the block.
            for filterer in (logger, *logger.handlers):
                filterer.addFilter(_passes)
    token = _QUIET.set(True)
    try:
        yield
    finally:
        _QUIET.reset(token)
