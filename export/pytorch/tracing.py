"""Tracing a function with `torch.onnx.export`, so that exactly the right axes are dynamic.

Every input axis starts as a symbol, such as s77, which the tracer narrows to a range or to one size
as the model's code demands. PyTorch's file declares the axis dynamic in either case. So this
module writes the sizes that became fixed as numbers, and tells the caller what the tracer assumed.
"""

import contextlib
import inspect
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.export import Dim

from trtrnn.export.graph.declarations import shape_of
from trtrnn.export.graph.queries import all_values
from trtrnn.export.pytorch.axis_names import substitute
from trtrnn.export.pytorch.axis_probing import Axis
from trtrnn.export.pytorch.packing import padded_packing

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# A branch on a larger size than this goes unnoticed. A higher limit makes verification slower.
_LARGEST_CHECKED_SIZE = 10_000


class Traced(NamedTuple):
    model: ir.Model
    fixed_at: dict[Axis, str]
    """The user's "file:line" at which an axis became fixed, or "" if there is none."""
    excluded_sizes: list[tuple[Axis, int]]
    """The sizes just outside the range that the tracer assumed for each axis.

    After `if x.size(0) > 100` on an example of 7 steps, the graph holds only up to 100 steps, so
    this has 101.
    """


def trace(
    function: Function,
    owner: nn.Module | None,
    tensors: Sequence[Tensor],
    fixed: Collection[Axis] = (),
) -> Traced:
    """Trace `function` on `tensors`, with all axes dynamic but those in `fixed` or of size 1.

    `owner` is the module that holds the parameters that `function` uses.
    """
    lines: dict[str, str] = {}

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = owner

        def forward(self, inputs: list[Tensor]) -> list[Tensor]:
            _record_fixing_lines(inputs, lines)
            return list(function(inputs))

    dynamic = [
        {dim: Dim.AUTO for dim, n in enumerate(t.shape) if n != 1 and Axis(i, dim) not in fixed}
        for i, t in enumerate(tensors)
    ]
    # Without the copies, a tensor that is passed twice would become a single input.
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    try:
        with _quiet(), padded_packing():
            program = torch.onnx.export(
                Flat().eval(), (copies,), dynamic_shapes=(dynamic,), verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(f"PyTorch cannot export the model: {_root_cause(error)}") from error
    assert program is not None
    assert program.exported_program is not None

    symbols = {
        Axis(i, dim): str(size)
        for i, value in enumerate(program.model.graph.inputs)
        for dim, size in enumerate(shape_of(value))
    }
    constants, excluded = {}, {}
    for symbol, bounds in program.exported_program.range_constraints.items():
        if bounds.lower == bounds.upper:
            constants[str(symbol)] = str(bounds.lower)
        else:
            excluded[str(symbol)] = _sizes_just_outside(bounds.lower, bounds.upper)
    substitute(program.model, constants)
    _clear_metadata(program.model)
    return Traced(
        program.model,
        fixed_at={axis: lines.get(symbol, "") for axis, symbol in symbols.items()},
        excluded_sizes=[(axis, n) for axis, s in symbols.items() for n in excluded.get(s, ())],
    )


def _sizes_just_outside(lower: Any, upper: Any) -> list[int]:
    # The tracer starts every range at 2 whatever the model does, and most ranges end at infinity.
    return [int(n) for n in (lower - 1, upper + 1) if 2 <= n <= _LARGEST_CHECKED_SIZE]


def _record_fixing_lines(tensors: Sequence[Tensor], lines: dict[str, str]) -> None:
    """Make the tracer note in `lines`, for each symbol, the user's line of code that fixes it.

    The tracer keeps such a record itself, but of a line inside torch.
    """
    sizes: list[Any] = [n for t in tensors for n in t.shape if isinstance(n, torch.SymInt)]
    shape_env = sizes[0].node.shape_env if sizes else None
    if shape_env is None or (replace := getattr(shape_env, "_set_replacement", None)) is None:
        return

    def record_and_replace(symbol: Any, *others: Any) -> None:
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in ("torch", "trtrnn", *sys.stdlib_module_names):
                lines.setdefault(str(symbol), f"{frame.f_code.co_filename}:{line}")
                break
        replace(symbol, *others)

    shape_env._set_replacement = record_and_replace


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    hint = " Keep it a tensor." if ".numpy()" in str(error) else ""
    return str(error).strip().partition("\n")[0] + hint


def _clear_metadata(model: ir.Model) -> None:
    """Remove the exporter's notes, which hold the example's sizes and paths on the user's disk."""
    owners: list[Any] = [*model.graphs(), *model.graph.all_nodes(), *all_values(model)]
    for owner in owners:
        owner.metadata_props.clear()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's notes on its own internals, such as torchvision being absent."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*isinstance\(treespec, LeafSpec\)")
            yield
    finally:
        logger.setLevel(level)
