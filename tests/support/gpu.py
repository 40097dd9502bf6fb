"""A stand-in for CUDA, whose memory is the host's.

A stream's work runs only when something waits for it, so a missing wait gives a wrong result every
time. The arguments of each call are checked against the signature in cuda-bindings.

Contexts follow "Interactions with the CUDA Driver API" in the runtime's manual: each thread has a
stack of them, and `cudaSetDevice` replaces the top one with the device's primary context.
"""

import ctypes
import inspect
import itertools
import threading
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
from cuda.bindings import driver
from cuda.bindings import runtime as cudart
from torch.utils.dlpack import DLDeviceType, from_dlpack

from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.layer_splitting import split_layers
from trtrnn.export.graph.storage import read_model
from trtrnn.export.runtime.gpu import cuda
from trtrnn.export.runtime.gpu import driver as driver_module

STATUS = cudart.cudaError_t
# The primary context of device N has the handle PRIMARY + N.
PRIMARY = 1000


def view(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def taken_by_torch(array, **options):
    """Return a GPU output as a torch tensor, through DLPack.

    The capsule must name a CUDA device. It is then relabelled as host memory, which it really is.
    """
    capsule = array.__dlpack__(max_version=(1, 0), **options)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    # In a DLTensor, the device follows the 8-byte data pointer.
    device = view(tensor + 8, 2, np.int32)
    assert tuple(device) == array.__dlpack_device__()
    assert device[0] == DLDeviceType.kDLCUDA
    device[:] = DLDeviceType.kDLCPU, 0
    return from_dlpack(capsule)


def in_tf32(path):
    """Return the model's bytes, with its main graph's MatMul inputs rounded to TF32's 10 bits."""
    split_layers(split := read_model(Path(path)))  # A GPU runs a layer's product as a MatMul.
    attach_functions(split)
    model, numbers = ir.to_proto(split), itertools.count()
    nodes = list(model.graph.node)
    del model.graph.node[:]
    # Veltkamp's splitting keeps the leading 24 - 13 bits of a float32.
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(2**13 + 1), "splitter"))
    for node in nodes:
        for index, x in enumerate(node.input if node.op_type == "MatMul" else ()):
            big, rest, node.input[index] = (f"tf32_{next(numbers)}" for _ in range(3))
            model.graph.node.extend(
                [
                    onnx.helper.make_node("Mul", [x, "splitter"], [big]),
                    onnx.helper.make_node("Sub", [big, x], [rest]),
                    onnx.helper.make_node("Sub", [big, rest], [node.input[index]]),
                ]
            )
        model.graph.node.append(node)
    return model.SerializeToString()


