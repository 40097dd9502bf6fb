"""Stand-ins for TensorRT's runtime, engine and context, which cannot exist without a GPU.

They enforce the rules that NvInferRuntime.h states, and compute with the ONNX file's fallback
functions.
"""

from types import SimpleNamespace

import numpy as np
import onnx.parser

from tests.support.gpu import view
from trtrnn.export import load
from trtrnn.export.runtime.tensorrt.backend import tensorrt

trt = tensorrt("rtx")
_TYPES = {"float32": "FLOAT", "float16": "HALF", "bool": "BOOL", "int32": "INT32", "int64": "INT64"}


def install_engine(monkeypatch, gpu, onnx_path, profiles=()):
    """Make any plan that is loaded run as the ONNX file, with `profiles` as its axes' ranges.

    The object returned records each run. Setting its `faults` or `loads` makes loading fail.
    """
    state = SimpleNamespace(gpu=gpu, onnx_path=onnx_path, profiles=profiles, runs=[], faults=0)
    state.loads, state.host_code_allowed, state.strategy = True, False, None
    state.destroyed_in = []
    monkeypatch.setattr(trt, "Runtime", lambda logger: Runtime(state))
    return state


class Runtime:
    engine_host_code_allowed = False

    def __init__(self, state):
        self._state = state

    def get_engine_validity(self, buffer):
        validity = trt.EngineValidity.INVALID if self._state.faults else trt.EngineValidity.VALID
        return validity, self._state.faults

    def deserialize_cuda_engine(self, serialized_engine):
        self._state.host_code_allowed = self.engine_host_code_allowed
        return ICudaEngine(self._state) if self._state.loads else None


class ICudaEngine:
    def __init__(self, state):
        self._state, self._model = state, load(state.onnx_path, native=False, threads=1)
        self._specs = {spec.name: spec for spec in (*self._model.inputs, *self._model.outputs)}
        self._context = state.gpu.context()

    def __del__(self):
        self._state.destroyed_in.append(self._state.gpu.stack[-1:])

    @property
    def num_io_tensors(self):
        return len(self._specs)

    @property
    def num_optimization_profiles(self):
        return len(self._state.profiles) or 1

    def _dims(self, name, sizes):
        shape = self._specs[name].shape
        return trt.Dims([sizes.get(axis, -1) if isinstance(axis, str) else axis for axis in shape])

    def get_tensor_name(self, index):
        return list(self._specs)[index]

    def get_tensor_mode(self, name):
        return getattr(trt.TensorIOMode, "INPUT" if name in self._model.input_names else "OUTPUT")

    def get_tensor_shape(self, name):
        return self._dims(name, {})

    def get_tensor_dtype(self, name):
        return getattr(trt.DataType, _TYPES[self._specs[name].dtype.name])

    def get_tensor_location(self, name):
        return trt.TensorLocation.DEVICE

    def get_tensor_format(self, name):
        return trt.TensorFormat.LINEAR

    def get_tensor_profile_shape(self, name, profile_index):
        ranges = self._state.profiles[profile_index].items()
        return [self._dims(name, {axis: sizes[i] for axis, sizes in ranges}) for i in range(3)]

    def create_runtime_config(self):
        return SimpleNamespace()

    def create_execution_context(self, runtime_config=None):
        self._state.strategy = getattr(runtime_config, "cuda_graph_strategy", None)
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._state, self._gpu = engine, engine._state, engine._state.gpu
        assert self._gpu.context() == engine._context
        self._profile = 0
        self._sizes, self._addresses, self._allocators, self._changed = {}, {}, {}, True

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._profile, self._sizes, self._changed = profile_index, {}, True
        return True

    def set_input_shape(self, name, shape):
        low, _, high = self._engine.get_tensor_profile_shape(name, self._profile)
        self._sizes.update(zip(self._engine._specs[name].shape, shape, strict=True))
        self._changed = True
        return all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))

    def get_tensor_shape(self, name):
        return self._engine._dims(name, self._sizes)

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return memory % 256 == 0

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = output_allocator
        return isinstance(output_allocator, trt.IOutputAllocator)

    def execute_async_v3(self, stream_handle):
        gpu, specs, addresses = self._gpu, self._engine._specs, dict(self._addresses)
        shapes = {name: tuple(self.get_tensor_shape(name)) for name in specs}
        assert gpu.context() == self._engine._context
        assert all(gpu.can_read(address) for address in addresses.values() if address)
        assert not (self._changed and stream_handle in gpu.captures)
        assert all(addresses.get(name) or name in self._allocators for name in specs)
        self._changed = False
        run = SimpleNamespace(stream=stream_handle, profile=self._profile, addresses=addresses)
        self._state.runs.append(run)

        def tensor(name):
            array = view(addresses[name], shapes[name], specs[name].dtype)
            assert gpu.device_of(addresses[name], array.nbytes) is not None
            return array

        def compute():
            return self._engine._model.run({n: tensor(n) for n in self._engine._model.input_names})

        def write():
            run.finished = True
            for name, array in compute().items():
                np.copyto(tensor(name), array)

        for name, allocator in self._allocators.items():
            # TensorRT too must wait for the stream before it knows the shape.
            gpu.finish(stream_handle)
            array = compute()[name]
            size, shapes[name] = max(array.nbytes, 1), array.shape
            addresses[name] = allocator.reallocate_output_async(name, 0, size, 512, stream_handle)
            if not addresses[name]:
                return False
            assert addresses[name] % 512 == 0
            allocator.notify_shape(name, trt.Dims(array.shape))
        gpu.enqueue(stream_handle, write)
        return True


def write_model(path, text):
    """Save a graph that is given in ONNX's textual syntax, and return its path."""
    header = '<ir_version: 9, opset_import: ["" : 18, "mine" : 1]>'
    onnx.save(onnx.parser.parse_model(header + text), path)
    return path
