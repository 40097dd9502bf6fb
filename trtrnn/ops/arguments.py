"""Checking and converting what users pass, with errors in their own terms."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

Choice = TypeVar("Choice")


def state_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Tensor.to costs a microsecond even when it has nothing to do.
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


class Arguments:
    """The arguments of one call of `caller`. The others must match the first in device and type."""

    def __init__(self, caller: str, name: str, first: Tensor, axes: Sequence[str] | None) -> None:
        self.caller, self._first_name = caller, name
        self._check_is_tensor(name, first)
        self._dtype, self._device = first.dtype, first.device
        if self._dtype not in FLOAT_TYPES:
            raise TypeError(
                f"{caller}: {name} must be float32, float16, bfloat16 or float64, got {first.dtype}"
            )
        if axes is not None and first.dim() != len(axes):
            self.check_rank(name, first, axes)

    def choice(self, name: str, given: str, choices: Mapping[str, Choice]) -> Choice:
        if given not in choices:
            raise ValueError(f"{self.caller}: {name} must be one of {list(choices)}, got {given!r}")
        return choices[given]

    def hidden_size(self, gates: Tensor, blocks: int) -> int:
        """Of a sequence whose last axis holds `blocks` = directions * gates runs of units."""
        size = gates.shape[2]
        hidden = size // blocks
        if hidden == 0 or size != blocks * hidden:
            raise ValueError(
                f"{self.caller}: the last axis of gates must be a positive multiple of {blocks} "
                f"(directions * gates), got {size}"
            )
        return hidden

    def data(self, name: str, tensor: Tensor, axes: str, shape: tuple[Any, ...]) -> Tensor:
        """A tensor of the first one's type."""
        return self._converted(name, tensor, axes, shape, self._dtype)

    def state(self, name: str, tensor: Tensor, axes: str, shape: tuple[Any, ...]) -> Tensor:
        """A tensor of the first one's type or of the state's, converted to the state's."""
        return self._converted(name, tensor, axes, shape, state_type(self._dtype))

    def mask(self, name: str, tensor: Tensor, axes: str, shape: tuple[Any, ...]) -> Tensor:
        """A tensor of any type, converted to int32 with its zeros and non-zeros kept."""
        self.check(name, tensor, axes, shape)
        return tensor if tensor.dtype == torch.int32 else tensor.bool().int()

    def check(self, name: str, tensor: Tensor, axes: str, shape: tuple[Any, ...]) -> None:
        self._check_is_tensor(name, tensor)
        if tensor.shape != shape:
            given = tuple(tensor.shape)
            transposed = len(given) > 1 and (given[1], given[0], *given[2:]) == shape
            raise ValueError(
                f"{self.caller}: {name} must be ({axes}) = {tuple(shape)}, got {given}."
                + (" Transpose it." if transposed else "")
            )
        self.check_device(name, tensor)

    def check_rank(self, name: str, tensor: Tensor, axes: Sequence[str]) -> None:
        self._check_is_tensor(name, tensor)
        if tensor.dim() != len(axes):
            raise ValueError(
                f"{self.caller}: {name} must be ({', '.join(axes)}), got {tuple(tensor.shape)}"
            )

    def check_device(self, name: str, tensor: Tensor) -> None:
        if tensor.device != self._device:
            raise ValueError(
                f"{self.caller}: {name} must be on {self._device}, as {self._first_name} is, "
                f"got {tensor.device}"
            )

    def check_type(self, name: str, tensor: Tensor, *allowed: torch.dtype) -> None:
        if tensor.dtype in allowed or (tensor.is_floating_point() and self.under_autocast()):
            return
        expected = " or ".join(dict.fromkeys(map(str, allowed)))
        raise TypeError(
            f"{self.caller}: {name} must be {expected} when {self._first_name} is {self._dtype}, "
            f"got {tensor.dtype}"
        )

    def check_parameter(self, name: str, parameter: Tensor) -> None:
        """For a layer, whose input is what came wrong if the two disagree."""
        self.check_device(name, parameter)
        if parameter.dtype != self._dtype and not self.under_autocast():
            raise TypeError(
                f"{self.caller}: {self._first_name} must be {parameter.dtype}, as {name} is, "
                f"got {self._dtype}"
            )

    def under_autocast(self) -> bool:
        kind = self._device.type
        # The compiler of torch 2.11 cannot trace is_autocast_available.
        available = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
        return available and torch.is_autocast_enabled(kind)

    def _converted(
        self, name: str, tensor: Tensor, axes: str, shape: tuple[Any, ...], dtype: torch.dtype
    ) -> Tensor:
        # At one frame a call, these checks cost more than the kernel.
        if (
            isinstance(tensor, Tensor)
            and tensor.dtype == dtype
            and tensor.shape == shape
            and tensor.device == self._device
        ):
            return tensor
        self.check(name, tensor, axes, shape)
        self.check_type(name, tensor, self._dtype, dtype)
        return cast(tensor, dtype)

    def _check_is_tensor(self, name: str, value: object) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(f"{self.caller}: {name} must be a tensor, got {type(value).__name__}")
