"""The `sru` package, without the minute of compiling that its import starts."""

import functools
import importlib
from unittest import mock

# It says this on every call.
IGNORE_ITS_WARNINGS = "ignore:Running SRU on CPU|.*is deprecated and will be removed"


@functools.cache
def sru_package():
    """With grad enabled on the CPU it runs plain PyTorch, and none of what it would compile."""
    with (
        mock.patch("torch.utils.cpp_extension.load"),
        mock.patch("torch.jit.script", lambda function: function),
    ):
        return importlib.import_module("sru")
