"""The core library and its op table. This package is internal to trtrnn, and imports no torch."""

from trtrnn.native.abi import WEIGHT_ROLE, WEIGHT_TYPES, Device, DType, Executor
from trtrnn.native.files import library_path
from trtrnn.native.table import (
    DOMAIN,
    DOMAIN_VERSION,
    Attributes,
    AttributeSpec,
    Axis,
    Core,
    Op,
    Plan,
    Rule,
    TensorType,
    core,
)

__all__ = [
    "DOMAIN",
    "DOMAIN_VERSION",
    "WEIGHT_ROLE",
    "WEIGHT_TYPES",
    "AttributeSpec",
    "Attributes",
    "Axis",
    "Core",
    "DType",
    "Device",
    "Executor",
    "Op",
    "Plan",
    "Rule",
    "TensorType",
    "core",
    "library_path",
]
