"""Running ONNX files in ONNX Runtime, with trtrnn's custom-op library or without it."""

import contextlib
import ctypes
import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.export.base.errors import NoGpuError
from trtrnn.export.base.text import printable
from trtrnn.export.graph.declarations import input_specs, output_specs
from trtrnn.export.graph.node_checks import check_nodes
from trtrnn.export.graph.queries import all_nodes, is_onnx_op
from trtrnn.export.graph.stock import STOCK
from trtrnn.export.graph.storage import read_outline, serialized
from trtrnn.export.graph.stream_clues import StreamClues, read_clues
from trtrnn.export.graph.stream_record import StreamRecord, read_stream_record
from trtrnn.export.runtime.gpu.arrays import DEFAULT_STREAM, AnyArrays, GpuArray
from trtrnn.export.runtime.gpu.cuda import (
    call,
    clear_in_context,
    find_gpu,
    primary_context,
    require_driver_for,
)
from trtrnn.export.runtime.gpu.dlpack import GpuOutput
from trtrnn.export.runtime.gpu.driver import gpu_extra, onnxruntime_part
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.stream import kind_of
from trtrnn.extras import install_command, require
from trtrnn.native import library_path

# ONNX Runtime logs each error that it also raises, unless told to log fatal ones only.
_FATAL = 4

# ONNX Runtime starts every thread at once, and aborts the process if the system refuses one.
MOST_THREADS = 1024

# A runner remembers up to this many sets of input types and shapes as checked.
_MOST_SIGNATURES = 4096

# This setting says where the external weights are of a model that is loaded from memory.
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"

# The custom-op library reads this setting, and leaves layer nodes to their functions on a GPU.
_DEVICE = "trtrnn.device"

_CPU_PROVIDER, _CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
_EMPTY_STAND_IN = np.empty(1)


def register_ops(session_options: Any, *, device: Literal["cpu", "cuda"] | None = None) -> None:
    """Make sessions created with these `onnxruntime.SessionOptions` run trtrnn's kernels.

    Args:
        device: where the sessions will run. The default is the environment's TRTRNN_DEVICE, or
            else "cuda" if this ONNX Runtime has the CUDA provider. Either runs on both, but only
            "cpu" gives the CPU's fastest kernels, and only "cuda" keeps a layer on the GPU.
    """
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or None, got {device!r}")
    if not isinstance(session_options, onnxruntime_module().SessionOptions):
        raise TypeError(
            "session_options must be an onnxruntime.SessionOptions, "
            f"got {type(session_options).__name__}"
        )
    if device:
        session_options.add_session_config_entry(_DEVICE, device)
    session_options.register_custom_ops_library(str(library_path("trtrnn_onnxruntime")))


