"""The routes that `trtrnn doctor` checks: each runtime and device, and what it needs."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtrnn.export.base.errors import NoGpuError
from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.storage import save
from trtrnn.export.runtime.gpu.cuda import find_gpu, require_driver_for
from trtrnn.export.runtime.gpu.driver import kernels_part, torch_part
from trtrnn.export.runtime.loading import load_for_comparing
from trtrnn.export.runtime.onnxruntime import onnxruntime_module, require_cuda_provider
from trtrnn.export.runtime.tensorrt.backend import is_rtx, require_gpu, tensorrt
from trtrnn.export.runtime.tensorrt.builder import build_engine
from trtrnn.export.tools.doctor.cases import Case, as_model
from trtrnn.extras import require
from trtrnn.native import DType

_ALL_TYPES = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)


class Route(NamedTuple):
    """One way to run the ops, such as ONNX Runtime on the CPU."""

    name: str
    require: Callable[[], object]
    """A function that raises an error saying what is missing, and how to get it."""
    run: Callable[[Sequence[Case], Path], Arrays | None]
    """A function that runs the cases in a scratch folder. It returns None if it only builds."""
    dtypes: Sequence[DType] = _ALL_TYPES
    takes_layers: bool = False
    """Whether layer nodes reach this route. An engine gets their recurrences instead."""

    def obstacle(self) -> str | None:
        """Return why this machine cannot take the route, or None if it can."""
        try:
            self.require()
        except (ImportError, OSError, RuntimeError) as error:
            return str(error)
        return None


def _torch(device: str) -> Any:
    torch = require("torch", extra="torch", purpose="Training")
    if device == "cpu":
        return torch
    if not torch.version.cuda:
        raise NoGpuError(f"torch {torch.__version__} is for the CPU. Install a build with CUDA.")
    require_driver_for(torch_part(torch))
    if not torch.cuda.is_available():
        raise NoGpuError(f"torch finds no NVIDIA GPU with a driver for CUDA {torch.version.cuda}")
    _require_kernels()
    return torch


def _require_kernels() -> None:
    if not (part := kernels_part()).cuda:
        raise NoGpuError("trtrnn was built without CUDA. Reinstall it with TRTRNN_NO_CUDA=0.")
    require_driver_for(part)


def _run_in_torch(device: str, cases: Sequence[Case], folder: Path) -> Arrays:
    torch = _torch(device)
    from trtrnn.ops.launcher import launch

    outputs: Arrays = {}
    for case in cases:
        tensors = [
            torch.from_numpy(array.astype(np.float32)).to(device, getattr(torch, array.dtype.name))
            for array in case.inputs.values()
        ]
        results = launch(case.op.name, tensors, case.attributes)
        outputs.update(zip(case.outputs, (t.float().cpu().numpy() for t in results), strict=True))
    return outputs


def _saved(cases: Sequence[Case], folder: Path) -> Path:
    save(as_model(cases), path := folder / "model.onnx")
    return path


def _run_file(path: Path, cases: Sequence[Case], **options: Any) -> Arrays:
    inputs = {name: array for case in cases for name, array in case.inputs.items()}
    return load_for_comparing(path, **options).run(inputs)


def _run_in_onnxruntime(cases: Sequence[Case], folder: Path, **options: Any) -> Arrays:
    return _run_file(_saved(cases, folder), cases, **options)


def _onnxruntime_gpu() -> None:
    require_cuda_provider()
    find_gpu("ONNX Runtime's CUDA provider")
    _require_kernels()


def _tensorrt(backend: str, *, runs: bool) -> None:
    trt = tensorrt(backend)
    if runs or not is_rtx(trt):
        require_gpu(trt, "Running an engine")
        _require_kernels()


def _run_engine(backend: str, cases: Sequence[Case], folder: Path, *, runs: bool) -> Arrays | None:
    engine = build_engine(_saved(cases, folder), folder / "model.engine", backend=backend)
    return _run_file(engine.path, cases) if runs else None


def _engines(name: str, backend: str, *, runs: bool) -> Route:
    return Route(
        name, partial(_tensorrt, backend, runs=runs), partial(_run_engine, backend, runs=runs)
    )


ROUTES = (
    Route("PyTorch, CPU", partial(_torch, "cpu"), partial(_run_in_torch, "cpu")),
    Route("PyTorch, GPU", partial(_torch, "cuda"), partial(_run_in_torch, "cuda")),
    # NumPy arrays of bfloat16 cannot enter a session on the CPU.
    Route(
        "ONNX Runtime, CPU",
        onnxruntime_module,
        _run_in_onnxruntime,
        _ALL_TYPES[:2],
        takes_layers=True,
    ),
    Route(
        "ONNX Runtime, fallback",
        onnxruntime_module,
        partial(_run_in_onnxruntime, native=False),
        _ALL_TYPES[:2],
        takes_layers=True,
    ),
    Route(
        "ONNX Runtime, GPU",
        _onnxruntime_gpu,
        partial(_run_in_onnxruntime, device="cuda"),
        _ALL_TYPES[:2],
        takes_layers=True,
    ),
    _engines("TensorRT", "tensorrt", runs=True),
    _engines("TensorRT-RTX, build", "rtx", runs=False),
    _engines("TensorRT-RTX, run", "rtx", runs=True),
)
