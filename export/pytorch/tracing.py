"""Tracing a function with `torch.onnx.export`, so that exactly the right axes are dynamic.

A dynamic input axis starts as a symbol, such as s77, which the tracer narrows to a range or to one
size as the model's code demands. PyTorch's file declares the axis dynamic in either case. So this
module writes the sizes that became fixed as numbers.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from trtrnn.export.graph.queries import all_values
from trtrnn.export.pytorch.axis_names import substitute
from trtrnn.export.pytorch.exporter_patches import allowing_unsolved_sizes, keeping_epsilons
from trtrnn.export.pytorch.free_axes import Axis
from trtrnn.export.pytorch.host_vector import HostVector
from trtrnn.export.pytorch.lowerings import Lowerings
from trtrnn.export.pytorch.node_names import name_nodes, recorded_path
from trtrnn.export.pytorch.quiet import quiet
from trtrnn.export.pytorch.translations import TRANSLATIONS
from trtrnn.export.pytorch.user_code import ValueReadError, at, causes, line_in, line_of

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]
# Takes the inputs as the tracer made them, and returns what to enter around the function.
Surroundings = Callable[[Sequence[Tensor]], AbstractContextManager[Any]]

# The key of a node's "file:line" in its `meta`, which is never saved.
USER_LINE = "user_line"


def trace(
    function: Function,
    owner: nn.Module | None,
    tensors: Sequence[Tensor],
    dynamic: Collection[Axis],
    surroundings: Surroundings = lambda inputs: contextlib.nullcontext(),
    *,
    strict: bool = False,
) -> ir.Model:
    """Trace `function` on `tensors`, or raise a ValueError that gives the user's line.

    `owner` is the module that holds the parameters that `function` uses. An axis in `dynamic` must
    not be of size 1. With `strict`, PyTorch interprets the function's bytecode instead of running
    it. That follows NumPy, but understands less Python, and has no surroundings.
    """

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = owner

        def forward(self, inputs: list[Tensor]) -> list[Tensor]:
            # PyTorch tries both ways in turn, and has no option to choose one.
            if torch.compiler.is_dynamo_compiling() != strict:
                raise NotImplementedError
            if strict:
                return with_copies(function, inputs)
            if mode := get_proxy_mode():
                # A node's stack would otherwise end at the last function that is named forward.
                mode.tracer._record_forward_stack_traces_only = False
            with Lowerings(), surroundings(inputs):
                return with_copies(function, inputs)

    shapes = [
        {dim: Dim.AUTO for dim in range(tensor.dim()) if Axis(i, dim) in dynamic}
        for i, tensor in enumerate(tensors)
    ]
    try:
        with quiet(), keeping_epsilons(), allowing_unsolved_sizes():
            program = torch.onnx.export(
                Flat().eval(),
                (distinct(tensors),),
                dynamic_shapes=(shapes,),
                custom_translation_table=TRANSLATIONS,
                verbose=False,
            )
    except Exception as error:  # The optimizer's errors have no class of their own.
        raise export_error(error) from error
    assert program is not None
    assert program.exported_program is not None

    ranges = program.exported_program.range_constraints.items()
    substitute(program.model, {str(s): str(r.lower) for s, r in ranges if r.lower == r.upper})
    name_nodes(program.model, recorded_path)
    _keep_lines(program.model)
    _clear_metadata(program.model)
    return program.model


def distinct(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return copies to trace on. A tensor that is passed twice would become a single input."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def with_copies(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Call the function so that it may write to its inputs, or return one, or one result twice."""
    return [result.clone() for result in function([tensor.clone() for tensor in inputs])]


def export_error(error: Exception) -> ValueError:
    """Return the error to show for a failure of one of PyTorch's exporters."""
    root, line = causes(error)[-1], line_of(error)
    if isinstance(root, ValueReadError):
        return ValueReadError(root.line)
    # A HostVector appears in the error if the model uses one as more than lengths.
    if "DataDependent" in type(root).__name__ or HostVector.__name__ in str(root):
        return ValueReadError(line)
    cause = str(root).strip().partition("\n")[0].rstrip(".") or type(root).__name__
    return ValueError(
        f"PyTorch cannot export the model{at(line)}: {cause}. Write that step with other "
        "operators, or move it out of the model."
    )


def _keep_lines(model: ir.Model) -> None:
    """Note the user's line in each node. One that an optimizer made takes its consumer's."""
    for node in reversed(model.graph):
        line = line_in(node.metadata_props.get("pkg.torch.onnx.stack_trace", ""))
        inherited = (user.meta.get(USER_LINE) for user in node.successors())
        node.meta[USER_LINE] = line or next(filter(None, inherited), "")


def _clear_metadata(model: ir.Model) -> None:
    """Remove the exporter's notes, which hold the example's sizes and paths on the user's disk."""
    owners: list[Any] = [*model.graphs(), *model.graph.all_nodes(), *all_values(model)]
    for owner in owners:
        owner.metadata_props.clear()
