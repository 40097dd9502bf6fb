"""Opening a model file in the runtime that it belongs to."""

from pathlib import Path

from trtrnn.export._files import PathLike, existing_file
from trtrnn.export._onnxruntime import OnnxRunner
from trtrnn.export._runner import Runner
from trtrnn.export.tensorrt._runner import EngineRunner

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


def is_engine(path: Path) -> bool:
    return path.suffix.lower() in _ENGINE_SUFFIXES


def load(
    path: PathLike, *, native: bool = True, threads: int | None = None, device: str | None = None
) -> Runner:
    """Open an ONNX file in ONNX Runtime on the CPU, or an engine in TensorRT.

    Args:
        path: an engine if it ends in .engine, .plan or .trt, and otherwise an ONNX file.
        native: run trtrnn's nodes on its kernels. False gives a stock session, which runs the
            fallback functions in the file.
        threads: the size of ONNX Runtime's pool; by default, one thread for each core.
    """
    file = existing_file(path)
    if device not in (None, "cuda" if is_engine(file) else "cpu"):
        raise ValueError(f"{file} cannot run on {device!r}")
    if not is_engine(file):
        return OnnxRunner(file, native=native, threads=threads)
    if not native or threads is not None:
        raise ValueError(f"native and threads apply to ONNX files, and {file} is an engine")
    return EngineRunner(file)
