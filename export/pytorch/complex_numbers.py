"""Operators on complex tensors that PyTorch cannot export, written with their real parts."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def by_parts(operator: Callable[..., Tensor], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Apply an operator that only moves or adds elements to each of the two parts."""
    if not input.is_complex() or kwargs.get("value") or kwargs.get("dtype"):
        return NotImplemented
    return _joined(*(operator(part, *args, **kwargs) for part in _parts(input)))


def einsum(equation: Any, *operands: Any) -> Any:
    if len(operands) != 2 or not all(isinstance(t, Tensor) and t.is_complex() for t in operands):
        return NotImplemented
    (a, b), (c, d) = map(_parts, operands)
    product = functools.partial(torch.einsum, equation)
    return _joined(product(a, c) - product(b, d), product(a, d) + product(b, c))


def multiply(input: Any, other: complex) -> Tensor:
    """Serve `1j * x`, with which most models make their complex numbers."""
    a, b = _parts(input)
    return _joined(a * other.real - b * other.imag, a * other.imag + b * other.real)


def exp(input: Tensor) -> Any:
    if not input.is_complex():
        return NotImplemented
    growth, angle = _parts(input)
    return _joined(growth.exp() * angle.cos(), growth.exp() * angle.sin())


def _parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    if not tensor.is_complex():
        return tensor, torch.zeros_like(tensor)
    pairs = torch.view_as_real(tensor.resolve_conj())
    return pairs[..., 0], pairs[..., 1]


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imaginary], -1))
