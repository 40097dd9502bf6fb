"""Registering the table's ops with PyTorch's dispatcher, and telling when a call can skip it."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from trtrnn.native import Attributes, Op
from trtrnn.ops.launcher import LAUNCHERS, Inputs, device_type, launch
from trtrnn.ops.shape_rules import output_types
from trtrnn.ops.tracers import is_traced

_LIBRARY = torch.library.Library("trtrnn", "DEF")

PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter, type(None)])
# A thread's dispatch keys are these two, unless something traces, transforms or intercepts ops.
_PLAIN_KEYS = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
).raw_repr()


def has_kernels(tensors: Sequence[Any]) -> bool:
    """Return whether the kernels can run a call on these tensors. If not, the reference runs it.

    The first decides the device, and the others may be None.
    """
    # The kernels have no forward-mode derivative, which PyTorch would take to be zero, and
    # torch.func refuses their registered backward pass.
    return (
        device_type(tensors[0]) in LAUNCHERS
        and not torch._C._are_functorch_transforms_active()
        and not (forward_ad._current_level >= 0 and _may_have_tangents(tensors))
    )


def _may_have_tangents(tensors: Inputs) -> bool:
    # The level is the whole process's, so another thread may have entered it, and may leave it at
    # any moment. Levels do not nest, so it is always 0.
    return is_traced() or any(
        forward_ad.unpack_dual(t, level=0).tangent is not None for t in tensors if t is not None
    )


def is_unobserved(tensors: Inputs) -> bool:
    """Return whether no compiler, profiler, mode or tensor subclass needs to see a call.

    Such a call can skip the dispatcher, which costs more than a short kernel.
    """
    return (
        not torch.compiler.is_dynamo_compiling()
        and PLAIN_TYPES.issuperset(map(type, tensors))
        and not torch._C._dispatch_tls_local_include_set().raw_repr() & ~_PLAIN_KEYS
        and not torch.autograd.profiler._is_profiler_enabled
    )


def define(op: Op, fake: Callable[..., Tensor] | None = None) -> Any:
    """Register an op, such as SruBackward as `torch.ops.trtrnn.sru_backward`, and return it.

    `fake` makes the outputs for tracers. By default the table's shape rules do.
    """
    name = re.sub(r"(?<!^)(?=[A-Z])", "_", op.name).lower()
    parameters = [f"Tensor? {port.name}" for port in op.inputs]
    parameters += [f"{'SymInt[]' if spec.is_list else 'int'} {spec.name}" for spec in op.attributes]
    # Returning Tensor[] would send every call with autograd through pytree.
    _LIBRARY.define(
        f"{name}({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(op.outputs))})"
    )

    def real(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        outputs = launch(op.name, *_split_arguments(op, arguments))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def fake_by_rules(*arguments: Any) -> tuple[Tensor, ...]:
        inputs, attributes = _split_arguments(op, arguments)
        return tuple(
            arguments[0].new_empty(shape, dtype=dtype)
            for dtype, shape in output_types(op, inputs, attributes)
        )

    for device in LAUNCHERS:
        _LIBRARY.impl(name, real, device.upper())
    torch.library.register_fake(f"trtrnn::{name}", fake or fake_by_rules, lib=_LIBRARY)
    return getattr(torch.ops.trtrnn, name).default


def _split_arguments(op: Op, arguments: Sequence[Any]) -> tuple[Inputs, Attributes]:
    """Split the dispatcher's flat arguments into inputs and hashable attributes."""
    count = len(op.inputs)
    attributes = [tuple(value) if isinstance(value, list) else value for value in arguments[count:]]
    return arguments[:count], tuple(attributes)
