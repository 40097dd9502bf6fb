"""A float32 matrix product on a GPU, with or without TF32 whatever PyTorch's setting is.

That setting is process-wide, so changing it for a moment would change other threads' results.
cuBLAS takes the precision as an argument, and is called directly, on PyTorch's handle and stream.
"""

import ctypes
import functools
from ctypes import byref, c_float, c_void_p

import torch
from torch import Tensor

LARGEST_SIZE = 2**31 - 1

# These come from cublas_api.h. The pedantic type is float32 whatever the handle's math mode is.
_FLOAT32, _COMPUTE_PEDANTIC, _COMPUTE_TF32, _DEFAULT_ALGORITHM = 0, 69, 77, -1


def multiply(a: Tensor, b: Tensor, *, tf32: bool) -> Tensor:
    """Return a @ b, for matrices whose sizes are from 1 to LARGEST_SIZE."""
    (rows, inner), columns = a.shape, b.shape[1]
    result = a.new_empty(rows, columns)
    (a, a_transposed, a_stride), (b, b_transposed, b_stride) = _without_gaps(a), _without_gaps(b)
    with torch.cuda.device(a.device):
        # cuBLAS is column-major, so it is asked for the transpose: b.T @ a.T.
        status = _library().cublasGemmEx(
            c_void_p(torch.cuda.current_blas_handle()),
            *(b_transposed, a_transposed, columns, rows, inner),
            byref(c_float(1)),
            *(c_void_p(b.data_ptr()), _FLOAT32, b_stride),
            *(c_void_p(a.data_ptr()), _FLOAT32, a_stride),
            byref(c_float(0)),
            *(c_void_p(result.data_ptr()), _FLOAT32, columns),
            _COMPUTE_TF32 if tf32 else _COMPUTE_PEDANTIC,
            _DEFAULT_ALGORITHM,
        )
    if status:
        raise RuntimeError(
            f"cuBLAS failed with status {status}. trtrnn calls it only while torch.backends.cudnn "
            "and torch.backends.cuda.matmul differ on TF32, so give both the same setting."
        )
    return result


def _without_gaps(matrix: Tensor) -> tuple[Tensor, int, int]:
    """Return a dense matrix, 1 if it is stored transposed or else 0, and its leading dimension."""
    if matrix.t().is_contiguous():
        return matrix, 1, matrix.shape[0]
    return matrix.contiguous(), 0, matrix.shape[1]


@functools.cache
def _library() -> ctypes.CDLL:
    """Return PyTorch's extension, through whose dependencies the loader finds its own cuBLAS."""
    return ctypes.CDLL(torch._C.__file__)
