"""Native recurrent kernels for PyTorch, ONNX Runtime and TensorRT.

`trtrnn.nn` and `trtrnn.ops` need PyTorch. `trtrnn.export` serves and builds engines without it.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trtrnn import export, nn, ops

__all__ = ["export", "nn", "ops"]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
