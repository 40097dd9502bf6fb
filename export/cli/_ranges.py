"""Reading the ranges of `trtrnn build`, in its own spelling and in trtexec's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from trtrnn.export.cli._parse import parse_shape
from trtrnn.export.tensorrt._ranges import Ranges

_Shapes = dict[str, list[tuple[int, ...]]]


def parse_profiles(
    ranges: Sequence[str], low: Sequence[str], best: Sequence[str], high: Sequence[str]
) -> list[Ranges]:
    """A name's first range is for the first profile, and so on. A sole one is for all."""
    given: dict[str, list[Any]] = defaultdict(list)
    for name, value in (*map(_range, ranges), *_trtexec_ranges(low, best, high)):
        given[name].append(value)
    count = max(map(len, given.values()), default=1)
    for name, values in given.items():
        if len(values) not in (1, count):
            raise ValueError(
                f"{name!r} must have one range, or one for each of the {count} profiles, "
                f"got {len(values)}"
            )
    return [{name: v[i % len(v)] for name, v in given.items()} for i in range(count)]


def _range(text: str) -> tuple[str, Any]:
    name, _, value = text.rpartition("=")
    try:
        shapes = [parse_shape(part) for part in value.split(":")]
    except ValueError:
        shapes = []
    if not name or len(shapes) not in (1, 3):
        raise ValueError(
            "--shape must be AXIS=MIN:OPT:MAX as in time=1:128:1024, or one size as in batch=1, "
            f"or whole shapes as in x=1x1x80:128x8x80:1024x32x80, got {text!r}"
        )
    shapes *= 3 // len(shapes)
    return name, [shape[0] for shape in shapes] if {*map(len, shapes)} == {1} else shapes


def _trtexec_ranges(*flags: Sequence[str]) -> Iterator[tuple[str, Any]]:
    low, best, high = map(_trtexec_shapes, flags)
    for name in low | best | high:
        columns = [shapes.get(name, []) for shapes in (low, best, high)]
        if name not in low and name not in high:
            columns = [best[name]] * 3
        if len({*map(len, columns)}) > 1:
            raise ValueError(
                f"input {name!r} must be in --minShapes, --optShapes and --maxShapes equally "
                f"often, or in --optShapes alone, got it {tuple(map(len, columns))} times"
            )
        yield from ((name, bounds) for bounds in zip(*columns, strict=True))


def _trtexec_shapes(texts: Sequence[str]) -> _Shapes:
    shapes: _Shapes = {}
    for entry in (entry for text in texts for entry in text.split(",")):
        name, _, shape = entry.rpartition(":")
        if not name:
            raise ValueError(
                f"trtexec's shapes must be written as x:1x1x128,c0:2x1x256, got {entry!r}"
            )
        sizes = () if shape == "scalar" else parse_shape(shape)
        shapes.setdefault(name.strip(" '"), []).append(sizes)
    return shapes
