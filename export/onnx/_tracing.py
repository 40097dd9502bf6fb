"""Running torch.onnx.export so that every free axis stays dynamic, and no other claims to be."""

import contextlib
import itertools
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import torch
from onnxscript import ir
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtrnn.export.onnx._axes import dimensions

# The most sets of size-1 axes to try on the eager model. Each is a call that mostly fails early.
_MAX_TRIALS = 512


def trace(
    model: nn.Module,
    args: Any,
    input_names: Sequence[str] | None,
    output_names: Sequence[str] | None,
) -> onnx.ModelProto:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    example = tuple(args) if type(args) in (tuple, list) else (args,)
    with _evaluating(model), torch.no_grad():
        # A bad example is reported by the model itself, not from inside the exporter.
        results = _call(model, example)
        _check_names(input_names, example, output_names, results)
        example = _grow_unit_axes(model, example)
        axes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call, unused-ignore]
        for tensor in _tensors(example):
            # A size that is still 1 is one that the model does not let grow.
            free = [axis for axis, size in enumerate(tensor.shape) if size != 1]
            axes[tensor] = dict.fromkeys(free, torch.export.Dim.AUTO)
        with _quiet():
            program = torch.onnx.export(
                model,
                # A dict that ends the arguments is taken for the keyword arguments.
                (*example, {}) if example and isinstance(example[-1], dict) else example,
                dynamic_shapes=axes.dynamic_shapes(model, example),
                verbose=False,
            )
    assert program is not None
    assert program.exported_program is not None
    _name_values(program.model.graph, input_names or (), output_names or ())
    proto: onnx.ModelProto = program.model_proto
    _write_frozen_axes(proto, program.exported_program)
    return proto


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _call(model: nn.Module, example: tuple[Any, ...]) -> Any:
    """On copies of what a forward pass may change in place."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    copies = pytree.tree_map_only(Tensor, torch.clone, example)
    return torch.func.functional_call(model, buffers, copies)


def _check_names(
    inputs: Sequence[str] | None, example: Any, outputs: Sequence[str] | None, results: Any
) -> None:
    for argument, names, tree in (
        ("input_names", inputs, example),
        ("output_names", outputs, results),
    ):
        count = len(_tensors(tree))
        if names is not None and (isinstance(names, str) or len(names) > count):
            raise ValueError(f"{argument} must be a list of at most {count} names, got {names!r}")
    given = [*(inputs or ()), *(outputs or ())]
    if len(set(given)) < len(given) or not all(given):
        raise ValueError(
            f"input_names and output_names must be distinct and not empty, got {given}"
        )


def _name_values(graph: ir.Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """The exporter would give these names even where an inner value has one of them already."""
    wanted = dict(zip(graph.inputs, inputs, strict=False)) | dict(
        zip(graph.outputs, outputs, strict=False)
    )
    made = (value for node in graph.all_nodes() for value in node.outputs)
    values = dict.fromkeys([*graph.inputs, *graph.initializers.values(), *made])
    taken = {value.name for value in values} | set(wanted.values())
    for value in values:
        if value not in wanted and value.name in wanted.values():
            value.name = next(
                name for n in itertools.count(1) if (name := f"{value.name}_{n}") not in taken
            )
            taken.add(value.name)
    for value, name in wanted.items():
        value.name = name


def _grow_unit_axes(model: nn.Module, example: tuple[Any, ...]) -> tuple[Any, ...]:
    """Repeat the example along as many of its size-1 axes as the model accepts.

    The tracer takes a size of 1 to be constant. Which such axes are time or batch, and which a
    layer count or a width, only the model knows; and a batch must grow in all inputs at once.
    """
    tensors = _tensors(example)
    units = [(i, a) for i, t in enumerate(tensors) for a, size in enumerate(t.shape) if size == 1]

    def grown(axes: Sequence[tuple[int, int]], size: int) -> tuple[Any, ...]:
        copies = (
            tensor.repeat([size if (i, a) in axes else 1 for a in range(tensor.dim())])
            for i, tensor in enumerate(tensors)
        )
        result: tuple[Any, ...] = pytree.tree_map_only(Tensor, lambda _: next(copies), example)
        return result

    def accepts(axes: Sequence[tuple[int, int]]) -> bool:
        try:
            # Two sizes, since one might happen to be a width that the axis broadcasts against.
            for size in (2, 3):
                _call(model, grown(axes, size))
        except Exception:  # whatever the model raises, it has refused
            return False
        return True

    # Axes that grow alone, such as time; then the largest set of the others that grows together.
    alone = [axis for axis in units if accepts([axis])]
    rest = [axis for axis in units if axis not in alone]
    sets = (s for n in range(len(rest), -1, -1) for s in itertools.combinations(rest, n))
    for together in itertools.islice(sets, _MAX_TRIALS):
        if accepts([*alone, *together]):
            return grown([*alone, *together], 3)
    raise ValueError(
        f"cannot tell which of the example's {len(units)} axes of size 1 are time and batch. "
        "Give an example with a length and a batch above 1."
    )


def _write_frozen_axes(proto: onnx.ModelProto, program: torch.export.ExportedProgram) -> None:
    """The exporter leaves an axis symbolic even when tracing has fixed its size."""
    frozen = {
        str(symbol): int(limits.lower)
        for symbol, limits in program.range_constraints.items()
        if limits.lower == limits.upper
    }
    for dim in dimensions(proto):
        if dim.dim_param in frozen:
            dim.dim_value = frozen[dim.dim_param]


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training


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
