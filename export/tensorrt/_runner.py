"""Running an engine on NumPy arrays."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trtrnn.export._runner import UNNAMED, Arrays, InputSpec, Runner
from trtrnn.export.tensorrt._backend import errors, tensorrt
from trtrnn.export.tensorrt._gpu import require_gpu, transfer
from trtrnn.export.tensorrt._plugin import register_plugins


class EngineRunner(Runner):
    def __init__(self, path: Path) -> None:
        self._trt = trt = tensorrt()
        require_gpu(trt, "Running an engine")
        register_plugins(trt)
        self._log = errors(trt)
        self._runtime = trt.Runtime(self._log.logger)
        self._engine = engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
        self._context = None if engine is None else engine.create_execution_context()
        if self._context is None:
            raise ValueError(f"{trt.__name__} cannot load {path}: {self._log.take()}")
        self._lock = threading.Lock()  # a context runs one batch at a time

        names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
        inputs = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
        specs = list(map(self._spec, inputs))
        dynamic = [spec.name for spec in specs if UNNAMED in (spec.shape or ())]
        profiles: list[Any] = [
            {n: tuple(map(tuple, engine.get_tensor_profile_shape(n, 0))) for n in dynamic}
        ]
        super().__init__(specs, [self._spec(n) for n in names if n not in inputs], profiles)

    def _spec(self, name: str) -> InputSpec:
        shape = tuple(UNNAMED if size < 0 else size for size in self._engine.get_tensor_shape(name))
        return InputSpec(name, self._dtype(name), shape)

    def _dtype(self, name: str) -> np.dtype[Any]:
        dtype = self._engine.get_tensor_dtype(name)
        if dtype == self._trt.DataType.BF16:
            return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
        scalar: type[np.generic] = self._trt.nptype(dtype)
        return np.dtype(scalar)

    def _run(self, inputs: Arrays) -> Arrays:
        context: Any = self._context
        with self._lock, transfer() as gpu:
            for name, array in inputs.items():
                if not context.set_input_shape(name, array.shape):
                    low, _, high = map(tuple, self._engine.get_tensor_profile_shape(name, 0))
                    raise ValueError(
                        f"input {name!r} must be from {low} to {high}, got {array.shape}"
                    )
            outputs = {name: self._empty_output(context, name) for name in self.output_names}
            addresses = {name: gpu.allocate(a.nbytes) for name, a in (inputs | outputs).items()}
            for name, address in addresses.items():
                context.set_tensor_address(name, address)

            for name, array in inputs.items():
                gpu.copy(addresses[name], array.ctypes.data, array.nbytes)
            if not context.execute_async_v3(int(gpu.stream)):
                raise RuntimeError(f"the engine failed: {self._log.take()}")
            for name, array in outputs.items():
                gpu.copy(array.ctypes.data, addresses[name], array.nbytes)
            gpu.wait()
        return outputs

    def _empty_output(self, context: Any, name: str) -> np.ndarray[Any, Any]:
        shape = context.get_tensor_shape(name)
        # The bindings mark an unknown rank with a negative length, which len() refuses.
        if shape.__len__() < 0 or min(shape, default=0) < 0:
            raise ValueError(
                f"the shape of output {name!r} does not follow from those of the inputs: "
                f"{self._log.take()}"
            )
        return np.empty(tuple(shape), self._dtype(name))
