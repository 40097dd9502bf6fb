"""The `trtrnn verify` command, which compares the outputs of two ways to run a model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx_ir as ir
import typer

from trtrnn.export.base.files import existing_file
from trtrnn.export.base.specs import Arrays, Profile
from trtrnn.export.graph.input_hints import InputHints, guess_hints
from trtrnn.export.graph.queries import custom_nodes
from trtrnn.export.graph.storage import declared_dtypes, read_outline
from trtrnn.export.runtime.comparison import TOLERANCE, TOLERANCE_IN_TF32, default_tolerance
from trtrnn.export.runtime.coverage import Coverage
from trtrnn.export.runtime.loading import is_engine, load_for_comparing
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.tensorrt.record import read_record
from trtrnn.export.tools.cli.comparing import Comparison, Side, name_pairs
from trtrnn.export.tools.cli.inputs import (
    Blank,
    Given,
    as_type,
    hints_for,
    interpreted,
    read_inputs,
)
from trtrnn.export.tools.cli.options import (
    DeviceOption,
    InputOption,
    JsonFlag,
    ModelFile,
    PluginOption,
)
from trtrnn.export.tools.cli.output import MISMATCH, print_json, print_table, say
from trtrnn.export.tools.cli.trials import Trials


def verify(
    file: ModelFile,
    other: Annotated[Path | None, typer.Argument(help="A second file to compare it with.")] = None,
    inputs: InputOption = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="Relative to each output's largest value: 1e-3, or 1e-2 with an engine, "
            "3e-2 in 16 bits, or 1e-1 in int8.",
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
    models = {path: read_outline(path) for path in files if not is_engine(path)}
    if other is None and not any(map(custom_nodes, models.values())):
        raise ValueError(
            f"{file} has no fallback functions. Name a second file to compare it with."
        )
    why = ""
    if tolerance is None:
        types = {kind for model in models.values() for kind in declared_dtypes(model)}
        narrow = bool(types & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16})
        limits = (default_tolerance(model, has_16_bits=narrow) for model in models.values())
        tolerance = max(limits, default=TOLERANCE)
        if any(map(is_engine, files)) and tolerance < TOLERANCE_IN_TF32:
            tolerance, why = TOLERANCE_IN_TF32, ", which allows for an engine's TF32 products"

    runners = [load_for_comparing(path, device=device, plugins=plugins or ()) for path in files]
    if other is None:
        runners.append(load_for_comparing(file, native=False, device=device))
    constants = _constants(files, runners, given)
    sides = _sides(files, runners, constants, device)
    # An engine is made from an ONNX file, and a file with trtrnn's nodes from one without them.
    ranks = [bool(custom_nodes(models[path])) if path in models else 2 for path in files]
    main = ranks.index(min(ranks))
    reference = sides[1] if other is None else sides[main] if len(set(ranks)) > 1 else None

    hints = _hints(files, sides, main)
    given = {name: value for name, value in given.items() if name not in constants}
    given |= {spec.name: constants[spec.name] for spec in hints.specs if spec.name in constants}
    comparison = Comparison(sides, reference, tolerance)
    Trials(comparison, hints, interpreted(hints, given), _profiles(sides)).run()

    ok = all(check.ok for check in comparison.checks)
    coverages = {str(path): s.coverage for path, s in zip(files, sides, strict=False) if s.coverage}
    never_ran = {path: c.never_ran for path, c in coverages.items() if c.never_ran}
    unchecked = comparison.unchecked_outputs() if ok else {}
    if as_json:
        print_json(
            {
                "ok": ok,
                "complete": not (never_ran or unchecked),
                "never_ran": never_ran,
                "unchecked_outputs": unchecked,
                "tolerance": tolerance,
                "checks": [check._asdict() for check in comparison.checks],
                "skipped": [skip._asdict() for skip in comparison.skipped],
            }
        )
    else:
        print_table(
            ("inputs", "output", "error", ""),
            [
                (c.inputs, c.output, c.problem or f"{c.error:.1e}", "ok" if c.ok else "DIFFERS")
                for c in comparison.checks
            ],
        )
        for skip in comparison.skipped:
            say(f"Skipped {skip.inputs}: {skip.reason}")
        for path, parts in never_ran.items():
            failure = coverages[path].failure
            verb = (
                f"perhaps never ran, and cannot be watched ({failure})" if failure else "never ran"
            )
            say("\n  ".join([f"These parts of {path} {verb}:", *parts]))
        for name, reason in unchecked.items():
            say(f"The output {name!r} {reason}.")
        if ok and any(check.problem for check in comparison.checks):
            say("A few integers differ, as they may where two scores nearly tie.")
        pair = f"{file} and {other}" if other else "The native kernels and the fallback"
        if ok and (never_ran or unchecked):
            say(
                f"Not fully checked. What ran is within {tolerance:g}{why}. "
                "Give inputs that reach the rest with --input."
            )
        else:
            say(f"{pair} {'agree within' if ok else 'differ by more than'} {tolerance:g}{why}.")
    if not ok:
        raise typer.Exit(MISMATCH)


def _constants(files: Sequence[Path], runners: Sequence[Runner], given: Given) -> Arrays:
    """Return the values of the inputs that one file takes and an engine has as constants."""
    records = (read_record(path) for path in files if is_engine(path))
    recorded = {k: v for r in records if r for k, v in r.get("constants", {}).items()}
    specs = [spec for runner in runners for spec in runner.inputs if spec.name in recorded]
    own = interpreted(guess_hints(specs), {s.name: given[s.name] for s in specs if s.name in given})
    constants = {}
    for spec in specs:
        value = own.get(spec.name, recorded[spec.name])
        if isinstance(value, str | Blank):  # The record omits a large constant's values.
            raise ValueError(
                f"the engine was built with a constant {spec.name!r}. Give its values with "
                f"--input {spec.name}=FILE.npy."
            )
        constants[spec.name] = as_type(spec.name, np.asarray(value), spec.dtype)
    return constants


def _sides(
    files: Sequence[Path], runners: Sequence[Runner], constants: Arrays, device: str | None
) -> list[Side]:
    free = [[name for name in runner.input_names if name not in constants] for runner in runners]
    # The fallback takes the same branches as the kernels, and an engine cannot be watched.
    coverages = [None if is_engine(path) else Coverage(path, constants, device) for path in files]
    return [
        Side(runner, name_pairs("inputs", free[0], names), constants, coverage)
        for runner, names, coverage in zip(runners, free, [*coverages, None], strict=False)
    ]


def _hints(files: Sequence[Path], sides: Sequence[Side], main: int) -> InputHints:
    """Return what the files show about their inputs, under the first file's names for them."""
    hints = [
        hints_for(path, side.runner).renamed(side.names_in_first)
        for path, side in zip(files, sides, strict=False)
    ]
    return hints[main].joined(hints[main - 1])


def _profiles(sides: Sequence[Side]) -> list[Profile]:
    """Return the ranges of the first engine, under the first file's names for the inputs."""
    side = next((side for side in sides if side.runner.profiles), sides[0])
    return [
        {side.names_in_first[name]: bounds for name, bounds in profile.items()}
        for profile in side.runner.profiles
    ]
