"""A stand-in for the CUDA runtime. Its memory is the host's, and its streams run only when forced.

So a missing wait gives a wrong result every time. Each call is bound to the real one's signature.
"""

import ctypes
import inspect
import itertools
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
from cuda.bindings import runtime as cudart

STATUS = cudart.cudaError_t


def view(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class Gpu:
    def __init__(self, monkeypatch):
        self.capability, self.count, self.device, self.largest_block = (8, 9), 2, 0, 1 << 30
        self.calls, self.blocks, self.captures = Counter(), {}, {}
        self._work, self._done, self._handles = defaultdict(list), Counter(), itertools.count(100)
        for name in dir(self):
            if name.startswith("cuda"):
                monkeypatch.setattr(cudart, name, self._checked(name))

    def _checked(self, name):
        signature = inspect.signature(getattr(cudart, name))

        def call(*arguments):
            self.calls[name] += 1
            result = getattr(self, name)(**signature.bind(*arguments).arguments)
            if isinstance(result, STATUS):
                return result, None
            return (STATUS.cudaSuccess,) if result is None else (STATUS.cudaSuccess, result)

        return call

    def enqueue(self, stream, work):
        self.captures.get(stream, self._work[stream]).append(work)

    def finish(self, stream, count=None):
        while self._done[stream] < (len(self._work[stream]) if count is None else count):
            self._done[stream] += 1
            self._work[stream][self._done[stream] - 1]()

    def device_of(self, address, size=1):
        """None for host memory."""
        for start, (memory, device) in self.blocks.items():
            if start <= address < start + memory.size:
                assert address + size <= start + memory.size, "past the end of a block"
                return device
        return None

    def array(self, values, *, stream=None, offset=0, **interface):
        """As CuPy or PyCUDA would hold `values`. With a stream, they arrive when it runs."""
        address = self.cudaMalloc(values.nbytes + offset + 1) + offset
        self.cudaMemcpyAsync(address, values.ctypes.data, values.nbytes, None, stream)
        self.finish(None)
        interface = {"shape": values.shape, "typestr": values.dtype.str, **interface}
        interface |= {"version": 3, "data": (address, False), "stream": stream}
        return SimpleNamespace(__cuda_array_interface__=interface, address=address)

    def read(self, array):
        """As a consumer must: after the stream that the interface names, and no other."""
        interface = array.__cuda_array_interface__
        self.finish(interface["stream"])
        return view(interface["data"][0], interface["shape"], interface["typestr"]).copy()

    def cudaDriverGetVersion(self):
        return 13000

    def cudaGetDeviceCount(self):
        return self.count

    def cudaGetDevice(self):
        return self.device

    def cudaSetDevice(self, device):
        self.device = device

    def cudaDeviceGetAttribute(self, attr, device):
        return self.capability["Minor" in attr.name]

    def cudaMalloc(self, size):
        if size > self.largest_block:
            return STATUS.cudaErrorMemoryAllocation
        memory = np.full(size + 256, 255, np.uint8)
        memory = memory[-memory.ctypes.data % 256 :][:size]
        self.blocks[memory.ctypes.data] = memory, self.device
        return memory.ctypes.data

    def cudaFree(self, devPtr):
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
        # A copy from pageable memory has read it by the time that the call returns.
        source = ctypes.string_at(src, count) if self.device_of(src, count) is None else src
        self.enqueue(stream, lambda: ctypes.memmove(dst, source, count))

    def cudaStreamCreateWithFlags(self, flags):
        return cudart.cudaStream_t(next(self._handles))

    def cudaStreamSynchronize(self, stream):
        self.finish(stream)

    def cudaStreamDestroy(self, stream):
        pass

    def cudaEventCreateWithFlags(self, flags):
        return SimpleNamespace(place=(None, 0))

    def cudaEventRecord(self, event, stream):
        event.place = stream, len(self._work[stream])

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
