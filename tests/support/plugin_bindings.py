"""A stand-in for TensorRT's bindings, so the Python plugin can run on a GPU without TensorRT."""

from enum import Enum
from types import SimpleNamespace
from typing import Any, NamedTuple

DataType = Enum("DataType", "FLOAT HALF BF16 INT32")
PluginFieldType = Enum("PluginFieldType", "INT32 INT64")
TensorFormat = Enum("TensorFormat", "LINEAR")
TensorRTPhase = Enum("TensorRTPhase", "BUILD RUNTIME")

Dims, PluginFieldCollection = tuple, list
PluginTensorDesc = DynamicPluginTensorDesc = SimpleNamespace
IPluginCreatorV3One, IPluginV3, IPluginV3OneCore, IPluginV3OneBuild, IPluginV3OneRuntime = (
    type("Interface", (), {}) for _ in range(5)
)


class PluginField(NamedTuple):
    name: str
    data: Any
    type: PluginFieldType
