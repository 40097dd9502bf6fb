"""Checks of what users pass, with errors that name their layer or function and their argument.

In each check, `caller` is that name, and `axes` names a tensor's axes, as in "time, batch".
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

# The options that users give as strings, and the values of the nodes' attributes for them.
Direction = Literal["forward", "reverse", "both"]
DIRECTIONS = {"forward": 0, "reverse": 1, "both": 2}
Activation = Literal["identity", "tanh", "relu"]
ACTIVATIONS = {"identity": 0, "tanh": 1, "relu": 2}


def state_type(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which the kernels keep states and biases for sequences of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Tensor.to costs a microsecond even when it has nothing to do.
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def as_mask(tensor: Tensor) -> Tensor:
    """Convert a tensor of any type to int32, so that exactly its zeros stay zero."""
    return tensor if tensor.dtype == torch.int32 else tensor.bool().int()


def under_autocast(device: torch.device) -> bool:
    kind = device.type
    # The compiler of torch 2.11 cannot trace is_autocast_available.
    available = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return available and torch.is_autocast_enabled(kind)


def choose(caller: str, name: str, given: str, choices: Mapping[str, int]) -> int:
    """Return the attribute's value for the option that the user chose."""
    if given not in choices:
        raise ValueError(f"{caller}: {name} must be one of {list(choices)}, got {given!r}")
    return choices[given]


def direction_count(caller: str, direction: str) -> int:
    return 2 if choose(caller, "direction", direction, DIRECTIONS) == DIRECTIONS["both"] else 1


def infer_hidden_size(
    caller: str, gates: Tensor, gate_count: int, direction: str, leading: str = "time, batch"
) -> int:
    """Return the hidden size that the last axis of `gates` implies. `leading` names the others."""
    check_rank(caller, "gates", gates, 3, f"{leading}, directions * {gate_count} * hidden_size")
    size, blocks = gates.shape[2], direction_count(caller, direction) * gate_count
    hidden_size = size // blocks
    if hidden_size == 0 or size != blocks * hidden_size:
        raise ValueError(
            f"{caller}: the last axis of gates must be a positive multiple of {blocks} "
            f"(directions * gates), got {size}"
        )
    return hidden_size


def check_sizes(caller: str, **sizes: int) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{caller}: {name} must be a positive integer, got {size!r}")


def check_rates(caller: str, **rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise ValueError(f"{caller}: {name} must be at least 0 and below 1, got {rate!r}")


def check_tensor(caller: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{caller}: {name} must be a tensor, got {type(value).__name__}")


def check_rank(caller: str, name: str, tensor: Tensor, rank: int, axes: str) -> None:
    check_tensor(caller, name, tensor)
    if tensor.dim() != rank:
        raise ValueError(f"{caller}: {name} must be ({axes}), got {tuple(tensor.shape)}")


class Arguments:
    """Checks the tensors of one call against the first, which sets their type and device."""

    def __init__(self, caller: str, name: str, first: Tensor) -> None:
        check_tensor(caller, name, first)
        self.caller, self._first_name = caller, name
        self.dtype, self.device = first.dtype, first.device
        if self.dtype not in FLOAT_TYPES:
            raise TypeError(
                f"{caller}: {name} must be float32, float16, bfloat16 or float64, got {first.dtype}"
            )

    def data(self, name: str, tensor: Tensor, axes: str, shape: tuple[Any, ...]) -> Tensor:
        """Check a tensor that has the first one's type, and return it in that type."""
        return self._converted(name, tensor, axes, shape, self.dtype)

    def state(self, name: str, tensor: Tensor, axes: str, shape: tuple[Any, ...]) -> Tensor:
        """Check a state, and return it in the type in which the kernels keep states."""
        return self._converted(name, tensor, axes, shape, state_type(self.dtype))

    def mask(self, name: str, tensor: Tensor, axes: str, shape: tuple[Any, ...]) -> Tensor:
        """Check a mask, which may have any type, and return it as int32."""
        self.check(name, tensor, axes, shape)
        return as_mask(tensor)

    def check(self, name: str, tensor: Tensor, axes: str, shape: tuple[Any, ...]) -> None:
        """Check everything but the tensor's element type."""
        check_tensor(self.caller, name, tensor)
        self.check_shape(name, tensor.shape, axes, shape)
        self.check_device(name, tensor)

    def check_shape(
        self, name: str, given: Sequence[Any], axes: str, expected: tuple[Any, ...]
    ) -> None:
        if given != expected:
            transposed = len(given) > 1 and (given[1], given[0], *given[2:]) == expected
            hint = " Transpose it." if transposed else ""
            raise ValueError(
                f"{self.caller}: {name} must be ({axes}) = {tuple(expected)}, "
                f"got {tuple(given)}.{hint}"
            )

    def check_device(self, name: str, tensor: Tensor) -> None:
        if tensor.device != self.device:
            raise ValueError(
                f"{self.caller}: {name} must be on {self.device}, as {self._first_name} is, "
                f"got {tensor.device}"
            )

    def check_type(self, name: str, tensor: Tensor, target: torch.dtype) -> None:
        """Check that the tensor may be cast to `target`.

        It must have that type or the first tensor's. Autocast allows any floating-point type.
        """
        allowed = (self.dtype, target)
        if tensor.dtype in allowed or (tensor.is_floating_point() and under_autocast(self.device)):
            return
        expected = " or ".join(dict.fromkeys(map(str, allowed)))
        raise TypeError(
            f"{self.caller}: {name} must be {expected} when {self._first_name} is {self.dtype}, "
            f"got {tensor.dtype}"
        )

    def check_parameter(self, name: str, parameter: Tensor) -> None:
        """Check a layer's input against one of its parameters, and blame the input for its type."""
        self.check_device(name, parameter)
        if parameter.dtype != self.dtype and not under_autocast(self.device):
            raise TypeError(
                f"{self.caller}: {self._first_name} must be {parameter.dtype}, as {name} is, "
                f"got {self.dtype}"
            )

    def _converted(
        self, name: str, tensor: Tensor, axes: str, shape: tuple[Any, ...], dtype: torch.dtype
    ) -> Tensor:
        # This shortcut matters at one frame a call, where the calls below cost more than a kernel.
        if (
            isinstance(tensor, Tensor)
            and tensor.dtype == dtype
            and tensor.shape == shape
            and tensor.device == self.device
        ):
            return tensor
        self.check(name, tensor, axes, shape)
        self.check_type(name, tensor, dtype)
        return cast(tensor, dtype)
