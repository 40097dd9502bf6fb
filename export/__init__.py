"""Deployment: ONNX files, ONNX Runtime and TensorRT. Only exporting a module needs PyTorch."""

from trtrnn.export.base.errors import MismatchError, NoGpuError
from trtrnn.export.graph.fallbacks.attach import finalize
from trtrnn.export.graph.rewriter import RewriteReport
from trtrnn.export.pytorch.exporter import ExportReport, to_onnx
from trtrnn.export.pytorch.registration import register_module
from trtrnn.export.runtime.loading import load
from trtrnn.export.runtime.onnxruntime import register_ops
from trtrnn.export.runtime.rewriting import rewrite
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.stream import Stream
from trtrnn.export.runtime.tensorrt.builder import EngineSummary, build_engine
from trtrnn.export.runtime.tensorrt.registry import register_plugins
from trtrnn.loops.report import LoopReport

__all__ = [
    "EngineSummary",
    "ExportReport",
    "LoopReport",
    "MismatchError",
    "NoGpuError",
    "RewriteReport",
    "Runner",
    "Stream",
    "build_engine",
    "finalize",
    "load",
    "register_module",
    "register_ops",
    "register_plugins",
    "rewrite",
    "to_onnx",
]
