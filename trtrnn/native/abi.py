"""plugins/core/trtrnn.h, in ctypes."""

import ctypes
from ctypes import POINTER, Structure, c_char, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from enum import IntEnum
from pathlib import Path

MAX_RANK = 8


class DType(IntEnum):
    FLOAT32 = 1
    INT32 = 6
    FLOAT16 = 10
    FLOAT64 = 11
    BFLOAT16 = 16


class Device(IntEnum):
    CPU = 0
    CUDA = 1


class Error(Structure):
    _fields_ = (("message", c_char * 512),)

    def exception(self, status: int) -> Exception:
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


class Attribute(Structure):
    _fields_ = (("count", c_int32), ("values", c_int64 * MAX_RANK))


class Node(Structure):
    _fields_ = (
        ("op", POINTER(Op)),
        ("attributes", POINTER(Attribute)),
        ("attribute_count", c_int32),
    )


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


class Problem(Structure):
    _fields_ = (
        ("node", Node),
        ("inputs", POINTER(Tensor)),
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("device", c_int32),
    )


class Executor(Structure):
    _fields_ = (
        ("stream", c_void_p),
        ("parallel_for", c_void_p),
        ("pool", c_void_p),
        ("threads", c_int32),
        ("prepared", c_void_p),
    )


def bind(path: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(path))
    error = POINTER(Error)
    library.trtrnn_op_at.argtypes = (c_int32,)
    library.trtrnn_op_at.restype = POINTER(Op)
    library.trtrnn_role_dtype.argtypes = (c_int32, c_int32)
    library.trtrnn_shape_rules.argtypes = (POINTER(Node), POINTER(Rule), c_int32, error)
    library.trtrnn_plan.argtypes = (POINTER(Problem), POINTER(Tensor), POINTER(c_size_t), error)
    library.trtrnn_run.argtypes = (
        POINTER(Problem),
        c_void_p,
        c_void_p,
        c_size_t,
        POINTER(Executor),
        error,
    )
    library.trtrnn_schedule.argtypes = (POINTER(Problem), POINTER(c_char_p), error)
    library.trtrnn_cpu_level.restype = c_char_p
    return library
