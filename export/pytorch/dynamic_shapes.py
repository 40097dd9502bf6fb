"""Reading `dynamic_shapes`, and reporting the axes that tracing fixed."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trtrnn.export.pytorch.axis_names import recurrent_axes
from trtrnn.export.pytorch.axis_probing import Axis, Probe, axes_of
from trtrnn.export.pytorch.example import Example
from trtrnn.export.pytorch.tracing import Traced


class Overrides(NamedTuple):
    dynamic: dict[Axis, str | None]  # with its name, if it has one
    fixed: set[Axis]


def read_overrides(dynamic_shapes: Any, example: Example, names: Sequence[str]) -> Overrides:
    if isinstance(dynamic_shapes, tuple | list):
        dynamic_shapes = dict(zip(example.positional, dynamic_shapes, strict=False))
    if not isinstance(dynamic_shapes, Mapping | None):
        raise TypeError(f"dynamic_shapes must be a dict or a tuple, got {dynamic_shapes!r}")
    given = dynamic_shapes or {}
    for key in given.keys() - {*names, *example.positional, *(p[0] for p in example.paths)}:
        raise ValueError(f"the keys of dynamic_shapes must be among {list(names)}, got {key!r}")

    overrides = Overrides({}, set())
    for i, (name, path, tensor) in enumerate(
        zip(names, example.paths, example.tensors, strict=True)
    ):
        if name not in given and path[0] not in given:
            continue
        try:
            axes = _axes(given, (name,) if name in given else path, tensor.dim())
        except (LookupError, TypeError):
            raise ValueError(
                f"dynamic_shapes must give the {tensor.dim()} axes of {name!r} as in "
                f"{{0: 'time', 1: 'batch'}}, got {given.get(name, given.get(path[0]))!r}"
            ) from None
        for axis, dim in enumerate(axes):
            if dim is None or isinstance(dim, int) or "STATIC" in repr(getattr(dim, "type", "")):
                overrides.fixed.add((i, axis))
            elif "AUTO" not in repr(getattr(dim, "type", "")):
                name_of = dim if isinstance(dim, str) else getattr(dim, "__name__", None)
                overrides.dynamic[i, axis] = name_of
    return overrides


def _axes(entry: Any, path: Sequence[Any], rank: int) -> list[Any]:
    for key in path:
        entry = None if entry is None else entry[key]
    if not isinstance(entry, Mapping | tuple | list | None):
        raise TypeError
    axes = [None] * rank
    for axis, dim in entry.items() if isinstance(entry, Mapping) else enumerate(entry or ()):
        axes[axis] = dim
    return axes


def report_frozen(
    traced: Traced, probe: Probe, tensors: Sequence[Tensor], overrides: Overrides
) -> None:
    inputs = traced.model.graph.inputs
    shapes = [value.shape or () for value in inputs]
    frozen = [
        (i, a)
        for i, a in axes_of(tensors)
        if isinstance(shapes[i][a], int) and (i, a) not in overrides.fixed
    ]

    def explain(axis: Axis) -> str:
        i, a = axis
        kinds = [k for k, size in recurrent_axes(traced.model) if size == shapes[i][a]]
        kind = overrides.dynamic.get(axis) or ("batch" if kinds[:1] == ["batch"] else "time")
        where = traced.culprits.get(axis)
        return (
            f"{kind} became fixed at {shapes[i][a]} (axis {a} of {inputs[i].name!r}), because the "
            f"model uses that size as a Python number{f' at {where}' if where else ''}. len(x), "
            "tolist() and a Python loop over a cell all do that. Use x.size(0), tensors and layers "
            "that take the whole sequence, or export one step and pass the state along."
        )

    for axis in frozen:
        if axis in overrides.dynamic:
            raise ValueError(f"dynamic_shapes cannot be met: {explain(axis)}")
    asked = {tensors[i].shape[a] for i, a in overrides.fixed}
    for axis in probe.resizable(tensors, [(i, a) for i, a in frozen if shapes[i][a] not in asked]):
        warnings.warn(explain(axis), stacklevel=5)
