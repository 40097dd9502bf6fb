"""A runner's GPU outputs. They support DLPack, because the CUDA array interface lacks bfloat16."""

import ctypes
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from trtrnn.export.runtime.gpu.arrays import GpuArray, stream_handle
from trtrnn.export.runtime.gpu.cuda import Context, Event

_CUDA, _BFLOAT = 2, 4  # kDLCUDA and kDLBfloat in dlpack.h
# A consumer passes this as its stream to ask for no synchronization.
_NO_WAIT = -1


class _Tensor(ctypes.Structure):
    """The first fields of a DLTensor, which lies at the address that a DLPack capsule holds."""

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
    """An output in device memory, which `torch.from_dlpack` and `cupy.asarray` need not copy."""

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
        """Make `stream` wait for the data. The capsule is unversioned, so any consumer reads it."""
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
                    written.wait(consumer)
        return self._capsule()

    def _capsule(self) -> Any:
        """Let NumPy make the capsule as if for host memory, then correct its device and type.

        NumPy never reads the memory. The gain is its deleter, since one written in Python would
        crash at exit.
        """
        is_bfloat16 = self.dtype.name == "bfloat16"
        interface = {
            "version": 3,
            "shape": self.shape,
            "typestr": "<u2" if is_bfloat16 else self.dtype.str,
            # NumPy gives a null address a special meaning, so the real one is set below.
            "data": (self.address or 1, False),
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
