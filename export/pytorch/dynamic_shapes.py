"""Reading the user's `dynamic_shapes`.

By default the exporter tries to keep every free axis dynamic. `dynamic_shapes={"x": {0: "time"}}`
overrides that for x: its axis 0 must be dynamic and is named "time", and its other axes are fixed.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch.export import Dim

from trtrnn.export.pytorch.example import Example
from trtrnn.export.pytorch.free_axes import Axis


class Overrides(NamedTuple):
    """What the user asked for. An axis that is in neither field is left to the exporter."""

    dynamic: dict[Axis, str | None]
    """The axes that must be dynamic, each with its name if the user gave one."""
    fixed: set[Axis]
    bounds: dict[Axis, range]
    """The sizes at which the user will run an axis, and so the only ones to verify."""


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

    overrides = Overrides({}, set(), {})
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
            least, most = getattr(request, "min", None), getattr(request, "max", None)
            # A missing limit is None, or SymPy's infinity.
            overrides.bounds[Axis(i, dim)] = range(
                least or 0, most + 1 if isinstance(most, int) else sys.maxsize
            )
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
