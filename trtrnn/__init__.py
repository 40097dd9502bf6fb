"""Native recurrent kernels for PyTorch, ONNX Runtime and TensorRT.

`convert`, `nn` and `ops` need PyTorch. `export` serves and builds engines without it.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["convert", "export", "nn", "ops"]

if TYPE_CHECKING:
    from trtrnn import export, nn, ops
    from trtrnn.nn.conversion import convert
else:

    def __getattr__(name: str) -> object:
        if name == "convert":
            return importlib.import_module("trtrnn.nn.conversion").convert
        if name in __all__:
            return importlib.import_module(f"trtrnn.{name}")
        raise AttributeError(f"module 'trtrnn' has no attribute {name!r}")
