"""Running torch.onnx.export so that every free axis stays dynamic, and no other claims to be."""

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

from trtrnn.export.graph.declarations import shape_of
from trtrnn.export.graph.queries import all_values
from trtrnn.export.pytorch.axis_names import substitute
from trtrnn.export.pytorch.axis_probing import Axis
from trtrnn.export.pytorch.packing import padded_packing

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_LONGEST_CHECK = 10_000


class Traced(NamedTuple):
    model: ir.Model
    culprits: dict[Axis, str]
    """For a free axis that became fixed, the line of code that did it."""
    edges: list[tuple[Axis, int]]
    """Sizes just outside the range that tracing assumed of an axis."""


def trace(
    function: Function,
    owner: nn.Module | None,
    tensors: Sequence[Tensor],
    fixed: Collection[Axis] = (),
) -> Traced:
    """`owner` holds the parameters that `function` uses. Axes of size 1 stay fixed too."""
    lines: dict[str, str] = {}

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = owner

        def forward(self, inputs: list[Tensor]) -> list[Tensor]:
            _watch(inputs, lines)
            return list(function(inputs))

    free = [
        {a: torch.export.Dim.AUTO for a, n in enumerate(t.shape) if n != 1 and (i, a) not in fixed}
        for i, t in enumerate(tensors)
    ]
    # Copies, or a tensor that is passed twice would become one input.
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    try:
        with _quiet(), padded_packing():
            program = torch.onnx.export(
                Flat().eval(), (copies,), dynamic_shapes=(free,), verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(f"PyTorch cannot export the model: {_cause(error)}") from error
    assert program is not None
    assert program.exported_program is not None

    culprits = {
        (i, a): lines.get(str(size), "")
        for i, value in enumerate(program.model.graph.inputs)
        for a, size in enumerate(shape_of(value))
    }
    # The exporter leaves an axis symbolic even when tracing has fixed its size.
    limits = program.exported_program.range_constraints.items()
    outside = {str(s): _just_outside(r.lower, r.upper) for s, r in limits if r.lower != r.upper}
    edges = [
        ((i, a), edge)
        for i, value in enumerate(program.model.graph.inputs)
        for a, size in enumerate(shape_of(value))
        for edge in outside.get(str(size), ())
    ]
    substitute(program.model, {str(s): str(r.lower) for s, r in limits if r.lower == r.upper})
    _forget_the_example(program.model)
    return Traced(program.model, culprits, edges)


def _just_outside(lower: Any, upper: Any) -> list[int]:
    """Every axis starts from 2 without a reason, and most have no end."""
    return [int(n) for n in (lower - 1, upper + 1) if 2 <= n <= _LONGEST_CHECK]


def _watch(tensors: Sequence[Tensor], lines: dict[str, str]) -> None:
    """Note, by symbol, the line of the user's that fixes it. The tracer notes one of torch's."""
    sizes: list[Any] = [n for t in tensors for n in t.shape if isinstance(n, torch.SymInt)]
    symbols = sizes[0].node.shape_env if sizes else None
    if symbols is None or (replace := getattr(symbols, "_set_replacement", None)) is None:
        return

    def noting(symbol: Any, *others: Any) -> None:
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in ("torch", "trtrnn", *sys.stdlib_module_names):
                lines.setdefault(str(symbol), f"{frame.f_code.co_filename}:{line}")
                break
        replace(symbol, *others)

    symbols._set_replacement = noting


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    hint = " Keep it a tensor." if ".numpy()" in str(error) else ""
    return str(error).strip().partition("\n")[0] + hint


def _forget_the_example(model: ir.Model) -> None:
    """The exporter's notes hold its sizes, and paths on the user's machine."""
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
