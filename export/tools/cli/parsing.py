"""Parsing the values of options: shapes, ranges, constants, sizes in bytes, GPUs and states."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtrnn.export.base.files import existing_file
from trtrnn.export.runtime.tensorrt.ranges import Ranges


def parse_shape(text: str) -> tuple[int, ...]:
    """Parse 35x8x128, 35,8,128, [35, 8, 128] or (35, 8, 128). Empty brackets mean a scalar."""
    inner = text.strip()
    if inner[:1] + inner[-1:] in ("[]", "()"):
        inner = inner[1:-1].strip().removesuffix(",")
        if not inner:
            return ()
    sizes = re.split(r"\s*[xX\N{MULTIPLICATION SIGN},]\s*", inner.strip())
    if not all(size.isascii() and size.isdigit() for size in sizes):
        raise ValueError(f"a shape must be written as 35x8x128 or 35,8,128, got {text!r}")
    return tuple(map(int, sizes))


def parse_profiles(
    ranges: Sequence[str], low: Sequence[str], opt: Sequence[str], high: Sequence[str]
) -> list[Ranges]:
    """Combine --shape, --minShapes, --optShapes and --maxShapes into one dict per profile.

    The first range given for a name goes to the first profile, the second to the second, and so on.
    A name with only one range has it in every profile.
    """
    given: dict[str, list[Any]] = defaultdict(list)
    for name, value in (*map(_parse_range, ranges), *_trtexec_ranges(low, opt, high)):
        given[name].append(value)
    count = max(map(len, given.values()), default=1)
    for name, values in given.items():
        if len(values) not in (1, count):
            raise ValueError(
                f"{name!r} must have one range, or one for each of the {count} profiles, "
                f"got {len(values)}"
            )
    return [{name: v[i % len(v)] for name, v in given.items()} for i in range(count)]


def _parse_range(text: str) -> tuple[str, Any]:
    """Parse one --shape into a name and its min, opt and max, which are sizes or whole shapes."""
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
    """Yield each input's name with its (min, opt, max) shapes, once for each profile."""
    low, opt, high = map(_trtexec_shapes, flags)
    for name in low | opt | high:
        columns = [shapes.get(name, []) for shapes in (low, opt, high)]
        if name not in low and name not in high:
            columns = [opt[name]] * 3
        if len({*map(len, columns)}) > 1:
            raise ValueError(
                f"input {name!r} must be in --minShapes, --optShapes and --maxShapes equally "
                f"often, or in --optShapes alone, got it {tuple(map(len, columns))} times"
            )
        yield from ((name, bounds) for bounds in zip(*columns, strict=True))


def _trtexec_shapes(texts: Sequence[str]) -> dict[str, list[tuple[int, ...]]]:
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for entry in (entry for text in texts for entry in text.split(",")):
        name, _, shape = entry.rpartition(":")
        if not name:
            raise ValueError(
                f"trtexec's shapes must be written as x:1x1x128,c0:2x1x256, got {entry!r}"
            )
        sizes = () if shape == "scalar" else parse_shape(shape)
        shapes.setdefault(name.strip(" '"), []).append(sizes)
    return shapes


def parse_constants(texts: Sequence[str]) -> dict[str, Any]:
    """Parse each NAME=VALUE, where the value is a number, a boolean, a list or a .npy file."""
    constants: dict[str, Any] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise ValueError(f"--constant must be NAME=VALUE, as in sr=16000, got {text!r}")
        if name in constants:
            raise ValueError(f"the constant {name!r} is given twice")
        constants[name] = (
            _read_npy(Path(value)) if value.endswith(".npy") else _parse_literal(name, value)
        )
    return constants


def _read_npy(path: Path) -> Any:
    with existing_file(path.expanduser()).open("rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(f"{path} is not a .npy file of numbers, or is cut short") from error


def _parse_literal(name: str, text: str) -> Any:
    try:
        items = json.loads(f"[{text.lower()}]", parse_float=_finite_float)
    except ValueError:
        raise ValueError(
            f"the constant {name!r} must be a number such as 16000 or 0.5, true or false, a list "
            f"such as [1, 2], or a .npy file, got {text!r}"
        ) from None
    return items[0] if len(items) == 1 else items


def _finite_float(text: str) -> float:
    """Parse a float, and refuse one such as 1e999, which Python would read as infinity."""
    if math.isinf(number := float(text)):
        raise ValueError(text)
    return number


def parse_bytes(text: str) -> int:
    """Parse a size such as 2G or 512MiB, in powers of 1024.

    The unit is required, because a bare number means MiB to trtexec and bytes to the Python API.
    """
    found = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:B|([KMGT])(?:I?B)?)", text.upper())
    if not found:
        raise ValueError(f"--workspace must be a size with a unit, as in 2G or 512M, got {text!r}")
    return int(float(found[1]) * 1024 ** "BKMGT".index(found[2] or "B"))


def parse_capability(text: str) -> str:
    """Return "8.9" for any of 8.9, 89, sm89 and sm_89."""
    return re.sub(r"^(?:sm_?)?([0-9]+)([0-9])$", r"\1.\2", text.strip().lower())


def parse_states(texts: Sequence[str]) -> dict[str, str]:
    """Parse each INPUT=OUTPUT into a dict from the input's name to the output's."""
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, output = map(str.strip, text.partition("="))
        if not name or not output or name in pairs:
            raise ValueError(f"--state must be as in h=next_h, once for each input, got {text!r}")
        pairs[name] = output
    return pairs
