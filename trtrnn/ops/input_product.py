"""The input product of LSTM, GRU and RNN layers, at the precision that cuDNN would give it.

By default PyTorch allows TF32 in cuDNN, but not in its own matrix products.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trtrnn.ops import cublas
from trtrnn.ops.dispatch import PLAIN_TYPES, has_kernels, is_unobserved
from trtrnn.ops.launcher import runs_on_gpu
from trtrnn.ops.onnx_nodes import exporting_to_onnx


def input_product(x: Tensor, weight: Tensor) -> Tensor:
    """Return x @ weight.T. On a GPU, it and its gradients follow `torch.backends.cudnn`."""
    if (
        runs_on_gpu(x)
        and x.dtype == weight.dtype == torch.float32
        and type(x) in PLAIN_TYPES
        and type(weight) in PLAIN_TYPES
        and has_kernels((x, weight))
        and not exporting_to_onnx()
        and not torch.is_autocast_enabled(x.device.type)
    ):
        return _product(x.flatten(0, -2), weight.t()).view(*x.shape[:-1], weight.shape[0])
    return torch.nn.functional.linear(x, weight)


def _product(a: Tensor, b: Tensor) -> Tensor:
    function: Callable[..., Tensor] = _Product.apply if is_unobserved((a, b)) else _OPERATOR
    return function(a, b)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    backends: Any = torch.backends
    tf32 = backends.cudnn.rnn.fp32_precision == "tf32"
    differs = tf32 != (backends.cuda.matmul.fp32_precision == "tf32")
    fits = all(0 < size <= cublas.LARGEST_SIZE for size in (*a.shape, *b.shape))
    return (
        cublas.multiply(a, b, tf32=tf32) if backends.cudnn.enabled and differs and fits else a @ b
    )


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor | None = None) -> None:
    ctx.save_for_backward(*inputs)


class _Product(torch.autograd.Function):
    """The product for calls that skip the dispatcher, which costs more than a small product."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        _save(ctx, (a, b))
        return _multiply(a, b)

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad
        # b is a transposed weight. With the same layout, its gradient needs no copy.
        return (
            _product(d_result, b.t()) if needs_a else None,
            _product(d_result.t(), a).t() if needs_b else None,
        )


_LIBRARY = torch.library.Library("trtrnn", "FRAGMENT")
_LIBRARY.define("input_product(Tensor a, Tensor b) -> Tensor")
_LIBRARY.impl("input_product", _multiply, "CompositeExplicitAutograd")
_OPERATOR = torch.ops.trtrnn.input_product.default
torch.library.register_fake(_OPERATOR, torch.mm, lib=_LIBRARY)
torch.library.register_autograd(_OPERATOR, _Product.backward, setup_context=_save, lib=_LIBRARY)