class Gpu:
    def __init__(self, monkeypatch):
        self.capability, self.count, self.largest_block = (8, 9), 2, 1 << 30
        self.calls, self.blocks, self.captures = Counter(), {}, {}
        self._work, self._done, self._handles = defaultdict(list), Counter(), itertools.count(100)
        # This maps each context that has been made to its device.
        self.contexts = {}
        # This maps each block of memory and each stream to its context.
        self.owners = {}
        self._thread, self.driver_cuda = threading.local(), "13.0"
        for module in (cuda, driver_module):
            monkeypatch.setattr(module, "driver_cuda", lambda: self.driver_cuda)
        for name in dir(self):
            if name.startswith("cu"):
                module = cudart if name.startswith("cuda") else driver
                monkeypatch.setattr(module, name, self._checked(module, name))

    def _checked(self, module, name):
        signature = inspect.signature(getattr(module, name))

        def call(*arguments):
            self.calls[name] += 1
            result = getattr(self, name)(**signature.bind(*arguments).arguments)
            if isinstance(result, STATUS):
                return result, None
            return (STATUS.cudaSuccess,) if result is None else (STATUS.cudaSuccess, result)

        return call

    @property
    def stack(self):
        return vars(self._thread).setdefault("stack", [])

    def context(self):
        """Return the current context. Like CUDA's runtime, make device 0's current if none is."""
        if not self.stack:
            self.cudaSetDevice(0)
        return self.stack[-1]

    def make_context(self, device=0):
        """Create a context that is not the primary one and push it, as pycuda.autoinit does."""
        self.contexts[handle := next(self._handles)] = device
        self.stack.append(handle)
        return handle

    def enqueue(self, stream, work):
        self.captures.get(stream, self._work[stream]).append(work)

    def finish(self, stream, count=None):
        """Run the work that is queued on the stream: all of it, or its first `count` items."""
        while self._done[stream] < (len(self._work[stream]) if count is None else count):
            queue, place = self._work[stream], self._done[stream]
            self._done[stream] += 1
            # Finished work is dropped, so that it keeps no array alive.
            work, queue[place] = queue[place], None
            work()

    def _block_of(self, address, size=1):
        for start, (memory, _) in list(self.blocks.items()):
            if start <= address < start + memory.size:
                assert address + size <= start + memory.size, "past the end of a block"
                return start
        return None

    def device_of(self, address, size=1):
        """Return the device that holds this memory, or None for host memory."""
        start = self._block_of(address, size)
        return start and self.blocks[start][1]

    def can_read(self, address):
        """Return whether a kernel launched in the current context could read this address."""
        start = self._block_of(address)
        return start and self.owners[start] in (0, self.context())

    def array(self, values, *, stream=None, offset=0, **interface):
        """Return `values` as a GPU array like CuPy's. With a stream, they arrive when it runs."""
        address = self.cudaMalloc(values.nbytes + offset + 1) + offset
        self.cudaMemcpyAsync(address, values.ctypes.data, values.nbytes, None, stream)
        self.finish(None)
        # The default stream has no single owner, since each context has its own.
        if stream and stream > 1:
            self.owners.setdefault(stream, self.context())
        interface = {"shape": values.shape, "typestr": values.dtype.str, **interface}
        interface |= {"version": 3, "data": (address, False), "stream": stream}
        return SimpleNamespace(__cuda_array_interface__=interface, address=address)

    def read(self, array):
        """Copy an array to the host, after waiting only for the stream that its interface names."""
        interface = array.__cuda_array_interface__
        self.finish(interface["stream"])
        return view(interface["data"][0], interface["shape"], interface["typestr"]).copy()

    def cudaGetDeviceCount(self):
        if int(self.driver_cuda.split(".")[0]) < cudart.CUDART_VERSION // 1000:
            return STATUS.cudaErrorInsufficientDriver
        return self.count

    def cudaGetDevice(self):
        return self.contexts[self.stack[-1]] if self.stack else 0

    def cudaSetDevice(self, device):
        self.stack[-1:] = [int(self.cuDevicePrimaryCtxRetain(device))]

    def cudaDeviceSynchronize(self):
        for stream in list(self._work):
            if self.owners.get(stream) == self.context():
                self.finish(stream)

    def cuDeviceGet(self, ordinal):
        return driver.CUdevice(ordinal)

    def cuDevicePrimaryCtxRetain(self, dev):
        self.contexts[PRIMARY + int(dev)] = int(dev)
        return driver.CUcontext(PRIMARY + int(dev))

    def cuCtxGetCurrent(self):
        return driver.CUcontext(self.stack[-1] if self.stack else 0)

    def cuCtxPushCurrent(self, ctx):
        if int(ctx) not in self.contexts:
            return STATUS.cudaErrorDeviceUninitialized
        self.stack.append(int(ctx))
        return None

    def cuCtxPopCurrent(self):
        return driver.CUcontext(self.stack.pop())

    def cuPointerGetAttribute(self, attribute, ptr):
        assert attribute == driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
        return driver.CUcontext(self.owners[self._block_of(ptr)])

    def cudaDeviceGetAttribute(self, attr, device):
        return self.capability["Minor" in attr.name]

    def cudaMalloc(self, size):
        if size > self.largest_block:
            return STATUS.cudaErrorMemoryAllocation
        memory = np.full(size + 256, 255, np.uint8)
        memory = memory[-memory.ctypes.data % 256 :][:size]
        self.owners[memory.ctypes.data] = self.context()
        self.blocks[memory.ctypes.data] = memory, self.cudaGetDevice()
        return memory.ctypes.data

    def cudaFree(self, devPtr):
        self.context()
        for stream in list(self._work):
            self.finish(stream)
        del self.blocks[devPtr]

    def cudaPointerGetAttributes(self, ptr):
        attributes = cudart.cudaPointerAttributes()
        attributes.type = cudart.cudaMemoryType.cudaMemoryTypeDevice
        attributes.device = self.device_of(ptr)
        return attributes

    def cudaMemcpyAsync(self, dst, src, count, kind, stream):
        self.device_of(dst, count)
        # CUDA has finished reading pageable host memory by the time that this call returns.
        source = ctypes.string_at(src, count) if self.device_of(src, count) is None else src
        self.enqueue(stream, lambda: ctypes.memmove(dst, source, count))

    def cudaStreamCreateWithFlags(self, flags):
        self.owners[handle := next(self._handles)] = self.context()
        return cudart.cudaStream_t(handle)

    def cudaStreamSynchronize(self, stream):
        self.finish(stream)

    def cudaStreamDestroy(self, stream):
        self.context()

    def cudaEventCreateWithFlags(self, flags):
        return SimpleNamespace(place=(None, 0), context=self.context())

    def cudaEventRecord(self, event, stream):
        if event.context != self.owners.get(stream, self.context()):
            return STATUS.cudaErrorInvalidResourceHandle
        event.place = stream, len(self._work[stream])
        return None

    def cudaStreamWaitEvent(self, stream, event, flags):
        place = event.place
        self.enqueue(stream, lambda: self.finish(*place))

    def cudaEventDestroy(self, event):
        pass

    def cudaStreamBeginCapture(self, stream, mode):
        assert stream > 1, "the default stream cannot capture"
        self.captures[stream] = []

    def cudaStreamEndCapture(self, stream):
        return self.captures.pop(stream)

    def cudaGraphInstantiate(self, graph, flags):
        return list(graph)

    def cudaGraphLaunch(self, graphExec, stream):
        for work in graphExec:
            self.enqueue(stream, work)

    def cudaGraphDestroy(self, graph):
        pass

    def cudaGraphExecDestroy(self, graphExec):
        pass
