"""Opening a model file in the runtime that it belongs to."""

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from trtrnn.export.base.files import PathLike, existing_file
from trtrnn.export.runtime.gpu.cuda import gpu_index
from trtrnn.export.runtime.onnxruntime import OnnxGpuRunner, OnnxRunner
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.tensorrt.record import is_plan
from trtrnn.export.runtime.tensorrt.runner import EngineRunner

_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


def is_engine(path: Path) -> bool:
    """Return whether the file is a TensorRT engine, judging by its suffix or its first bytes."""
    return path.suffix.lower() in _ENGINE_SUFFIXES or (path.is_file() and is_plan(path))


def load(
    path: PathLike,
    *,
    native: bool = True,
    threads: int | None = None,
    device: str | None = None,
    plugins: Sequence[PathLike] = (),
    cuda_graph: bool = False,
) -> Runner:
    """Open an ONNX file in ONNX Runtime, or an engine in TensorRT.

    Args:
        path: an ONNX file or an engine.
        native: run trtrnn's nodes on its kernels. False gives a stock session, which runs the
            fallback functions in the file.
        threads: the size of ONNX Runtime's pool, up to 1024; by default, one thread for each core.
        device: "cpu", "cuda" or "cuda:N". By default an ONNX file runs on the CPU, and an engine
            on the current GPU.
        plugins: the user's own TensorRT plugins, as `build_engine` took them.
        cuda_graph: replay an engine as a CUDA graph while its inputs' shapes stay the same.
    """
    file = existing_file(path)
    if is_engine(file):
        if not native or threads is not None:
            raise ValueError(f"native and threads apply to ONNX files, and {file} is an engine")
        if device == "cpu":
            raise ValueError(f"{file} is an engine, and runs only on a GPU. Use the ONNX file.")
        index = gpu_index("cuda" if device is None else device)
        return EngineRunner(file, device=index, plugins=plugins, cuda_graph=cuda_graph)
    if plugins or cuda_graph:
        raise ValueError(f"plugins and cuda_graph apply to engines, and {file} is an ONNX file")
    if device is None or device == "cpu":
        return OnnxRunner(file, native=native, threads=threads)
    return OnnxGpuRunner(file, native=native, threads=threads, device=gpu_index(device), tf32=True)


def load_for_comparing(
    path: Path, *, native: bool = True, device: str | None = None, plugins: Sequence[PathLike] = ()
) -> Runner:
    """Load a model as `load` does, but with TF32 off if an ONNX file runs on a GPU.

    An engine's use of TF32 was decided when it was built. `plugins` is ignored for an ONNX file, so
    that the same arguments serve both sides of a comparison.
    """
    if is_engine(path):
        return load(path, native=native, device=device, plugins=plugins)
    if device is None or device == "cpu":
        return load(path, native=native)
    return OnnxGpuRunner(path, native=native, threads=None, device=gpu_index(device), tf32=False)


def load_edited(path: Path, edited: ir.Model, *, device: str | None) -> Runner:
    """Load the changed model of an ONNX file for comparing, without writing a copy."""
    if device is None or device == "cpu":
        return OnnxRunner(path, native=True, threads=None, edited=edited)
    index = gpu_index(device)
    return OnnxGpuRunner(path, native=True, threads=None, device=index, tf32=False, edited=edited)
