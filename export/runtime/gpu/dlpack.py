"""A runner's outputs on the GPU. They offer DLPack, since the array interface lacks bfloat16."""

import ctypes
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from trtrnn.export.runtime.gpu.arrays import GpuArray, stream_handle
from trtrnn.export.runtime.gpu.cuda import Context, Event

_CUDA, _BFLOAT = 2, 4  # kDLCUDA and kDLBfloat in dlpack.h
_NO_WAIT = -1


class _Tensor(ctypes.Structure):
    """The start of a DLTensor, which is itself the start of what a capsule points to."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


_tensor_in = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True, eq=False)
class GpuOutput(GpuArray):
    """An output in device memory. `torch.from_dlpack` and `cupy.asarray` take it in place."""

    context: Context = field(repr=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self.context.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Return an unversioned capsule, which all consumers take, and make `stream` wait."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(
                f"the output can only be shared in place, on cuda:{self.context.device}. "
                "Copy it afterwards."
            )
        if self.stream and stream != _NO_WAIT:
            consumer = stream_handle(stream or 0)
            if consumer != self.stream:
                with self.context:
                    written = Event()
                    written.record(self.stream)
                    written.hold(consumer)
        return self._capsule()

    def _capsule(self) -> Any:
        """Have NumPy describe the memory, which it never reads, and correct what it cannot know.

        That gives the capsule NumPy's deleters. Ones written in Python would crash at exit.
        """
        is_bfloat16 = self.dtype.name == "bfloat16"
        interface = {
            "version": 3,
            "shape": self.shape,
            "typestr": "<u2" if is_bfloat16 else self.dtype.str,
            "data": (self.address or 1, False),  # NumPy gives a null address another meaning
        }
        capsule = np.asarray(
            SimpleNamespace(__array_interface__=interface, owner=self)
        ).__dlpack__()
        tensor = _tensor_in(capsule, b"dltensor").contents
        tensor.data = self.address if self.nbytes else None
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        if is_bfloat16:
            tensor.type_code = _BFLOAT
        return capsule
