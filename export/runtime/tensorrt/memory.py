"""The engine runner's device memory, which is reused once the last array on it is dropped."""

import collections
import math
from typing import Any

import numpy as np

from trtrnn.export.runtime.gpu.cuda import Context, call, release_with
from trtrnn.export.runtime.gpu.dlpack import GpuOutput

# How many unused blocks each tensor keeps. A state that is fed back alternates between two. More
# save allocations when several streams are in use, and cost memory.
_SPARE_BLOCKS = 4

# A block that is too small is replaced by one at least this much larger. That wastes some memory to
# save calls of cudaFree, which waits for the whole device.
_GROWTH = 1.5


class _Block:
    def __init__(self, size: int, stream: int) -> None:
        self.address, self.size, self.stream = int(call("cudaMalloc", size)), size, stream
        release_with(self, "cudaFree", self.address)


class Lease:
    """The use of one block, which returns to its pool when this object is garbage collected."""

    def __init__(self, block: _Block, returned: collections.deque[_Block]) -> None:
        self.address, self._block, self._returned = block.address, block, returned

    def __del__(self) -> None:
        self._returned.append(self._block)


class Pool:
    """The blocks of one tensor. Each serves a single stream, whose ordering makes reuse safe."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._spare = collections.deque[_Block](maxlen=_SPARE_BLOCKS)

    def lease(self, size: int, stream: int) -> Lease:
        # TensorRT refuses a null address, even for an empty tensor.
        size = max(size, 1)
        # The deque is rotated and not iterated, because another thread may append to it meanwhile.
        for _ in range(len(self._spare)):
            block = self._spare.popleft()
            if block.stream != stream:
                self._spare.append(block)
            elif block.size >= size:
                return Lease(block, self._spare)
            else:
                size = max(size, int(block.size * _GROWTH))
            # Free a block that is too small before allocating its replacement.
            del block
        return Lease(_Block(size, stream), self._spare)

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int) -> GpuOutput:
        lease = self.lease(math.prod(shape) * dtype.itemsize, stream)
        return GpuOutput(lease.address, shape, dtype, stream, lease, self.context)


class OutputAllocator:
    """Allocates an output whose shape depends on data, when TensorRT asks for it during a run.

    Create one with `make_allocator`, since its base class, `IOutputAllocator`, depends on the
    backend.
    """

    def __init__(self, pool: Pool, dtype: np.dtype[Any]) -> None:
        self._pool, self._dtype = pool, dtype
        self.begin(0)

    def begin(self, stream: int) -> None:
        """Forget the previous run, and prepare for one on `stream`."""
        self._stream = stream
        self._lease: Lease | None = None
        self._shape: tuple[int, ...] | None = None
        self.failure: Exception | None = None

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int:
        try:
            self._lease = self._pool.lease(size + alignment, self._stream)
        except (MemoryError, RuntimeError) as error:
            # TensorRT's bindings would print an exception and discard it.
            self.failure = error
            return 0
        self._address = -(-self._lease.address // alignment) * alignment
        return self._address

    def notify_shape(self, tensor_name: str, shape: Any) -> None:
        self._shape = tuple(shape)

    def take(self, name: str) -> GpuOutput:
        """Return the output of the run that was just enqueued, and give up its memory."""
        if self._lease is None or self._shape is None:
            raise RuntimeError(f"TensorRT ran, and gave output {name!r} no shape")
        lease, self._lease, context = self._lease, None, self._pool.context
        return GpuOutput(self._address, self._shape, self._dtype, self._stream, lease, context)


def make_allocator(trt: Any, pool: Pool, dtype: np.dtype[Any]) -> OutputAllocator:
    class Allocator(OutputAllocator, trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self, pool: Pool, dtype: np.dtype[Any]) -> None:
            trt.IOutputAllocator.__init__(self)
            OutputAllocator.__init__(self, pool, dtype)

    return Allocator(pool, dtype)
