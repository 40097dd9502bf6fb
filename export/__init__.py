"""Deployment: ONNX files, ONNX Runtime and TensorRT. Only `to_onnx` needs PyTorch."""

from trtrnn.export._load import load
from trtrnn.export._onnxruntime import register_ops
from trtrnn.export._runner import Runner
from trtrnn.export.onnx._exporter import to_onnx
from trtrnn.export.tensorrt._builder import EngineSummary, build_engine
from trtrnn.export.tensorrt._gpu import NoGpuError

__all__ = [
    "EngineSummary",
    "NoGpuError",
    "Runner",
    "build_engine",
    "load",
    "register_ops",
    "to_onnx",
]
