"""Exporting each call of a registered module as one node, whose function is its `forward`.

This takes two passes. While the model is traced, `registered_nodes` emits a node for each call and
records its arguments. Afterwards `attach_bodies` traces `forward` on those arguments.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn

from trtrnn.cell.pytorch.stand_ins import is_tracing
from trtrnn.export.pytorch.example import Example, tensors_by_path, with_tensors
from trtrnn.export.pytorch.free_axes import all_axes
from trtrnn.export.pytorch.module_functions import attach_variants
from trtrnn.export.pytorch.registration import VARIANT, VERSION, Registration, registration_of
from trtrnn.export.pytorch.tracing import trace
from trtrnn.loops.recording import is_watching

# The size at which to trace an axis that depends on data. The tracer treats 0 and 1 as constants.
_ANY_SIZE = 3


class Call(NamedTuple):
    module: nn.Module
    example: Example
    inputs: list[tuple[list[int], torch.dtype]]


@contextlib.contextmanager
def registered_nodes(model: nn.Module) -> Iterator[list[Call]]:
    """Make the model's registered modules emit nodes, and yield the list of their calls.

    Until `attach_bodies` runs, a node's VARIANT attribute is the index of its call in that list.
    """
    calls: list[Call] = []
    modules = {module: found for module in model.modules() if (found := registration_of(module))}
    for module, registration in modules.items():
        emit = functools.partial(_emit_node, calls, registration, module, module.forward)
        vars(module)["forward"] = emit
    try:
        yield calls
    finally:
        for module in modules:
            del vars(module)["forward"]


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _emit_node(
    calls: list[Call],
    registration: Registration,
    module: nn.Module,
    forward: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # In a step of `scan` or of a lifted loop the module joins the program, which is one node.
    if is_tracing() or is_watching():
        return forward(*args, **kwargs)
    example = Example(module, args, kwargs)
    # This gives the outputs' shapes and types. Nothing uses its values, so its nodes are dropped.
    results = forward(*args, **kwargs)
    outputs = tensors_by_path(results).values()
    inputs = [*example.tensors, *_weights(module).values()]
    attributes = registration.attributes_of(module) | {VARIANT: len(calls)}
    calls.append(
        Call(module, example, [(list(map(_example_size, t.shape)), t.dtype) for t in inputs])
    )
    node_outputs = torch.onnx.ops.symbolic_multi_out(
        f"{registration.domain}::{registration.op_type}",
        inputs,
        attributes,
        dtypes=[output.dtype for output in outputs],
        shapes=[output.shape for output in outputs],
        version=VERSION,
    )
    return with_tensors(results, node_outputs)


def _example_size(size: Any) -> int:
    """Return the size that a possibly symbolic axis has in the example."""
    hint = size if isinstance(size, int) else size.node.hint
    return _ANY_SIZE if hint is None else int(hint)


def attach_bodies(model: ir.Model, calls: Sequence[Call]) -> None:
    """Trace each distinct call once, and add the graphs to the model as its nodes' functions."""
    traced: dict[tuple[nn.Module, str], ir.Model] = {}
    bodies = {}
    for node in model.graph.all_nodes():
        if node.domain and VARIANT in node.attributes:
            call = calls[node.attributes[VARIANT].as_int()]
            constants = call.example.arguments([torch.empty(0)] * len(call.example.tensors))
            key = call.module, repr((call.inputs, constants))
            if key not in traced:
                traced[key] = _trace_body(call)
            bodies[node] = traced[key]
    attach_variants(model, bodies)


class _WithoutHooks(nn.Module):
    """Calls a module's `forward` directly, because its hooks were traced around its node."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.forward(*args, **kwargs)


def _trace_body(call: Call) -> ir.Model:
    count, unhooked = len(call.example.tensors), _WithoutHooks(call.module)

    def function(tensors: Sequence[Tensor]) -> list[Tensor]:
        weights = dict(zip(_weights(unhooked), tensors[count:], strict=True))
        results = torch.func.functional_call(
            unhooked, weights, *call.example.arguments(tensors[:count])
        )
        return list(tensors_by_path(results).values())

    tensors = [torch.zeros(shape, dtype=dtype) for shape, dtype in call.inputs]
    return trace(function, None, tensors, [a for a in all_axes(tensors) if a.size_in(tensors) > 1])
