"""Running an op of the table on PyTorch's tensors, threads and streams."""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from trtrnn.native import (
    Attributes,
    Device,
    DType,
    Executor,
    Op,
    Plan,
    TensorType,
    core,
    library_path,
)
from trtrnn.ops.schedules import OPEN_RECORDS, record

Inputs = Sequence[Tensor | None]
# These are some of an op's outputs, by their positions.
Outputs = Mapping[int, Tensor]
_NO_OUTPUTS: Outputs = {}

TORCH_TYPES: dict[int, torch.dtype] = {dtype: getattr(torch, dtype.name.lower()) for dtype in DType}
_CORE_TYPES = {torch_type: dtype for dtype, torch_type in TORCH_TYPES.items()}

# Each cache that is keyed by shapes holds this many calls. More would save planning again when
# lengths and batches vary widely, at the cost of memory.
CACHED_CALLS = 1024

# This is two huge pages, so that a whole one lies inside the tensor wherever it starts.
_HUGE_PAGES_FROM_BYTES = 4 << 20
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def core_type(op: Op, port: int, dtype: torch.dtype) -> int:
    """Return the core's code for `dtype`. An error names the op's input at index `port`."""
    if dtype not in _CORE_TYPES:
        raise TypeError(f"{op.name}: {op.inputs[port].name} cannot be {dtype}")
    return _CORE_TYPES[dtype]


def launch(name: str, inputs: Inputs, attributes: Attributes) -> list[Tensor]:
    """Run an op on the device of its inputs, without autograd, and return its outputs.

    The core checks types and shapes. It sees only addresses, so the devices are checked here.
    """
    op = core().ops[name]
    if inputs[0] is None:
        raise ValueError(f"{op.name}: input {op.inputs[0].name} is required, got none")
    device = inputs[0].device
    for tensor in inputs:
        if tensor is not None and tensor.device != device:
            port = next(p for p, t in zip(op.inputs, inputs, strict=True) if t is tensor)
            raise ValueError(
                f"{op.name}: {port.name} must be on {device}, as {op.inputs[0].name} is, "
                f"got {tensor.device}"
            )
    return launch_unchecked(name, inputs, attributes)


def launch_unchecked(
    name: str, inputs: Inputs, attributes: Attributes, given: Outputs = _NO_OUTPUTS
) -> list[Tensor]:
    """Run an op as `launch` does, on inputs that are known to be on one device.

    The outputs in `given` are written to those tensors, which must fit, instead of new ones.
    """
    first = inputs[0]
    assert first is not None
    return LAUNCHERS[device_type(first)](core().ops[name], inputs, attributes, first.device, given)


def device_type(tensor: Tensor) -> str:
    # Reading device.type builds a new string each time, which is slow beside a short kernel.
    return "cpu" if tensor.is_cpu else tensor.device.type


def _on_cpu(
    op: Op, inputs: Inputs, attributes: Attributes, device: torch.device, given: Outputs
) -> list[Tensor]:
    return _run(op, inputs, attributes, device, Device.CPU, _openmp(torch.get_num_threads()), given)


def _on_cuda(
    op: Op, inputs: Inputs, attributes: Attributes, device: torch.device, given: Outputs
) -> list[Tensor]:
    with torch.cuda.device(device):
        executor = Executor(stream=torch.cuda.current_stream(device).cuda_stream)
        return _run(op, inputs, attributes, device, Device.CUDA, executor, given)


LAUNCHERS: dict[str, Callable[[Op, Inputs, Attributes, torch.device, Outputs], list[Tensor]]] = {
    "cpu": _on_cpu,
    "cuda": _on_cuda,
}


def runs_on_gpu(tensor: Tensor) -> bool:
    return LAUNCHERS.get(device_type(tensor)) is _on_cuda


def is_gpu(device: torch.device) -> bool:
    return LAUNCHERS.get(device.type) is _on_cuda


@functools.lru_cache(maxsize=CACHED_CALLS)
def gpu_schedule(
    name: str,
    attributes: Attributes,
    shapes: tuple[tuple[str, tuple[int, ...]], ...],
    dtype: torch.dtype,
    device: torch.device,
) -> str:
    """Return the schedule that an op would take, from the shapes of its required inputs."""
    op = core().ops[name]
    specs = {port: TensorType(core_type(op, 0, dtype), shape) for port, shape in shapes}
    plan = Plan(op, attributes, [specs.get(port.name) for port in op.inputs], Device.CUDA)
    with torch.cuda.device(device):
        return plan.schedule()


def _run(
    op: Op,
    inputs: Inputs,
    attributes: Attributes,
    device: torch.device,
    kind: Device,
    executor: Executor,
    given: Outputs,
) -> list[Tensor]:
    signature = tuple([None if t is None else (t.dtype, t.shape) for t in inputs])
    plan, buffers, large = _plan(op, attributes, signature, kind)
    contiguous = [None if t is None else t.contiguous() for t in inputs]
    allocated = [
        given[i] if i in given else torch.empty(*shape, dtype=dtype, device=device)
        for i, (dtype, shape) in enumerate(buffers)
    ]
    for index in large:
        _prefer_huge_pages(allocated[index])
    *addresses, workspace = [0 if t is None else t.data_ptr() for t in (*contiguous, *allocated)]
    plan.run(addresses, workspace, executor)
    if OPEN_RECORDS:
        record(op.name, plan.schedule())
    return allocated[:-1]


def _prefer_huge_pages(tensor: Tensor) -> None:
    """Ask Linux to back a new tensor with huge pages.

    Faulting a large tensor in 4 KB at a time can take four times as long as the kernel.
    """
    offset = -tensor.data_ptr() % mmap.PAGESIZE
    _madvise(tensor.data_ptr() + offset, tensor.nbytes - offset, mmap.MADV_HUGEPAGE)


@functools.lru_cache(maxsize=CACHED_CALLS)
def _plan(
    op: Op,
    attributes: Attributes,
    signature: tuple[tuple[torch.dtype, torch.Size] | None, ...],
    kind: Device,
) -> tuple[Plan, list[tuple[torch.dtype, Sequence[int]]], list[int]]:
    """Return the plan, the buffers to allocate, and the indices of those that get huge pages.

    The buffers are the outputs and then the workspace.
    """
    specs = [
        None if entry is None else TensorType(core_type(op, port, entry[0]), entry[1])
        for port, entry in enumerate(signature)
    ]
    plan = Plan(op, attributes, specs, kind)
    buffers: list[tuple[torch.dtype, Sequence[int]]] = [
        *((TORCH_TYPES[dtype], shape) for dtype, shape in plan.outputs),
        (torch.uint8, (plan.workspace_bytes,)),
    ]
    sizes = (dtype.itemsize * math.prod(shape) for dtype, shape in buffers)
    large = [i for i, size in enumerate(sizes) if size >= _HUGE_PAGES_FROM_BYTES]
    return plan, buffers, large if kind == Device.CPU else []


@functools.cache
def _openmp(threads: int) -> Executor:
    parallel_for = ctypes.CDLL(str(library_path("trtrnn_openmp"))).trtrnn_openmp_for
    return Executor(parallel_for=ctypes.cast(parallel_for, ctypes.c_void_p), threads=threads)