class OnnxRunner(Runner):
    """Runs an ONNX file on the CPU provider.

    `edited` is the file's model after some change. It is loaded from memory in place of the file.
    """

    def __init__(
        self, path: Path, *, native: bool, threads: int | None, edited: ir.Model | None = None
    ) -> None:
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a positive integer or None, got {threads!r}")
        if threads is not None and threads > MOST_THREADS:
            raise ValueError(f"threads must be at most {MOST_THREADS}, got {threads}")
        onnxruntime = onnxruntime_module()
        check_nodes(outline := read_outline(path) if edited is None else edited)
        super().__init__(input_specs(outline), output_specs(outline))
        self._metadata, self._path = dict(outline.metadata_props), path.absolute()
        self._stamp = _stamp_of(self._path)
        self._has_stock_nodes = any(is_onnx_op(node, *STOCK) for node in all_nodes(outline))
        self._accepted: set[object] = set()

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = _FATAL
        if native:
            register_ops(options, device="cpu" if self.device == "cpu" else "cuda")
        if edited is not None:
            options.add_session_config_entry(_WEIGHTS_FOLDER, str(path.absolute().parent))
        try:
            self._session = self._open(str(path) if edited is None else serialized(edited), options)
        except NoGpuError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no other common base class.
            raise ValueError(f"ONNX Runtime cannot load {path}: {_cause(error)}") from error
        if self.device == "cpu":
            self._run_bare = self._session._sess.run

    def _read_stream_record(self) -> StreamRecord | None:
        return read_stream_record(self._metadata)

    def _read_clues(self) -> StreamClues:
        # Following the data flow takes longer than loading, so it waits until a stream needs it.
        cause = f"{self._path} was changed or removed after it was loaded"
        if _stamp_of(self._path) == self._stamp:
            try:
                return read_clues(self._path)
            except ValueError as error:  # ONNX Runtime takes some files that onnx_ir does not.
                cause = str(error)
        warnings.warn(f"only names can show the states, since {cause}", stacklevel=6)
        return super()._read_clues()

    def _open(self, model: str | bytes, options: Any) -> Any:
        return onnxruntime_module().InferenceSession(model, options, providers=[_CPU_PROVIDER])

    def run(self, inputs: Mapping[str, Any], *, stream: Any = None) -> dict[str, Any]:
        """Do what `Runner.run` does, without the checks for arrays like those of an earlier run."""
        # Whatever goes wrong here happens again below, where it gets a clear message.
        try:
            if stream is None and (*inputs, *map(kind_of, inputs.values())) in self._accepted:
                # The session's own `run` would check the inputs again, which takes as long.
                arrays = self._session._sess.run(self.output_names, inputs, None)
                return dict(zip(self.output_names, arrays))  # noqa: B905 (the keyword is slow)
        except Exception:
            pass
        outputs = super().run(inputs, stream=stream)
        if self.device == "cpu" and all(type(array) is np.ndarray for array in inputs.values()):
            if len(self._accepted) >= _MOST_SIGNATURES:
                self._accepted.clear()
            self._accepted.add((*inputs, *map(kind_of, inputs.values())))
        return outputs

    def _run(
        self, inputs: AnyArrays, stream: int | None, carried: Mapping[str, str]
    ) -> dict[str, Any]:
        for name, array in inputs.items() if self._has_stock_nodes else ():
            if 0 in array.shape and name not in carried:
                raise ValueError(
                    f"input {name!r} is empty, on which ONNX Runtime's own recurrent nodes abort. "
                    "Replace them with: trtrnn rewrite"
                )
        try:
            outputs = self._outputs(inputs, carried)
        except Exception as error:
            invalid = isinstance(error, ValueError) or type(error).__name__ == "InvalidArgument"
            raise (ValueError if invalid else RuntimeError)(_cause(error)) from error
        return dict(zip(self.output_names, outputs, strict=True))

    def _outputs(self, inputs: AnyArrays, carried: Mapping[str, str]) -> Sequence[Any]:
        outputs: Sequence[Any] = self._session.run(self.output_names, inputs)
        return outputs


