"""The `trtrnn run` command."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from trtrnn.export.base.files import output_file, replacing
from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.storage import refuse_overwriting_weights
from trtrnn.export.graph.stream_plan import StreamPlan
from trtrnn.export.runtime.loading import load
from trtrnn.export.runtime.runner import Runner, plan_stream, recorded_plan
from trtrnn.export.runtime.size_search import USUAL_STEPS
from trtrnn.export.tools.cli.accepted_inputs import accepted_inputs
from trtrnn.export.tools.cli.chunks import ChunkedRun, given_state
from trtrnn.export.tools.cli.inputs import Given, completed, hints_for, input_options, read_inputs
from trtrnn.export.tools.cli.options import (
    DeviceOption,
    InputOption,
    JsonFlag,
    ModelFile,
    PluginOption,
    ThreadsOption,
)
from trtrnn.export.tools.cli.output import print_json, print_table, say
from trtrnn.export.tools.cli.parsing import parse_states


def run(
    file: ModelFile,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="PATH", help="The .npz file to write.")
    ],
    inputs: InputOption = None,
    chunk: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Stream the inputs N steps at a time, and join the outputs along time.",
        ),
    ] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=OUTPUT",
            help="A state that --chunk carries. By default, states are those that the file "
            "records, or that its data flow and its names show.",
        ),
    ] = None,
    native: Annotated[
        bool, typer.Option(help="Use trtrnn's kernels, or else the file's fallback functions.")
    ] = True,
    threads: ThreadsOption = None,
    device: DeviceOption = None,
    plugins: PluginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a model once or as a stream, and save its outputs by name."""
    if state and chunk is None:
        raise ValueError("--state names what a stream carries. Give --chunk N too.")
    pairs = parse_states(state) if state else None
    given = read_inputs(inputs)
    runner = load(file, native=native, threads=threads, device=device, plugins=plugins or ())
    if (path := output_file(output)).exists() and path.samefile(file):
        raise ValueError(f"--output would overwrite the model {file}")
    refuse_overwriting_weights(file, path)
    plan = None if chunk is None else plan_stream(runner, pairs, "--state {}={}")
    arrays = _inputs(file, runner, given, plan or recorded_plan(runner), chunk)
    chunks = None
    if plan and chunk:
        chunks = ChunkedRun(file, runner, plan, hints_for(file, runner), arrays, chunk)
    # np.savez cannot be used, as it would mistake an output named "file" for its own argument.
    with replacing(output) as target, zipfile.ZipFile(target, "w") as archive:
        results = chunks.run() if chunks else runner.run(arrays)
        for name, array in results.items():
            if not isinstance(array, np.ndarray):
                raise TypeError(f"output {name!r} is no tensor, so a .npz file cannot hold it")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                # The .npy format has no bfloat16.
                np.save(entry, array.astype(np.float32) if array.dtype.kind == "V" else array)
    rows = [(name, str(array.dtype), array.shape) for name, array in results.items()]
    if as_json:
        outputs = [dict(zip(("name", "type", "shape"), row, strict=True)) for row in rows]
        print_json(
            {"file": output, "outputs": outputs} | ({"chunks": chunks.count} if chunks else {})
        )
    else:
        print_table(("output", "type", "shape"), rows)
        if plan and chunks:
            states = ", ".join(map("=".join, plan.states.items())) or "none"
            say(f"Chunks of {', '.join(chunks.streamed)}: {chunks.count}. States carried: {states}")
        say(f"Wrote {output}.")


def _inputs(
    file: Path, runner: Runner, given: Given, plan: StreamPlan | None, chunk: int | None
) -> Arrays:
    """Return the inputs of the run. A state that is not given has its first value.

    A stream makes that value itself, so with `chunk` such a state is left out.
    """
    states = [name for name in (plan.states if plan else ()) if name not in given]
    if given:
        hints = hints_for(file, runner)
        specs = [spec for spec in hints.specs if spec.name not in states]
        arrays = completed(replace(hints, specs=specs), given, {}, time=USUAL_STEPS, batch=1)
    else:
        arrays = {n: a for n, a in accepted_inputs(file, runner, {}, {}).items() if n not in states}
    if missing := {name: array for name, array in arrays.items() if name not in given}:
        if given:  # Random values in place of a forgotten input would pass for a real result.
            raise ValueError(
                f"the inputs must be {list(arrays)}, got {list(given)}. For made-up values, add: "
                f"{input_options(missing)}"
            )
        say(f"warning: the inputs are made up, as by {input_options(missing)}", stderr=True)
    return arrays | given_state(plan, arrays) if plan and chunk is None else arrays
