"""Native recurrent kernels for PyTorch, ONNX Runtime and TensorRT.

All but `export` need PyTorch. That serves and builds engines without it.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["convert", "export", "loops_of", "nn", "ops"]

if TYPE_CHECKING:
    from trtrnn import export, nn, ops
    from trtrnn.nn.conversion import convert, loops_of
else:

    def __getattr__(name: str) -> object:
        if name in ("convert", "loops_of"):
            return getattr(importlib.import_module("trtrnn.nn.conversion"), name)
        if name in __all__:
            return importlib.import_module(f"trtrnn.{name}")
        raise AttributeError(f"module 'trtrnn' has no attribute {name!r}")
