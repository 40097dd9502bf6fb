"""The runner's device memory, which comes back for reuse when the last array on it is dropped."""

import collections
import math
from typing import Any

import numpy as np

from trtrnn.export.runtime.gpu.cuda import Context, call, release_with
from trtrnn.export.runtime.gpu.dlpack import GpuOutput

# Of each tensor. A state that is fed back takes turns in two; more only serve further streams.
_SPARE_BLOCKS = 4

# Freeing waits for the whole device, so a block that must grow gets room to grow further.
_GROWTH = 1.5


class _Block:
    def __init__(self, size: int, stream: int) -> None:
        self.address, self.size, self.stream = int(call("cudaMalloc", size)), size, stream
        release_with(self, "cudaFree", self.address)


class Lease:
    def __init__(self, block: _Block, returned: collections.deque[_Block]) -> None:
        self.address, self._block, self._returned = block.address, block, returned

    def __del__(self) -> None:
        self._returned.append(self._block)


class Pool:
    """The blocks of one tensor. Each serves one stream, whose order makes its reuse safe."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._spare = collections.deque[_Block](maxlen=_SPARE_BLOCKS)

    def lease(self, size: int, stream: int) -> Lease:
        size = max(size, 1)  # TensorRT refuses a null address even for an empty tensor
        # Rotating, since another thread may drop a lease meanwhile.
        for _ in range(len(self._spare)):
            block = self._spare.popleft()
            if block.stream != stream:
                self._spare.append(block)
            elif block.size >= size:
                return Lease(block, self._spare)
            else:
                size = max(size, int(block.size * _GROWTH))
            del block  # before the larger one is allocated
        return Lease(_Block(size, stream), self._spare)

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int) -> GpuOutput:
        lease = self.lease(math.prod(shape) * dtype.itemsize, stream)
        return GpuOutput(lease.address, shape, dtype, stream, lease, self.context)


class LateOutput:
    """An output whose shape depends on data. `make_allocator` adds the backend's base."""

    def __init__(self, pool: Pool, dtype: np.dtype[Any]) -> None:
        type(self).__bases__[1].__init__(self)  # type: ignore[misc]
        self._pool, self._dtype = pool, dtype
        self.begin(0)

    def begin(self, stream: int) -> None:
        self._stream = stream
        self._lease: Lease | None = None
        self._shape: tuple[int, ...] | None = None
        self.failure: Exception | None = None

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int:
        try:
            self._lease = self._pool.lease(size + alignment, self._stream)
        except (MemoryError, RuntimeError) as error:  # the bindings would print it and drop it
            self.failure = error
            return 0
        self._address = -(-self._lease.address // alignment) * alignment
        return self._address

    def notify_shape(self, tensor_name: str, shape: Any) -> None:
        self._shape = tuple(shape)

    def take(self, name: str) -> GpuOutput:
        if self._lease is None or self._shape is None:
            raise RuntimeError(f"TensorRT ran, and gave output {name!r} no shape")
        lease, self._lease, context = self._lease, None, self._pool.context
        return GpuOutput(self._address, self._shape, self._dtype, self._stream, lease, context)


def make_allocator(trt: Any, pool: Pool, dtype: np.dtype[Any]) -> LateOutput:
    made: LateOutput = type("Allocator", (LateOutput, trt.IOutputAllocator), {})(pool, dtype)
    return made
