"""The runners' GPU outputs, as torch's own DLPack reader sees them."""

import weakref

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

from tests.support.gpu import Gpu, taken_by_torch
from trtrnn.export.runtime.gpu.cuda import on_device
from trtrnn.export.runtime.gpu.dlpack import GpuOutput


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch)


def output_of(gpu, values, stream=None):
    context = on_device(1)
    with context:
        address = gpu.array(values, stream=stream).address if values.size else 0
    return GpuOutput(address, values.shape, values.dtype, stream, values, context)


@pytest.mark.parametrize("shape", [(2, 1, 3), (), (0, 3)], ids=str)
@pytest.mark.parametrize("dtype", [bfloat16, "float16", "float32", "int64", "uint8", "bool"])
def test_the_type_shape_and_values_arrive_in_place(gpu, dtype, shape):
    values = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    output = output_of(gpu, values)
    tensor = taken_by_torch(output)
    assert (str(tensor.dtype), tensor.shape) == (f"torch.{values.dtype.name}", shape)
    assert (tensor.tolist(), tensor.data_ptr()) == (values.tolist(), output.address)


@pytest.mark.parametrize("take", [taken_by_torch, GpuOutput.__dlpack__], ids=["taken", "not taken"])
def test_the_memory_lives_as_long_as_its_consumer(gpu, take):
    output = output_of(gpu, np.ones(3))
    alive, consumer = weakref.ref(output), take(output)
    del output
    assert alive()
    del consumer
    assert not alive()


@pytest.mark.parametrize(("stream", "waiting"), [(9, 9), (None, 1), (1, 1), (-1, None)])
def test_the_consumers_stream_waits_unless_it_asks_not_to(gpu, stream, waiting):
    tensor = taken_by_torch(output_of(gpu, np.ones(3), stream=7), stream=stream)
    gpu.finish(waiting)
    assert (torch.equal(tensor, torch.ones(3).double()), gpu.stack) == (bool(waiting), [])
    assert gpu.calls["cudaStreamWaitEvent"] == bool(waiting)


def test_a_copy_or_another_device_is_refused(gpu):
    output = output_of(gpu, np.ones(3))
    taken_by_torch(output, copy=False, dl_device=(2, 1))
    for options in ({"copy": True}, {"dl_device": (1, 0)}):
        with pytest.raises(BufferError, match="only be shared in place, on cuda:1"):
            output.__dlpack__(**options)