class OnnxGpuRunner(OnnxRunner):
    """Runs an ONNX file on the CUDA provider.

    The provider has its own stream, so each run waits for the device before and after.
    """

    def __init__(
        self,
        path: Path,
        *,
        native: bool,
        threads: int | None,
        device: int | None,
        tf32: bool,
        edited: ir.Model | None = None,
    ) -> None:
        require_cuda_provider()
        self._index = find_gpu("Running an ONNX file with device='cuda'", device)
        self.device, self._tf32 = f"cuda:{self._index}", tf32
        # The provider calls cudaSetDevice, so it works in the primary context and in no other.
        self._cuda = primary_context(self._index)
        with self._cuda:
            clear_in_context(self)
            super().__init__(path, native=native, threads=threads, edited=edited)

    def _open(self, model: str | bytes, options: Any) -> Any:
        onnxruntime = onnxruntime_module()
        # The provider does not look in site-packages for CUDA's libraries. This call prints what
        # it cannot load, which would spoil a command's JSON.
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            onnxruntime.preload_dlls()
        settings = {"device_id": self._index, "use_tf32": int(self._tf32)}
        providers = [(_CUDA_PROVIDER, settings), _CPU_PROVIDER]
        session = onnxruntime.InferenceSession(
            model, options, providers=providers, enable_fallback=0
        )
        session.disable_fallback()  # Older releases ignore `enable_fallback`.
        if _CUDA_PROVIDER not in session.get_providers():
            cause = "".join(f"{line}. " for line in printed.getvalue().splitlines()[:1])
            raise NoGpuError(
                f"ONNX Runtime could not start its CUDA provider, and would run on the CPU. {cause}"
                "For its CUDA and cuDNN libraries, run in the trtrnn checkout: "
                f"{install_command(gpu_extra('onnxruntime-gpu'))}"
            )
        return session

    @contextlib.contextmanager
    def _copying(self) -> Iterator[int]:
        with self._cuda:  # Every run has waited for its outputs already.
            try:
                yield DEFAULT_STREAM
            finally:
                call("cudaStreamSynchronize", DEFAULT_STREAM)

    def _run(
        self, inputs: AnyArrays, stream: int | None, carried: Mapping[str, str]
    ) -> dict[str, Any]:
        # The provider synchronizes whichever device is current, and then leaves its own device
        # current. So select that device here, and restore the caller's afterwards.
        with self._cuda:
            return super()._run(inputs, stream, carried)

    def _outputs(self, inputs: AnyArrays, carried: Mapping[str, str]) -> Sequence[Any]:
        # Each run has its own binding, since threads share the session.
        binding = self._session.io_binding()
        on_gpu = any(isinstance(a, GpuArray) for name, a in inputs.items() if name not in carried)
        kept = set(self.output_names if on_gpu else carried.values())
        for name, array in inputs.items():
            if isinstance(array, GpuArray) and array.nbytes:
                if name not in carried:
                    self._cuda.check_input(name, array.address)
                place, address = ("cuda", self._index), array.address
            else:
                # An empty GPU array has a null address, which ONNX Runtime refuses.
                host = _EMPTY_STAND_IN if isinstance(array, GpuArray) else array
                place, address = ("cpu", 0), host.ctypes.data
            binding.bind_input(name, *place, _element_type(array.dtype), array.shape, address)
        for name in self.output_names:
            binding.bind_output(name, *(("cuda", self._index) if name in kept else ("cpu", 0)))
        binding.synchronize_inputs()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        arrays = [
            # The binding owns the values' memory, so each output keeps it alive.
            GpuOutput(v.data_ptr(), tuple(v.shape()), spec.dtype, None, (v, binding), self._cuda)
            for spec, v in zip(self.outputs, binding.get_outputs(), strict=True)
        ]
        named = zip(self.output_names, arrays, strict=True)
        return [array if name in kept else _from_host_memory(array) for name, array in named]


def require_cuda_provider() -> None:
    """Raise an error with the install command unless ONNX Runtime can use the GPU."""
    purpose, extra = "Running an ONNX file on a GPU", gpu_extra("onnxruntime-gpu")
    onnxruntime = require("onnxruntime", extra=extra, purpose=purpose)
    if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise NoGpuError(
            f"{purpose} needs onnxruntime-gpu, and this onnxruntime has no CUDA provider. In the "
            f"trtrnn checkout, run: pip uninstall onnxruntime && {install_command(extra)}"
        )
    if not hasattr(onnxruntime, "preload_dlls"):
        raise NoGpuError(
            f"{purpose} needs onnxruntime-gpu 1.21 or later, got {onnxruntime.__version__}. In the "
            f"trtrnn checkout, run: {install_command(extra)}"
        )
    require_driver_for(onnxruntime_part(onnxruntime))


def _stamp_of(path: Path) -> tuple[int, int] | None:
    """Return what tells one version of a file from another, or None if the file is gone."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _element_type(dtype: np.dtype[Any]) -> Any:
    """Return the type for `bind_input`: ONNX's number for it, only if NumPy lacks the type.

    ONNX Runtime before 1.20 takes only NumPy's own types.
    """
    return int(ir.DataType.from_numpy(dtype)) if dtype.kind == "V" else dtype.type


def _from_host_memory(view: GpuArray) -> NDArray[Any]:
    """Copy an output into a NumPy array. ONNX Runtime's own conversion lacks bfloat16."""
    array = np.empty(view.shape, view.dtype)
    ctypes.memmove(array.ctypes.data, view.address, array.nbytes)
    return array


def onnxruntime_module() -> Any:
    return require("onnxruntime", extra="onnxruntime", purpose="Running an ONNX file")


def _cause(error: Exception) -> str:
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).strip()
    return printable(text, keep="\n\t")
