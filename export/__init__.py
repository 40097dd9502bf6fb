"""Deployment: ONNX files, ONNX Runtime and TensorRT. Only `to_onnx` needs PyTorch."""

from trtrnn.export._comparison import MismatchError
from trtrnn.export._cuda import NoGpuError
from trtrnn.export._load import load
from trtrnn.export._onnxruntime import register_ops
from trtrnn.export._runner import Runner
from trtrnn.export.onnx._exporter import to_onnx
from trtrnn.export.onnx._finalize import finalize
from trtrnn.export.onnx._registered import register_module
from trtrnn.export.onnx._rewriter import RewriteReport, rewrite
from trtrnn.export.tensorrt._builder import EngineSummary, build_engine
from trtrnn.export.tensorrt._registry import register_plugins

__all__ = [
    "EngineSummary",
    "MismatchError",
    "NoGpuError",
    "RewriteReport",
    "Runner",
    "build_engine",
    "finalize",
    "load",
    "register_module",
    "register_ops",
    "register_plugins",
    "rewrite",
    "to_onnx",
]
