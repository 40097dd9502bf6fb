"""Choosing between TensorRT and TensorRT-RTX, and hearing what it says."""

import ctypes
import functools
import importlib
from typing import Any

from trtrnn._extras import install_command, is_installed
from trtrnn.native import library_path


@functools.cache
def tensorrt() -> Any:
    """The `tensorrt` module if it is installed, and otherwise `tensorrt_rtx`."""
    if is_installed("tensorrt"):
        return importlib.import_module("tensorrt")
    if not is_installed("tensorrt_rtx"):
        raise ModuleNotFoundError(
            "Engines need tensorrt or tensorrt-rtx, and neither is installed. In the trtrnn "
            f"checkout, run: {install_command('tensorrt')} or {install_command('tensorrt-rtx')}",
            name="tensorrt",
        )
    module = importlib.import_module("tensorrt_rtx")
    if module.__version__.startswith("1."):
        ctypes.CDLL(str(library_path("trtrnn_rtx_alias")))  # see plugins/tensorrt/rtx_alias.cpp
    return module


def is_rtx(trt: Any) -> bool:
    return bool(trt.__name__ == "tensorrt_rtx")


class Errors:
    """TensorRT reports a failure by logging it and returning nothing; this keeps the reasons."""

    def __init__(self, trt: Any) -> None:
        messages: list[str] = []

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if severity in (trt.ILogger.INTERNAL_ERROR, trt.ILogger.ERROR):
                    messages.append(message)

        self.messages, self.logger = messages, Logger()

    def take(self) -> str:
        text = "; ".join(dict.fromkeys(self.messages)) or "TensorRT gave no reason"
        self.messages.clear()
        return text


@functools.cache
def errors(trt: Any) -> Errors:
    """One for the process: TensorRT keeps the first logger that it is given."""
    return Errors(trt)
