"""The ctypes declarations for the part of plugins/core/trtrnn.h that Python uses."""

import ctypes
from ctypes import POINTER, Structure, c_char, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Self

MAX_RANK = 8


class DType(IntEnum):
    FLOAT32 = 1
    INT8 = 3
    INT32 = 6
    FLOAT16 = 10
    FLOAT64 = 11
    BFLOAT16 = 16


class NodeKind(IntEnum):
    NONE = 0
    PLUGIN = 1
    LAYER = 2


# A port with this role has the type that the attribute weight_type picks from WEIGHT_TYPES.
WEIGHT_ROLE = 3
WEIGHT_TYPES = (DType.FLOAT32, DType.FLOAT16, DType.INT8)


class Device(IntEnum):
    CPU = 0
    CUDA = 1


class Error(Structure):
    _fields_ = (("message", c_char * 512),)

    def exception(self, status: int) -> Exception:
        """Return the Python exception for a trtrnn_status, with this message."""
        kind = {1: ValueError, 2: TypeError}.get(status, RuntimeError)
        return kind(self.message.decode(errors="replace"))


class Port(Structure):
    _fields_ = (("name", c_char_p), ("role", c_int32))


class AttributeSpec(Structure):
    _fields_ = (("name", c_char_p), ("is_list", c_int32), ("min", c_int64), ("max", c_int64))


class Op(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("is_node", c_int32),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("attribute_count", c_int32),
        ("inputs", POINTER(Port)),
        ("outputs", POINTER(Port)),
        ("attributes", POINTER(AttributeSpec)),
        ("prepared_inputs", ctypes.c_uint32),
    )


class AttributeView(Structure):
    _fields_ = (("count", c_int32), ("values", POINTER(c_int64)))

    @classmethod
    def of(cls, value: int | tuple[int, ...]) -> Self:
        """Return a view of a copy of the integers, which the view keeps alive."""
        values = value if isinstance(value, tuple) else (value,)
        return cls(len(values), (c_int64 * len(values))(*values))


class Axis(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("factor", c_int64),
        ("input", c_int32),
        ("axis", c_int32),
        ("broadcasts", c_int32),
    )


class Rule(Structure):
    _fields_ = (
        ("rank", c_int32),
        ("optional", c_int32),
        ("fill", c_int32),
        ("axes", Axis * MAX_RANK),
    )


class Tensor(Structure):
    _fields_ = (("dtype", c_int32), ("rank", c_int32), ("shape", c_int64 * MAX_RANK))


class Executor(Structure):
    _fields_ = (
        ("stream", c_void_p),
        ("parallel_for", c_void_p),
        ("pool", c_void_p),
        ("threads", c_int32),
        ("prepared", c_void_p),
    )


def bind(path: Path) -> ctypes.CDLL:
    """Load a build of the core library, and declare the types of its functions."""
    library = ctypes.CDLL(str(path))
    op, handle, error = POINTER(Op), c_void_p, POINTER(Error)
    views, tensors = POINTER(AttributeView), POINTER(Tensor)
    library.trtrnn_op_at.argtypes = (c_int32,)
    library.trtrnn_op_at.restype = op
    library.trtrnn_role_dtype.argtypes = (c_int32, c_int32)
    library.trtrnn_attribute_default.argtypes = (op, c_int32, views, error)
    library.trtrnn_handle_create.argtypes = (op, views, c_int32, c_int32, POINTER(handle), error)
    library.trtrnn_handle_clone.argtypes = (handle, POINTER(handle), error)
    library.trtrnn_handle_destroy.argtypes = (handle,)
    library.trtrnn_handle_destroy.restype = None
    library.trtrnn_handle_rules.argtypes = (handle, POINTER(Rule), c_int32, error)
    library.trtrnn_handle_plan.argtypes = (
        handle,
        tensors,
        c_int32,
        tensors,
        c_int32,
        POINTER(c_size_t),
        error,
    )
    library.trtrnn_handle_run.argtypes = (
        handle,
        c_void_p,
        c_int32,
        c_void_p,
        c_size_t,
        POINTER(Executor),
        error,
    )
    library.trtrnn_handle_schedule.argtypes = (handle, POINTER(c_char_p), error)
    library.trtrnn_cpu_level.restype = c_char_p
    return library
