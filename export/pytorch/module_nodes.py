"""Tracing each call of a registered module as one node, with its `forward` as the function."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn

from trtrnn.export.pytorch.example import Example, named_tensors, with_tensors
from trtrnn.export.pytorch.module_functions import attach_variants
from trtrnn.export.pytorch.registration import VARIANT, VERSION, Registration, registration_of
from trtrnn.export.pytorch.tracing import trace

# For an axis whose size depends on data: any size will do that the tracer does not take as special.
_ANY_SIZE = 3


class Call(NamedTuple):
    module: nn.Module
    example: Example
    inputs: list[tuple[list[int], torch.dtype]]


@contextlib.contextmanager
def registered_nodes(model: nn.Module) -> Iterator[list[Call]]:
    """Until `attach_bodies`, a node's VARIANT is its place in the list."""
    calls: list[Call] = []
    modules = {module: found for module in model.modules() if (found := registration_of(module))}
    for module, registration in modules.items():
        emit = functools.partial(_emit, calls, registration, module, module.forward)
        vars(module)["forward"] = emit
    try:
        yield calls
    finally:
        for module in modules:
            del vars(module)["forward"]


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _emit(
    calls: list[Call],
    registration: Registration,
    module: nn.Module,
    forward: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    example = Example(module, args, kwargs)
    # Only for the shapes and types: nothing uses these values, so the graph drops their nodes.
    results = forward(*args, **kwargs)
    outputs = named_tensors(results).values()
    inputs = [*example.tensors, *_weights(module).values()]
    attributes = registration.attributes_of(module) | {VARIANT: len(calls)}
    calls.append(Call(module, example, [(list(map(_hint, t.shape)), t.dtype) for t in inputs]))
    made = torch.onnx.ops.symbolic_multi_out(
        f"{registration.domain}::{registration.op_type}",
        inputs,
        attributes,
        dtypes=[output.dtype for output in outputs],
        shapes=[output.shape for output in outputs],
        version=VERSION,
    )
    return with_tensors(results, made)


def _hint(size: Any) -> int:
    hint = size if isinstance(size, int) else size.node.hint
    return _ANY_SIZE if hint is None else int(hint)


def attach_bodies(model: ir.Model, calls: Sequence[Call]) -> None:
    traced: dict[tuple[nn.Module, str], ir.Model] = {}
    bodies = {}
    for node in model.graph.all_nodes():
        if node.domain and VARIANT in node.attributes:
            call = calls[node.attributes[VARIANT].as_int()]
            constants = call.example.arguments([torch.empty(0)] * len(call.example.tensors))
            key = call.module, repr((call.inputs, constants))
            if key not in traced:
                traced[key] = _body(call)
            bodies[node] = traced[key]
    attach_variants(model, bodies)


class _WithoutHooks(nn.Module):
    """The module's hooks have run around its node already."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.forward(*args, **kwargs)


def _body(call: Call) -> ir.Model:
    count, bare = len(call.example.tensors), _WithoutHooks(call.module)

    def function(tensors: Sequence[Tensor]) -> list[Tensor]:
        weights = dict(zip(_weights(bare), tensors[count:], strict=True))
        results = torch.func.functional_call(
            bare, weights, *call.example.arguments(tensors[:count])
        )
        return list(named_tensors(results).values())

    return trace(function, None, [torch.zeros(shape, dtype=t) for shape, t in call.inputs]).model
