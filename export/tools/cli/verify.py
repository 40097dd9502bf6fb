"""The `trtrnn verify` command, which compares the outputs of two ways to run a model."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import onnx_ir as ir
import typer

from trtrnn.export.base.files import existing_file
from trtrnn.export.base.specs import UNNAMED, Arrays
from trtrnn.export.graph.queries import custom_nodes
from trtrnn.export.graph.storage import declared_dtypes, read_outline
from trtrnn.export.runtime.comparison import (
    TOLERANCE,
    TOLERANCE_IN_16_BITS,
    TOLERANCE_IN_TF32,
    error_of,
    sizes_text,
)
from trtrnn.export.runtime.loading import is_engine, load_for_comparing
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.sample_inputs import other_sizes
from trtrnn.export.runtime.tensorrt.record import read_record
from trtrnn.export.tools.cli.inputs import Blank, Given, as_type, completed, read_inputs
from trtrnn.export.tools.cli.options import (
    DeviceOption,
    InputOption,
    JsonFlag,
    ModelFile,
    PluginOption,
)
from trtrnn.export.tools.cli.output import MISMATCH, print_json, print_table, say

# These (time, batch) sizes cover one frame, odd sizes, and a run long enough for errors to add up.
_SIZES = ((1, 1), (7, 3), (200, 2))


class _Row(NamedTuple):
    inputs: str
    output: str
    error: float | None  # This is None if the outputs cannot be compared.
    ok: bool
    problem: str = ""


def verify(
    file: ModelFile,
    other: Annotated[Path | None, typer.Argument(help="A second file to compare it with.")] = None,
    inputs: InputOption = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="Relative to each output's largest value: 1e-3, or 1e-2 with an engine, "
            "or 3e-2 in 16 bits.",
        ),
    ] = None,
    device: DeviceOption = None,
    plugins: PluginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare the native kernels with the fallback, or one file with another, at several shapes.

    Exits with 1 if they differ.
    """
    given = read_inputs(inputs)
    files = [existing_file(path) for path in (file, other) if path]
    models = [read_outline(path) for path in files if not is_engine(path)]
    if other is None and not any(map(custom_nodes, models)):
        raise ValueError(
            f"{file} has no fallback functions. Name a second file to compare it with."
        )
    why = ""
    if tolerance is None:
        types = {kind for model in models for kind in declared_dtypes(model)}
        if types & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}:
            tolerance = TOLERANCE_IN_16_BITS
        elif len(models) < len(files):
            tolerance, why = TOLERANCE_IN_TF32, ", which allows for an engine's TF32 products"
        else:
            tolerance = TOLERANCE

    first, *others = (
        load_for_comparing(path, device=device, plugins=plugins or ()) for path in files
    )
    second = others[0] if others else load_for_comparing(file, native=False, device=device)
    fixed = _constants(files, first, second, given)
    rows = list(_compare(first, second, given, fixed, tolerance))
    ok = all(row.ok for row in rows)
    if as_json:
        print_json({"ok": ok, "tolerance": tolerance, "checks": [row._asdict() for row in rows]})
    else:
        print_table(
            ("inputs", "output", "error", ""),
            [
                (r.inputs, r.output, r.problem or f"{r.error:.1e}", "ok" if r.ok else "DIFFERS")
                for r in rows
            ],
        )
        pair = f"{file} and {other}" if other else "The native kernels and the fallback"
        say(f"{pair} {'agree within' if ok else 'differ by more than'} {tolerance:g}{why}.")
    if not ok:
        raise typer.Exit(MISMATCH)


def _constants(files: Sequence[Path], first: Runner, second: Runner, given: Given) -> Arrays:
    """Return the values of the inputs that one file takes and an engine has as constants."""
    records = (read_record(path) for path in files if is_engine(path))
    recorded = {k: v for r in records if r for k, v in r.get("constants", {}).items()}
    fixed = {}
    for spec in (*first.inputs, *second.inputs):
        if spec.name in recorded:
            value = given.get(spec.name, recorded[spec.name])
            if isinstance(value, str | Blank):  # The record omits a large constant's values.
                raise ValueError(
                    f"the engine was built with a constant {spec.name!r}. Give its values with "
                    f"--input {spec.name}=FILE.npy."
                )
            fixed[spec.name] = as_type(spec.name, np.asarray(value), spec.dtype)
    return fixed


def _compare(
    first: Runner, second: Runner, given: Given, fixed: Arrays, tolerance: float
) -> Iterator[_Row]:
    free = (
        [name for name in runner.input_names if name not in fixed] for runner in (first, second)
    )
    inputs = _pairs("inputs", *free)
    given = {name: value for name, value in given.items() if name not in fixed}
    outputs = _pairs("outputs", first.output_names, second.output_names)
    refusals = []
    cases = {sizes_text(case): case for case in _cases(first, second, given)}
    for sizes, case in cases.items():
        ours = _attempt(first, case, fixed)
        theirs = _attempt(second, {other: case[name] for name, other in inputs.items()}, fixed)
        if isinstance(ours, str) and isinstance(theirs, str):
            refusals.append(f"at {sizes}: {ours}")
        elif isinstance(ours, str):
            yield _Row(sizes, "", None, False, f"only the second runs: {ours}")
        elif isinstance(theirs, str):
            yield _Row(sizes, "", None, False, f"only the first runs: {theirs}")
        else:
            for name, other in outputs.items():
                if math.isfinite(error := error_of(ours[name], theirs[other])):
                    yield _Row(sizes, name, error, error <= tolerance)
                else:
                    shapes = ours[name].shape, theirs[other].shape
                    problem = (
                        "not finite" if len(set(shapes)) == 1 else "{} against {}".format(*shapes)
                    )
                    yield _Row(sizes, name, None, False, problem)
    if len(refusals) == len(cases):
        raise ValueError(f"neither runs {refusals[0]}\nGive inputs that it takes with --input.")
    for refusal in refusals:
        say(f"warning: neither runs {refusal}", stderr=True)


def _pairs(kind: str, first: Sequence[str], second: Sequence[str]) -> dict[str, str]:
    """Match the first file's names to the second's: by name if they agree, or else by position."""
    if len(first) != len(second):
        raise ValueError(f"the files must have the same {kind}, got {first} and {second}")
    return dict(zip(first, first if set(first) == set(second) else second, strict=True))


def _cases(first: Runner, second: Runner, given: Given) -> Iterator[Arrays]:
    """Yield the inputs to compare at: from the user's, from an engine's ranges, or random."""
    profiles = first.profiles or second.profiles
    if given:
        yield (example := completed(first, given, {}, time=7, batch=1))
        shapes = {
            spec.name: [0 if axis == UNNAMED else axis for axis in spec.shape or ()]
            for spec in first.inputs
        }
        if not profiles:  # Other sizes might be outside an engine's ranges.
            yield from (next(candidates) for candidates in other_sizes(example, shapes))
    elif profiles:
        for profile in profiles:
            for bound in range(3):
                blanks = {name: Blank(bounds[bound]) for name, bounds in profile.items()}
                yield completed(first, blanks, {}, time=1, batch=1)
    else:
        yield from (completed(first, {}, {}, time=time, batch=batch) for time, batch in _SIZES)


def _attempt(runner: Runner, inputs: Arrays, fixed: Arrays) -> Arrays | str:
    """Return the runner's outputs, or its error message."""
    try:
        return runner.run(inputs | {k: v for k, v in fixed.items() if k in runner.input_names})
    except (ValueError, TypeError, RuntimeError) as error:
        return str(error)
