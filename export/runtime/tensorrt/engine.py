"""Loading an engine file and reading its interface, with an error that explains each failure."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trtrnn.export.base.files import PathLike, existing_file
from trtrnn.export.base.specs import Profile, TensorSpec
from trtrnn.export.runtime.gpu.cuda import on_device
from trtrnn.export.runtime.tensorrt.backend import errors, is_rtx, require_gpu, tensorrt
from trtrnn.export.runtime.tensorrt.network import named_shape, numpy_type
from trtrnn.export.runtime.tensorrt.record import (
    Record,
    backend_of,
    needs,
    plugin_text,
    profile_entries,
    read_record,
    report,
    tensor_entries,
)
from trtrnn.export.runtime.tensorrt.registry import registry


class Engine:
    """A deserialized engine on a GPU, with the specs of its inputs and outputs, and its profiles.

    `purpose` starts the error message if there is no suitable GPU, as in "Running an engine".
    """

    def __init__(
        self, path: Path, plugins: Sequence[PathLike], device: int | None, *, purpose: str
    ) -> None:
        self._path, self.record = path, read_record(path)
        self.trt = tensorrt(self.record["backend"] if self.record else backend_of(path))
        self._register_plugins(plugins)
        self.device = require_gpu(self.trt, purpose, device)
        with on_device(self.device):
            self.handle = engine = self._deserialize()

        names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
        inputs = [n for n in names if engine.get_tensor_mode(n) == self.trt.TensorIOMode.INPUT]
        self.inputs = [self._spec(name) for name in inputs]
        self.outputs = [self._spec(name) for name in names if name not in inputs]
        dynamic = [name for name in inputs if -1 in tuple(engine.get_tensor_shape(name))]
        # An input that its ranges made static stays in the profiles, since the ONNX file's is not.
        ranged = self.record["profiles"][0] if self.record and self.record["profiles"] else ()
        static = {
            name: (shape, shape, shape)
            for name in inputs
            if name in ranged and -1 not in (shape := tuple(engine.get_tensor_shape(name)))
        }
        count = engine.num_optimization_profiles if dynamic or static else 0
        self.profiles = [{**self._profile(index, dynamic), **static} for index in range(count)]

    def create_context(self, *, cuda_graph: bool) -> Any:
        """Create an execution context. With `cuda_graph`, TensorRT-RTX captures its own graphs."""
        if cuda_graph:
            self._config = config = self.handle.create_runtime_config()
            config.cuda_graph_strategy = self.trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            context = self.handle.create_execution_context(config)
        else:
            context = self.handle.create_execution_context()
        if context is None:
            raise RuntimeError(f"{self._path} cannot be made ready: {errors(self.trt).take()}")
        return context

    def _register_plugins(self, plugins: Sequence[PathLike]) -> None:
        """Register the user's plugins and trtrnn's, and check that the engine needs no others."""
        known = registry(self.trt)
        known.add(plugins)
        used = self.record["plugins"] if self.record else []
        external = [plugin for plugin in used if not plugin["embedded"]]
        if external or not self.record:
            known.add_own()
        for plugin in external:
            if (plugin["name"], plugin["version"], plugin["namespace"]) not in known.creators():
                raise ValueError(
                    f"{self._path} needs {plugin_text(plugin)}, which is not registered. "
                    "Give it with --plugin, or in Python with plugins=[...]."
                )

    def _deserialize(self) -> Any:
        trt, log, plan = self.trt, errors(self.trt), self._path.read_bytes()
        log.take()
        self._runtime = runtime = trt.Runtime(log.logger)
        if self.record and any(plugin["embedded"] for plugin in self.record["plugins"]):
            runtime.engine_host_code_allowed = True
        if is_rtx(trt):
            validity, flags = runtime.get_engine_validity(plan)
            if validity == trt.EngineValidity.INVALID:
                faults = trt.EngineInvalidityDiagnostics.__members__.items()
                found = [name.replace("_", " ").lower() for name, f in faults if flags & f.value]
                raise self._load_error(", ".join(found) or log.take())
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise self._load_error(log.take())
        return engine

    def _load_error(self, reason: str) -> ValueError:
        wanted = f" It needs {'; '.join(needs(self.record))}." if self.record else ""
        return ValueError(
            f"{self.trt.__name__} {self.trt.__version__} cannot load {self._path}: {reason}."
            f"{wanted} Build it again on this machine."
        )

    def _spec(self, name: str) -> TensorSpec:
        engine, trt = self.handle, self.trt
        if engine.get_tensor_location(name) != trt.TensorLocation.DEVICE:
            raise ValueError(f"{name!r} of {self._path} is a shape tensor, which the runner lacks")
        if engine.get_tensor_format(name) != trt.TensorFormat.LINEAR:
            raise ValueError(f"{name!r} of {self._path} must have the linear format")
        entries = self.record["inputs"] + self.record["outputs"] if self.record else []
        declared = next((entry["shape"] for entry in entries if entry["name"] == name), None)
        shape = named_shape(engine.get_tensor_shape(name), declared)
        return TensorSpec(name, numpy_type(engine.get_tensor_dtype(name)), shape)

    def _profile(self, index: int, names: Sequence[str]) -> Profile:
        found = {name: self.handle.get_tensor_profile_shape(name, index) for name in names}
        return {name: (tuple(a), tuple(b), tuple(c)) for name, (a, b, c) in found.items()}


def describe_engine(path: PathLike, plugins: Sequence[PathLike] = ()) -> dict[str, Any]:
    """Return the report that `trtrnn build --json` printed for this engine.

    An engine that another tool built has no record, so it must be loaded, which needs a GPU.
    """
    file = existing_file(path)
    record = read_record(file)
    if record is None:
        engine = Engine(file, plugins, None, purpose="Reading an engine that trtrnn did not build")
        record = Record(
            backend=engine.trt.__name__,
            version=engine.trt.__version__,
            compute_capabilities=[],
            inputs=tensor_entries(engine.inputs),
            outputs=tensor_entries(engine.outputs),
            profiles=profile_entries(engine.profiles),
            plugins=[],
            plugin_layers=None,
            function_layers=None,
        )
    return report(file, record)
