"""The core library and its op table. Internal to trtrnn; imports no torch."""

from trtrnn.native.abi import Device, DType, Executor
from trtrnn.native.files import library_path
from trtrnn.native.table import (
    DOMAIN,
    DOMAIN_VERSION,
    Attributes,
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
    "Attributes",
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
