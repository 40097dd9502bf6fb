"""The short-time Fourier transform and its inverse as convolutions, for tracing.

PyTorch cannot export the inverse with a dynamic length, and TensorRT has no Fourier transform.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if input.is_complex() or align_to_window:
        return NotImplemented
    bins = n_fft if onesided is False else n_fft // 2 + 1
    signal = input[..., None, :] if input.dim() == 2 else input[None, None]
    if center:
        signal = functional.pad(signal, (n_fft // 2, n_fft // 2), pad_mode)
    filters = _waves(bins, n_fft, input.dtype) * _padded(window, win_length, n_fft, input.dtype)
    if normalized:
        filters = filters / math.sqrt(n_fft)
    parts = functional.conv1d(
        signal, filters.flatten(0, 1)[:, None], stride=hop_length or n_fft // 4
    )
    pairs = torch.stack([parts[:, :bins], parts[:, bins:]], -1)
    pairs = pairs if input.dim() == 2 else pairs[0]
    return torch.view_as_complex(pairs) if return_complex else pairs


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    if return_complex:
        return NotImplemented
    bins, hop = n_fft // 2 + 1, hop_length or n_fft // 4
    pairs = torch.view_as_real(input)
    # As in PyTorch, the upper half of a two-sided spectrum is taken to mirror the lower.
    pairs = (pairs if input.dim() == 3 else pairs[None])[:, :bins]
    window = _padded(window, win_length, n_fft, pairs.dtype)
    # Each bin also stands for its mirror image, except those that are their own.
    counts = torch.where(2 * torch.arange(bins) % n_fft == 0, 1, 2)[:, None].to(pairs.dtype)
    scale = math.sqrt(n_fft) if normalized else n_fft
    filters = (_waves(bins, n_fft, pairs.dtype) * counts * window / scale).flatten(0, 1)

    parts = torch.cat([pairs[..., 0], pairs[..., 1]], 1)
    signal = functional.conv_transpose1d(parts, filters[:, None], stride=hop)[:, 0]
    ones = torch.ones_like(parts[:1, :1])
    envelope = functional.conv_transpose1d(ones, (window * window)[None, None], stride=hop)[:, 0]
    start, size = n_fft // 2 if center else 0, signal.shape[1]
    # The window may vanish at the ends, which are cut off.
    signal = signal / envelope.clamp(min=1e-11)
    if length is None:
        signal = signal[:, start : size - start]
    else:
        signal = functional.pad(signal, (0, length)).narrow(1, start, length)
    return signal if input.dim() == 3 else signal[0]


def _waves(bins: int, n_fft: int, dtype: torch.dtype) -> Tensor:
    """Return the real and imaginary parts of the transform's matrix, as (2, bins, n_fft)."""
    # Whole turns are dropped in integers, since a large angle would be rounded too much.
    turns = torch.arange(bins)[:, None] * torch.arange(n_fft) % n_fft
    angles = turns.to(dtype) * (2 * math.pi / n_fft)
    # The sine of a half turn is rounding noise, whose sign would decide between phases of ±π.
    return torch.stack([angles.cos(), torch.where(2 * turns % n_fft == 0, 0, -angles.sin())])


def _padded(window: Tensor | None, size: int | None, n_fft: int, dtype: torch.dtype) -> Tensor:
    window = torch.ones(size or n_fft, dtype=dtype) if window is None else window.to(dtype)
    left = (n_fft - window.shape[0]) // 2
    return functional.pad(window, (left, n_fft - window.shape[0] - left))
