"""Rewriting, while a model is traced, the PyTorch calls that export badly with dynamic axes.

Each function here takes the arguments of the call that it replaces, and returns NotImplemented to
leave that call as it is.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trtrnn.export.pytorch import complex_numbers, spectral
from trtrnn.loops import iterables
from trtrnn.loops.scope import is_lifting


class Lowerings(TorchFunctionMode):
    """Applies the functions of this module while it is entered. It affects no other thread."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_dynamo_compiling() and "out" not in kwargs:
            lowering = _LOWERINGS.get(func)
            if lowering and (result := lowering(*args, **kwargs)) is not NotImplemented:
                return result
        return func(*args, **kwargs)


def _is_static(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _squeeze(input: Tensor, dim: Any = None) -> Any:
    """Remove the axes that are 1 in the example. The tracer would keep a dynamic one."""
    if not input.dim():
        return NotImplemented
    dims = range(input.dim()) if dim is None else dim if isinstance(dim, Sequence) else [dim]
    for axis in sorted((d % input.dim() for d in dims), reverse=True):
        size: Any = input.shape[axis]
        if (size if isinstance(size, int) else size.node.hint) == 1:
            torch._check(size == 1)
            input = input.squeeze(axis)
    return input


# PyTorch exports the next three as sequences of tensors, which TensorRT lacks.
def _unbind(input: Tensor, dim: int = 0) -> Sequence[Tensor]:
    if is_lifting() and not _is_static(input.shape[dim]):  # The loop may be in another function.
        return iterables.unbind(input, dim)
    return tuple(input.select(dim, i) for i in range(input.shape[dim]))


def _split(tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, **named: Any) -> Any:
    widths = named.get("split_size", split_size_or_sections)
    size = tensor.shape[dim]
    if is_lifting() and not _is_static(size) and type(widths) is int and widths == 1:
        return iterables.split(tensor, 1, dim)
    if isinstance(widths, int | torch.SymInt):
        if _is_static(size, widths):
            return tensor.split([min(widths, size - n) for n in range(0, size, widths)] or [0], dim)
        ends = [i * widths for i in range(1, (size + widths - 1) // widths)] + [size]
    elif isinstance(widths, Sequence) and not _is_static(*widths):
        ends = list(itertools.accumulate(widths))
    else:
        return NotImplemented
    pairs = itertools.pairwise([0, *ends])
    return tuple(torch.ops.aten.slice(tensor, dim, start, end) for start, end in pairs)


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> Any:
    size = input.shape[dim]
    return NotImplemented if _is_static(size) else _split(input, (size + chunks - 1) // chunks, dim)


def _view(input: Tensor, *shape: Any, **named: Any) -> Any:
    """The tracer cannot prove a view valid if a size depends on data, as after unpacking."""
    if named or isinstance(shape[0], torch.dtype) or not free_unbacked_symbols(input):
        return NotImplemented
    return input.clone(memory_format=torch.contiguous_format).reshape(*shape)


def _assign(input: Tensor, index: Any, value: Any) -> Any:
    """Write `x[mask] = 0` as a selection. PyTorch uses NonZero, which TensorRT-RTX lacks."""
    indices = index if isinstance(index, tuple) else (index,)
    narrowing = [i for i, item in enumerate(indices) if not _takes_all(item)]
    mask = indices[narrowing[0]] if len(narrowing) == 1 else None
    if not (isinstance(mask, Tensor) and mask.dtype == torch.bool):
        return NotImplemented
    before, after = indices[: narrowing[0]], indices[narrowing[0] + 1 :]
    trailing = len(after) if ... in before else input.dim() - len(before) - mask.dim()
    if not isinstance(value, Tensor):
        value = torch.scalar_tensor(value, dtype=input.dtype)
    if value.dim() > trailing:  # Each selected place has a value of its own.
        return NotImplemented
    input.copy_(torch.where(mask[(..., *[None] * trailing)], value.to(input.dtype), input))
    return None


def _takes_all(index: Any) -> bool:
    return index is ... or (isinstance(index, slice) and index == slice(None))


def _adaptive_pool(
    rank: int, largest: bool, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    """Pool one axis at a time. PyTorch's translation needs to know the windows' sizes."""
    if return_indices:
        return NotImplemented
    sizes = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    for dim, new in zip(range(-rank, 0), sizes, strict=True):
        old = input.shape[dim]
        if new is None or str(new) == str(old):  # Comparing with == would fix a dynamic size.
            continue
        x = input.movedim(dim, -1)
        if _is_static(new) and new == 1:
            x = x.amax(-1, keepdim=True) if largest else x.mean(-1, keepdim=True)
        elif _is_static(old, new) and old % new == 0:
            windows = x.unflatten(-1, (new, old // new))
            x = windows.amax(-1) if largest else windows.mean(-1)
        else:
            # Window i runs from floor(i * old / new) to ceil((i + 1) * old / new).
            starts, positions = torch.arange(new) * old, torch.arange(old)[:, None] * new
            inside = (positions + new > starts) & (positions < starts + old)
            if largest:
                x = torch.where(inside, x[..., None], -torch.inf).amax(-2)
            else:
                x = x @ (inside.to(x.dtype) / inside.to(x.dtype).sum(0))
        input = x.movedim(-1, dim)
    return input


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Pool in two dimensions. With no gradients, PyTorch's own would fix the length."""
    if return_indices:
        return NotImplemented
    sizes = (kernel_size, stride or kernel_size, padding, dilation)
    size, step, pad, gap = (n if isinstance(n, int) else n[0] for n in sizes)
    planes = input.unsqueeze(-2)
    return torch.max_pool2d(planes, (1, size), (1, step), (0, pad), (1, gap), ceil_mode).squeeze(-2)


def _arithmetic(
    operator: Callable[..., Tensor], input: Any, other: Any, *args: Any, **kwargs: Any
) -> Any:
    """Serve the numbers that the translations cannot take: a ratio of sizes, or a complex one."""
    if operator.__name__ == "mul" and isinstance(other, complex):
        return complex_numbers.multiply(input, other)
    if not (isinstance(other, torch.SymFloat) and isinstance(input, Tensor)):
        return NotImplemented
    dtype = torch.result_type(input, 0.0)
    scalar = torch.scalar_tensor(other, dtype=dtype)  # type: ignore[arg-type]
    return operator(input.to(dtype), scalar, *args, **kwargs)


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """Give the tensor and both bounds one type, as PyTorch does and its translation does not."""
    bounds = [bound for bound in (min, max) if bound is not None]
    if all(isinstance(bound, int | float) for bound in bounds):
        dtypes = (torch.result_type(input, bound) for bound in bounds)
        input = input.to(functools.reduce(torch.promote_types, dtypes, input.dtype))
        number = float if input.is_floating_point() else int
        return input.clamp(*(None if bound is None else number(bound) for bound in (min, max)))
    for bound, limit in ((min, torch.maximum), (max, torch.minimum)):
        if isinstance(bound, Tensor):
            input = limit(input, bound)
        elif bound is not None:
            dtype = torch.result_type(
                input, 0.0 if isinstance(bound, float | torch.SymFloat) else 0
            )
            input = limit(input.to(dtype), torch.scalar_tensor(bound, dtype=dtype))
    return input


def _clamp_in_place(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return input.copy_(_clamp(input, min, max))


_BY_NAME: dict[str, Callable[..., Any]] = {
    "squeeze": _squeeze,
    "unbind": _unbind,
    "split": _split,
    "chunk": _chunk,
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_": _clamp_in_place,
    "clip_": _clamp_in_place,
    "exp": complex_numbers.exp,
    "stft": spectral.stft,
    "istft": spectral.istft,
}
_LOWERINGS: dict[Any, Callable[..., Any]] = {
    Tensor.view: _view,
    Tensor.__setitem__: _assign,
    # The tracer loses track of a tensor's `data`.
    Tensor.data.__get__: Tensor.detach,  # type: ignore[attr-defined]
    **{
        operator: functools.partial(_arithmetic, operator)
        for name in ("add", "sub", "mul", "div")
        for operator in (getattr(torch, name), getattr(Tensor, name))
    },
    torch.einsum: complex_numbers.einsum,
    **dict.fromkeys((functional.max_pool1d, torch.max_pool1d), _max_pool1d),
    **{getattr(owner, name): f for name, f in _BY_NAME.items() for owner in (torch, Tensor)},
    **{
        operator: functools.partial(complex_numbers.by_parts, operator)
        for operator in (functional.pad, Tensor.unfold, torch.flip, Tensor.flip)
    },
    **{
        getattr(functional, f"adaptive_{kind}_pool{rank}d"): functools.partial(
            _adaptive_pool, rank, kind == "max"
        )
        for kind in ("avg", "max")
        for rank in (1, 2, 3)
    },
}
