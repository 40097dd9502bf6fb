"""A stand-in for cuBLAS's `cublasGemmEx`, with its C signature, that works on host memory."""

import ctypes
from ctypes import POINTER, c_float, c_int, c_void_p

import numpy as np

# Like a real handle, this does not fit in the C int that ctypes would pass by default.
HANDLE = 0xB1A5 << 32
TF32, PEDANTIC, INVALID_VALUE = 77, 69, 7

_FLOATS = POINTER(c_float)
_MATRIX = (_FLOATS, c_int, c_int)
_SIGNATURE = ctypes.CFUNCTYPE(
    c_int, c_void_p, *[c_int] * 5, _FLOATS, *_MATRIX, *_MATRIX, _FLOATS, *_MATRIX, c_int, c_int
)


def column_major(data, rows, columns, pitch):
    flat = np.ctypeslib.as_array(data, (pitch * (columns - 1) + rows,))
    return np.lib.stride_tricks.as_strided(flat, (rows, columns), (4, 4 * pitch))


def to_tf32(matrix):
    """Round float32 values to the 10 bits of mantissa that TF32 keeps."""
    return ((matrix.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


@_SIGNATURE
def _gemm(handle, op_a, op_b, m, n, k, alpha, *rest):
    a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute, algorithm = rest
    a_shape, b_shape = (k, m) if op_a else (m, k), (n, k) if op_b else (k, n)
    if (
        (handle, a_type, b_type, c_type, algorithm, beta[0]) != (HANDLE, 0, 0, 0, -1, 0)
        or compute not in (TF32, PEDANTIC)
        or min(lda - a_shape[0], ldb - b_shape[0], ldc - m) < 0
    ):
        return INVALID_VALUE
    a, b = column_major(a, *a_shape, lda), column_major(b, *b_shape, ldb)
    if compute == TF32:
        a, b = to_tf32(a), to_tf32(b)
    column_major(c, m, n, ldc)[:] = alpha[0] * (a.T if op_a else a) @ (b.T if op_b else b)
    return 0


class Library:
    """A stand-in for the CDLL. Like a real one's, its function declares no argument types."""

    cublasGemmEx = staticmethod(ctypes.CFUNCTYPE(c_int)(ctypes.cast(_gemm, c_void_p).value))
