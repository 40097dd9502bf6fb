"""Turning the user's ranges of sizes into TensorRT's optimization profiles.

TensorRT wants the min, opt and max shapes of every dynamic input. The user may give less: a range
for a named axis, such as "time", applies to all inputs that have that axis.
"""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trtrnn.export.base.specs import (
    UNNAMED,
    Bounds,
    Profile,
    Shape,
    TensorSpec,
    fits,
    is_dynamic,
    is_named,
    shape_text,
)
from trtrnn.export.graph.derived_axes import derived_sizes
from trtrnn.export.graph.input_axes import with_named_axes

# An axis's name maps to one size or to (min, opt, max) sizes, and an input's name to three shapes.
Ranges = Mapping[str, int | Sequence[int] | Sequence[Sequence[int]]]

# The (min, opt, max) sizes of each named axis, and where they came from, for error messages.
_Axes = dict[str, tuple[tuple[int, ...], str]]


class MissingRange(ValueError):
    """An axis has no range. `given` has the (min, opt, max) sizes of those that do."""

    def __init__(self, message: str, given: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__(message)
        self.given = given


def make_profiles(
    inputs: Sequence[TensorSpec],
    shapes: Ranges | Sequence[Ranges],
    constants: Mapping[str, tuple[int, ...]],
    recorded: Mapping[str, int],
) -> list[Profile]:
    """Return a profile for each dict in `shapes`, or none if no input has a dynamic axis.

    `constants` holds the shapes of the inputs that are built in as constants. Those fix the sizes
    of their named axes in the other inputs too. An axis that is still without a range is fixed at
    its size in `recorded`, or follows other axes if its name is an expression in them. An axis with
    no name goes by its input and its position, as in "x:0".
    """
    each = [shapes] if isinstance(shapes, Mapping) else shapes
    if not isinstance(each, list | tuple) or not all(isinstance(one, Mapping) for one in each):
        raise TypeError(
            f"shapes must be a dict by axis or input name, or a list of those, got {shapes!r}"
        )
    named = list(map(with_named_axes, inputs))
    profiles = (_profile(named, ranges, constants, recorded) for ranges in each or [{}])
    return list(filter(None, profiles))


def fixed_shapes(
    inputs: Sequence[TensorSpec], profiles: Sequence[Profile]
) -> dict[str, Shape | None]:
    """Return the inputs' shapes, with a number for each axis that has one size in all profiles."""
    shapes = {spec.name: spec.shape for spec in inputs}
    for name in profiles[0] if profiles else ():
        axes = zip(*(shape for profile in profiles for shape in profile[name]), strict=True)
        shapes[name] = tuple(
            sizes[0] if len(set(sizes)) == 1 else axis
            for axis, sizes in zip(shapes[name] or itertools.repeat(UNNAMED), axes, strict=False)
        )
    return shapes


def fixed_axes(inputs: Sequence[TensorSpec], shapes: Mapping[str, Shape | None]) -> dict[str, int]:
    """Return the size of each named axis that is a number in the result of `fixed_shapes`."""
    return {
        axis: size
        for spec in inputs
        for axis, size in zip(spec.shape or (), shapes[spec.name] or (), strict=False)
        if is_named(axis) and isinstance(size, int)
    }


def _profile(
    inputs: Sequence[TensorSpec],
    ranges: Ranges,
    constants: Mapping[str, tuple[int, ...]],
    recorded: Mapping[str, int],
) -> Profile:
    specs = {spec.name: spec for spec in inputs}
    names = list(dict.fromkeys(a for spec in inputs for a in spec.shape or () if is_named(a)))
    axes: _Axes = {}
    given: dict[str, Bounds] = {}
    for name, shape in constants.items():
        for axis, size in zip(specs[name].shape or (), shape, strict=False):
            if is_named(axis):
                _set_range(axes, axis, (size,) * 3, f"the constant {name!r}")
    for key, value in ranges.items():
        if key in names and not (key in specs and _holds_shapes(value)):
            _set_range(axes, key, _sizes(key, value), repr(key))
        elif key in constants:
            raise ValueError(f"input {key!r} has both a constant and a range. Give only one.")
        elif key in specs:
            given[key] = bounds = _bounds(specs[key], value)
            for axis, sizes in zip(specs[key].shape or (), zip(*bounds, strict=True), strict=False):
                if is_named(axis):
                    _set_range(axes, axis, sizes, repr(key))
        else:
            raise ValueError(
                f"a range must be for one of the axes {names} or the inputs {list(specs)}, "
                f"got {key!r}"
            )
    for axis in recorded.keys() - axes.keys():
        _set_range(axes, axis, _sizes(axis, recorded[axis]), "the file")
    missing = [axis for axis in names if axis not in axes]
    derived = [derived_sizes(missing, {a: axes[a][0][i] for a in axes}) for i in range(3)]
    for axis in missing:
        if all(axis in each for each in derived):
            _set_range(axes, axis, _sizes(axis, [each[axis] for each in derived]), "its name")
    return {
        spec.name: given.get(spec.name) or _bounds_from_axes(spec, axes)
        for spec in inputs
        if spec.name not in constants
        if (spec.name in given if spec.shape is None else is_dynamic(spec.shape))
    }


def _holds_shapes(value: Any) -> bool:
    return isinstance(value, Iterable) and any(isinstance(item, Iterable) for item in value)


def _set_range(axes: _Axes, axis: str, sizes: tuple[int, ...], origin: str) -> None:
    """Record the range of a named axis, which must agree with any that it already has."""
    expected, other = axes.setdefault(axis, (sizes, origin))
    if sizes != expected:
        raise ValueError(
            f"{origin} must give axis {axis!r} the range {expected}, as {other} does, got {sizes}"
        )


def _sizes(axis: str, given: Any) -> tuple[int, ...]:
    try:
        low, opt, high = map(operator.index, given if isinstance(given, Sequence) else [given] * 3)
    except (TypeError, ValueError):
        raise ValueError(
            f"the range of axis {axis!r} must be one size or three (min, opt, max), got {given!r}"
        ) from None
    _check_order(f"axis {axis!r}", [(low, opt, high)], (low, opt, high))
    return low, opt, high


def _bounds(spec: TensorSpec, given: Any) -> Bounds:
    what = f"input {spec.name!r}"
    if spec.shape is not None and len(spec.shape) == 1 and not _holds_shapes(given):
        given = [(size,) for size in _sizes(spec.name, given)]  # A vector's shape is one size.
    try:
        low, opt, high = (tuple(map(operator.index, shape)) for shape in given)
    except (TypeError, ValueError):
        raise ValueError(
            f"the range of {what} must be three shapes (min, opt, max), got {given!r}"
        ) from None
    declared = ["?"] * len(low) if spec.shape is None else spec.shape
    for shape in (low, opt, high):
        if not fits(shape, declared):
            raise ValueError(
                f"the range of {what} must hold shapes {shape_text(declared)}, got {shape}"
            )
    _check_order(what, list(zip(low, opt, high, strict=True)), (low, opt, high))
    return low, opt, high


def _check_order(what: str, sizes: Sequence[tuple[int, int, int]], shown: object) -> None:
    if not all(0 <= low <= opt <= high < 2**31 for low, opt, high in sizes):
        raise ValueError(
            f"the range of {what} must have 0 <= min <= opt <= max < 2**31, got {shown}"
        )


def _bounds_from_axes(spec: TensorSpec, axes: _Axes) -> Bounds:
    columns: list[tuple[int, ...]] = []
    for axis in spec.shape or ():
        if isinstance(axis, int):
            columns.append((axis,) * 3)
        elif axis in axes:
            columns.append(axes[axis][0])
        else:
            raise MissingRange(
                f"input {spec.name!r} has a dynamic axis {axis!r} with no range.",
                {name: sizes for name, (sizes, _) in axes.items()},
            )
    low, opt, high = zip(*columns, strict=True)
    return low, opt, high
