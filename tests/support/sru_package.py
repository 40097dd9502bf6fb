"""Importing the `sru` package without the minute of compiling that its import starts."""

import functools
import importlib
import importlib.util
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from torch.utils import cpp_extension

# The package gives these warnings on every call.
IGNORE_ITS_WARNINGS = "ignore:Running SRU on CPU|.*is deprecated and will be removed"


@functools.cache
def sru_package():
    """Return the package. On the CPU with grad enabled, it needs none of its compiled code."""
    with (
        mock.patch("torch.utils.cpp_extension.load"),
        mock.patch("torch.jit.script", lambda function: function),
    ):
        return importlib.import_module("sru")


@functools.cache
def gpu_recurrence(*, compiled):
    """Return the package's recurrence: its CUDA kernels if `compiled`, or else plain PyTorch."""
    if not importlib.util.find_spec("sru"):
        pytest.skip("the sru package is not installed")
    ops = sru_package().ops
    sources = Path(ops.__file__).with_name("csrc")
    with tempfile.TemporaryDirectory() as folder:
        # As published, the kernels use a call that PyTorch has since removed.
        text = (sources / "sru_cuda_kernel.cu").read_text().replace("U.type()", "U.scalar_type()")
        (kernels := Path(folder, "sru_cuda_kernel.cu")).write_text(text)
        load = cpp_extension.load if compiled else mock.create_autospec(cpp_extension.load)
        load("sru_cuda", [str(sources / "sru_cuda_impl.cpp"), str(kernels)], is_python_module=False)
    return ops.elementwise_recurrence_gpu if compiled else ops.elementwise_recurrence_naive
