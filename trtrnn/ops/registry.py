"""An op of the table as a torch.library operator, and as an ONNX node."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trtrnn.native import DOMAIN, DOMAIN_VERSION, Attributes, Op
from trtrnn.ops.launcher import LAUNCHERS, TORCH_TYPES, Inputs, core_type, launch

_LIBRARY = torch.library.Library("trtrnn", "DEF")

PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter, type(None)])
# Whatever traces, transforms or intercepts operators adds a key to these two.
_PLAIN_KEYS = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
).raw_repr()


def is_unobserved(tensors: Inputs) -> bool:
    """Whether PyTorch's dispatcher, which costs more than a short kernel, would only pass it on."""
    return (
        not torch.compiler.is_compiling()
        and PLAIN_TYPES.issuperset(map(type, tensors))
        and not torch._C._dispatch_tls_local_include_set().raw_repr() & ~_PLAIN_KEYS
        and not torch.autograd.profiler._is_profiler_enabled
    )


def define(op: Op, fake: Callable[..., Tensor] | None = None) -> Any:
    """Register SruBackward as torch.ops.trtrnn.sru_backward, and so on."""
    name = re.sub(r"(?<!^)(?=[A-Z])", "_", op.name).lower()
    parameters = [f"Tensor? {port.name}" for port in op.inputs]
    parameters += [f"{'SymInt[]' if spec.is_list else 'int'} {spec.name}" for spec in op.attributes]
    # Returning Tensor[] would send every call with autograd through pytree.
    _LIBRARY.define(
        f"{name}({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(op.outputs))})"
    )

    def real(*arguments: Any) -> Tensor | tuple[Tensor, ...]:
        outputs = launch(op.name, *split_arguments(op, arguments))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def by_the_rules(*arguments: Any) -> tuple[Tensor, ...]:
        inputs, attributes = split_arguments(op, arguments)
        return tuple(
            arguments[0].new_empty(shape, dtype=dtype)
            for dtype, shape in _outputs(op, inputs, attributes)
        )

    for device in LAUNCHERS:
        _LIBRARY.impl(name, real, device.upper())
    torch.library.register_fake(f"trtrnn::{name}", fake or by_the_rules, lib=_LIBRARY)
    return getattr(torch.ops.trtrnn, name).default


def split_arguments(op: Op, arguments: Sequence[Any]) -> tuple[Inputs, Attributes]:
    count = len(op.inputs)
    attributes = [tuple(value) if isinstance(value, list) else value for value in arguments[count:]]
    return arguments[:count], tuple(attributes)


def exporting_to_onnx() -> bool:
    # The first test is far cheaper, and nearly always settles it.
    return torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export()


def emit_node(op: Op, arguments: Sequence[Any]) -> Sequence[Tensor]:
    """Put the op's node in the graph that torch.onnx.export is tracing."""
    inputs, attributes = split_arguments(op, arguments)
    attributes = tuple(tuple(map(int, v)) if isinstance(v, tuple) else int(v) for v in attributes)
    named: dict[str, Any] = {
        spec.name: v for spec, v in zip(op.attributes, attributes, strict=True)
    }
    # The attributes fix some sizes, which the file must then not call dynamic.
    for tensor, rule in zip(inputs, op.rules(attributes)[0], strict=True):
        for size, axis in zip(() if tensor is None else tensor.shape, rule.axes, strict=False):
            if axis.input < 0:
                torch._check(size == axis.factor)
    outputs = _outputs(op, inputs, attributes)
    return torch.onnx.ops.symbolic_multi_out(
        f"{DOMAIN}::{op.name}",
        node_inputs(op, inputs, attributes),
        # Without a namespace, TensorRT builds the function and ignores the plugin.
        {**named, "plugin_namespace": DOMAIN},
        dtypes=[dtype for dtype, _ in outputs],
        shapes=[shape for _, shape in outputs],
        version=DOMAIN_VERSION,
    )


def node_inputs(op: Op, inputs: Inputs, attributes: Attributes) -> list[Tensor]:
    """With constants for the absent ones: TensorRT cannot omit an input of a function's node."""
    first = inputs[0]
    assert first is not None
    dtype, shapes = core_type(op, 0, first.dtype), _shapes(inputs)
    return [
        first.new_full(
            rule.placeholder_shape(shapes), rule.fill, dtype=TORCH_TYPES[op.dtype_of(port, dtype)]
        )
        if tensor is None
        else tensor
        for tensor, port, rule in zip(inputs, op.inputs, op.rules(attributes)[0], strict=True)
    ]


def _shapes(inputs: Inputs) -> list[torch.Size | None]:
    return [None if tensor is None else tensor.shape for tensor in inputs]


def _outputs(op: Op, inputs: Inputs, attributes: Attributes) -> list[tuple[torch.dtype, list[Any]]]:
    assert inputs[0] is not None
    dtype, shapes = core_type(op, 0, inputs[0].dtype), _shapes(inputs)
    return [
        (TORCH_TYPES[op.dtype_of(port, dtype)], rule.shape(shapes))
        for port, rule in zip(op.outputs, op.rules(attributes)[1], strict=True)
    ]
