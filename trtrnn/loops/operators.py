"""What kind of work each of PyTorch's functions does, by its name."""

import functools
from typing import Any

import torch

# These tell nothing about a tensor's values.
DESCRIPTIONS = frozenset(
    {"size", "shape", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride"}
    | {"dtype", "device", "layout", "get_device", "element_size", "__hash__", "requires_grad"}
    | {f"is_{kind}" for kind in ("cuda", "cpu", "meta", "sparse", "nested", "quantized", "leaf")}
    | {"is_contiguous", "is_floating_point", "is_complex", "_set_grad_enabled"}
)
DRAWS = frozenset(["rand", "randn", "rand_like", "randn_like"])
DROPOUTS = frozenset(["dropout", "dropout1d", "dropout2d", "dropout3d"])
SHAPING = frozenset(
    {"view", "reshape", "expand", "broadcast_to", "repeat", "unflatten"}
    | {f"{prefix}{name}" for prefix in ("", "new_") for name in ("zeros", "ones", "empty")}
)
ARITHMETIC = frozenset(
    {"add", "sub", "mul", "div", "__rsub__", "__rdiv__", "__rtruediv__", "add_", "mul_", "div_"}
)

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"}
_OTHER_ELEMENTWISE = {"contiguous", "detach", "truediv", "invert", "and", "or", "softplus"}
_IN_PLACE = {"__setitem__"} | {
    f"__i{name}__"
    for name in (
        "add",
        "sub",
        "mul",
        "div",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
    )
}
_RANDOM = {"gumbel_softmax", "fractional_max_pool2d", "fractional_max_pool3d"}


def is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    by_name = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    return by_name or bool(kwargs.get("inplace")) or kwargs.get("out") is not None


@functools.cache
def is_elementwise(name: str) -> bool:
    if is_in_place(name, {}):
        return False
    if name.startswith("__"):
        return is_elementwise(name.strip("_").removeprefix("r"))
    return name in _CASTS | _OTHER_ELEMENTWISE or _has_tag(name, torch.Tag.pointwise)


@functools.cache
def may_be_random(name: str) -> bool:
    return name in _RANDOM or _has_tag(name, torch.Tag.nondeterministic_seeded)


def _has_tag(name: str, tag: torch.Tag) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    return any(tag in getattr(packet, overload).tags for overload in packet.overloads())
