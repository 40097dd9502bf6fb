"""The registry of the user's module classes that export as one node each."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from trtrnn.extras import require
from trtrnn.native import DOMAIN

if TYPE_CHECKING:
    import torch

VERSION = 1
# When instances of a module compute differently, this attribute picks a branch of their function.
VARIANT = "trtrnn_variant"

Attributes = Sequence[str] | Mapping[str, Any] | Callable[[Any], Mapping[str, Any]]

_RESERVED_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", DOMAIN)


class Registration(NamedTuple):
    op_type: str
    domain: str
    attributes: Attributes

    def attributes_of(self, module: Any) -> dict[str, Any]:
        """Return the attributes of the node for this instance of the registered class."""
        given = self.attributes(module) if callable(self.attributes) else self.attributes
        found = (
            dict(given) if isinstance(given, Mapping) else {n: getattr(module, n) for n in given}
        )
        for name, value in found.items():
            items = value if isinstance(value, tuple | list) else [value]
            if not any(all(isinstance(item, kind) for item in items) for kind in (int, float, str)):
                raise TypeError(
                    f"{self.op_type}: the attribute {name!r} must be an int, a float, a str or a "
                    f"list of one of those, got {value!r}"
                )
        # Without a namespace, TensorRT builds the function and ignores the plugin.
        return {"plugin_namespace": self.domain} | found


_REGISTRY: dict[type, Registration] = {}


def register_module(
    cls: "type[torch.nn.Module]", op_type: str, *, domain: str, attributes: Attributes | None = None
) -> None:
    """Make `to_onnx` write each call of a `cls` as one node, with `forward` as its function.

    The node's inputs are the call's tensors, then the module's parameters, then its buffers.
    TensorRT uses a plugin for it if one has the name `op_type`, version "1" and namespace `domain`.

    Args:
        attributes: the node's attributes. Give a list of names to read from the module, a dict of
            constants, or a function that takes the module and returns such a dict.
    """
    torch = require("torch", extra="torch", purpose="trtrnn.export.register_module")
    if not (inspect.isclass(cls) and issubclass(cls, torch.nn.Module)):
        raise TypeError(f"cls must be a subclass of torch.nn.Module, got {cls!r}")
    if not (isinstance(op_type, str) and op_type.isidentifier()):
        raise ValueError(f"op_type must be an identifier, got {op_type!r}")
    if not isinstance(domain, str) or domain in _RESERVED_DOMAINS or ":" in domain:
        raise ValueError(f"domain must be one of your own, such as 'com.example', got {domain!r}")
    if isinstance(attributes, str):
        raise TypeError(f"attributes must be a list, a dict or a function, got {attributes!r}")
    _REGISTRY[cls] = Registration(op_type, domain, attributes or ())


def registration_of(module: object) -> Registration | None:
    """Return the registration of the module's class, or of a base class with the same `forward`."""
    own: Any = type(module)
    bases = (base for base in own.__mro__ if base in _REGISTRY and base.forward is own.forward)
    return next(map(_REGISTRY.get, bases), None)
