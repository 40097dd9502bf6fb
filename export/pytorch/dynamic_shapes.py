"""Reading the user's `dynamic_shapes`, and reporting the axes that tracing could not keep dynamic.

By default the exporter tries to keep every input axis dynamic. `dynamic_shapes={"x": {0: "time"}}`
overrides that for x: its axis 0 must be dynamic and is named "time", and its other axes are fixed.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.export import Dim

from trtrnn.export.pytorch.axis_names import recurrent_axes
from trtrnn.export.pytorch.axis_probing import Accepts, Axis, all_axes, wrongly_fixed_axes
from trtrnn.export.pytorch.example import Example
from trtrnn.export.pytorch.tracing import Traced


class Overrides(NamedTuple):
    """What the user asked for. An axis that is in neither field is left to the exporter."""

    dynamic: dict[Axis, str | None]
    """The axes that must be dynamic, each with its name if the user gave one."""
    fixed: set[Axis]


def read_overrides(dynamic_shapes: Any, example: Example, names: Sequence[str]) -> Overrides:
    """Read `dynamic_shapes`, which has an entry for each input that it overrides.

    An entry is found by the name that the input has in the file, from `names`. As in
    `torch.export`, it may also be under an argument's name or position, nested like that argument.
    """
    if isinstance(dynamic_shapes, tuple | list):
        dynamic_shapes = dict(zip(example.positional_names, dynamic_shapes, strict=False))
    if not isinstance(dynamic_shapes, Mapping | None):
        raise TypeError(f"dynamic_shapes must be a dict or a tuple, got {dynamic_shapes!r}")
    given = dynamic_shapes or {}
    arguments = {*example.positional_names, *(path[0] for path in example.paths)}
    for key in given.keys() - {*names, *arguments}:
        raise ValueError(f"the keys of dynamic_shapes must be among {list(names)}, got {key!r}")

    overrides = Overrides({}, set())
    inputs = zip(names, example.paths, example.tensors, strict=True)
    for i, (name, path, tensor) in enumerate(inputs):
        keys = (name,) if name in given else path
        if keys[0] not in given:
            continue
        try:
            requests = _requests_by_axis(given, keys, tensor.dim())
        except (LookupError, TypeError):
            raise ValueError(
                f"dynamic_shapes must give the {tensor.dim()} axes of {name!r} as in "
                f"{{0: 'time', 1: 'batch'}}, got {given[keys[0]]!r}"
            ) from None
        for dim, request in enumerate(requests):
            hint = getattr(request, "type", None)  # Only Dim.STATIC, AUTO and DYNAMIC have one.
            if request is None or isinstance(request, int) or hint == Dim.STATIC.type:
                overrides.fixed.add(Axis(i, dim))
            elif isinstance(request, str):
                overrides.dynamic[Axis(i, dim)] = request
            elif hint != Dim.AUTO.type:
                overrides.dynamic[Axis(i, dim)] = getattr(request, "__name__", None)
    return overrides


def _requests_by_axis(entry: Any, keys: Sequence[Any], rank: int) -> list[Any]:
    """Follow `keys` to one tensor's entry, and return it as a list with None for omitted axes."""
    for key in keys:
        entry = None if entry is None else entry[key]
    if not isinstance(entry, Mapping | tuple | list | None):
        raise TypeError
    requests = [None] * rank
    for dim, request in entry.items() if isinstance(entry, Mapping) else enumerate(entry or ()):
        requests[dim] = request
    return requests


def report_fixed_axes(
    traced: Traced, accepts: Accepts, tensors: Sequence[Tensor], overrides: Overrides
) -> None:
    """Report each axis that tracing on `tensors` fixed, though it should have been dynamic.

    That is an error if the user asked for the axis, and a warning if the model itself accepts
    another size there. Any other fixed axis is a true constant, such as the number of features.
    """
    shapes = [value.shape or () for value in traced.model.graph.inputs]
    fixed = {
        axis: size
        for axis in all_axes(tensors)
        if isinstance(size := shapes[axis.input][axis.dim], int) and axis not in overrides.fixed
    }
    for axis, size in fixed.items():
        if axis in overrides.dynamic:
            explanation = _explain(traced, axis, size, overrides.dynamic[axis])
            raise ValueError(f"dynamic_shapes cannot be met: {explanation}")
    # An axis that the user fixed also fixes the axes that are tied to it, which have its size.
    intended = {axis.size_in(tensors) for axis in overrides.fixed}
    unintended = [axis for axis, size in fixed.items() if size not in intended]
    for axis in wrongly_fixed_axes(accepts, tensors, unintended):
        warnings.warn(_explain(traced, axis, fixed[axis]), stacklevel=5)


def _explain(traced: Traced, axis: Axis, size: int, name: str | None = None) -> str:
    if not name:
        kinds = (kind for kind, n in recurrent_axes(traced.model) if n == size)
        name = next(kinds, "time")
    input_name, line = traced.model.graph.inputs[axis.input].name, traced.fixed_at.get(axis)
    return (
        f"{name} became fixed at {size} (axis {axis.dim} of {input_name!r}), because the "
        f"model uses that size as a Python number{f' at {line}' if line else ''}. len(x), "
        "tolist() and a Python loop over a cell all do that. Use x.size(0), tensors and layers "
        "that take the whole sequence, or export one step and pass the state along."
    )
