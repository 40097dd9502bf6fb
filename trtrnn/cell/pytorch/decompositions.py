"""Operators in terms of simpler ones, where PyTorch has no decomposition or none that suits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trtrnn.cell.errors import Refusal

Dims = int | list[int] | None


def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // total.numel())


def _var_mean(
    x: Tensor, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = _mean(x, dim, keepdim=True)
    squares = (x - mean).square().sum(dim, keepdim)
    count = x.numel() // mean.numel() - (1 if correction is None else correction)
    return squares / count, mean.reshape(squares.shape)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


def _softplus_backward(gradient: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, gradient, gradient * (x * beta).sigmoid())


def _positions(x: Tensor, dim: int) -> Tensor:
    return torch.arange(x.shape[dim]).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        return _argmax(x.flatten(), 0)
    is_largest = x == x.amax(dim, keepdim=True)
    return torch.where(is_largest, _positions(x, dim), x.shape[dim]).amin(dim, keepdim)


def _max(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.amax() if dim is None else (x.amax(dim, keepdim), _argmax(x, dim, keepdim))


def _min(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.amin() if dim is None else (x.amin(dim, keepdim), _argmax(-x, dim, keepdim))


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any) -> Tensor:
    for k in range(index.shape[dim]):
        part = source.narrow(dim, k, 1) if isinstance(source, Tensor) else source
        x = torch.where(_positions(x, dim) == index.narrow(dim, k, 1), part, x)
    return x


def _cumsum(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """Add the sums so far to those that lie twice as far on in each round."""
    x = x.to(dtype or x.dtype).movedim(dim, -1)
    for power in range((x.shape[-1] - 1).bit_length()):
        shift = 1 << power
        x = torch.cat([x[..., :shift], x[..., shift:] + x[..., :-shift]], -1)
    return x.movedim(-1, dim).clone()


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = a @ b if alpha == 1 else a @ b * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _put(x: Tensor, positions: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """Write or add values at these positions of the flattened tensor. They must be literals."""
    values = values.expand(positions.shape).flatten()
    padded, left = torch.cat([values, values.new_zeros(1)]), torch.arange(positions.numel())
    # Each round takes one value for each position, so that repeated positions add up.
    while len(left):
        sources = torch.full((x.numel(),), len(values))
        sources.scatter_reduce_(0, positions.flatten()[left], left, "amin")
        placed, is_hit = padded[sources].view(x.shape), (sources < len(values)).view(x.shape)
        x = x + placed if accumulate else torch.where(is_hit, placed, x)
        left = left[sources[positions.flatten()[left]] != left]
    return x


def _numbered(x: Tensor) -> Tensor:
    return torch.arange(x.numel()).view(x.shape)


def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype is torch.bool:
        if values.numel() != 1:
            raise Refusal("assigns to elements that a mask selects. Use torch.where")
        mask = mask.view(*mask.shape, *[1] * (x.dim() - mask.dim()))
        return torch.where(mask, x + values if accumulate else values, x)
    return _put(x, torch.ops.aten.index(_numbered(x), indices), values, accumulate)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var_mean": _var_mean,
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0].sqrt(),
    "amin": lambda x, dim=(), keepdim=False: -(-x).amax(dim, keepdim),
    "argmax": _argmax,
    "argmin": lambda x, *args, **kwargs: _argmax(-x, *args, **kwargs),
    "max": _max,
    "min": _min,
    "any": lambda x, dim=(), keepdim=False: (x != 0).amax(dim, keepdim),
    "all": lambda x, dim=(), keepdim=False: ~(x == 0).amax(dim, keepdim),
    **dict.fromkeys(
        ["softshrink_backward", "hardshrink_backward"],
        lambda gradient, x, limit: gradient.masked_fill(x.abs() <= limit, 0),
    ),
    # PyTorch's own forms of these two would load its compiler, which takes seconds.
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "scatter": _scatter,
    "cumsum": _cumsum,
    "addmm": _addmm,
    "baddbmm": _addmm,
    "mv": lambda a, b: (a @ b[:, None])[:, 0],
    "index_put": _index_put,
    "_index_put_impl": lambda x, indices, values, accumulate=False, unsafe=False: _index_put(
        x, indices, values, accumulate
    ),
    "index_add": lambda x, dim, index, values, alpha=1: _put(
        x, _numbered(x).index_select(dim, index), values * alpha, accumulate=True
    ),
    "scatter_add": lambda x, dim, index, values: _put(
        x, _numbered(x).gather(dim, index), values, accumulate=True
    ),
}
