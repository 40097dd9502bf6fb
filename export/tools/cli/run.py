"""The `trtrnn run` command."""

import zipfile
from typing import Annotated

import numpy as np
import typer

from trtrnn.export.base.files import output_file, replacing
from trtrnn.export.graph.storage import refuse_overwriting_weights
from trtrnn.export.runtime.loading import load
from trtrnn.export.runtime.size_search import USUAL_STEPS
from trtrnn.export.tools.cli.accepted_inputs import accepted_inputs
from trtrnn.export.tools.cli.inputs import completed, hints_for, input_options, read_inputs
from trtrnn.export.tools.cli.options import (
    DeviceOption,
    InputOption,
    JsonFlag,
    ModelFile,
    PluginOption,
    ThreadsOption,
)
from trtrnn.export.tools.cli.output import print_json, print_table, say


def run(
    file: ModelFile,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="PATH", help="The .npz file to write.")
    ],
    inputs: InputOption = None,
    native: Annotated[
        bool, typer.Option(help="Use trtrnn's kernels, or else the file's fallback functions.")
    ] = True,
    threads: ThreadsOption = None,
    device: DeviceOption = None,
    plugins: PluginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a model once, and save its outputs by name."""
    given = read_inputs(inputs)
    runner = load(file, native=native, threads=threads, device=device, plugins=plugins or ())
    if (path := output_file(output)).exists() and path.samefile(file):
        raise ValueError(f"--output would overwrite the model {file}")
    refuse_overwriting_weights(file, path)
    if given:
        arrays = completed(hints_for(file, runner), given, {}, time=USUAL_STEPS, batch=1)
    else:
        arrays = accepted_inputs(file, runner, {}, {})
    if missing := {name: array for name, array in arrays.items() if name not in given}:
        if given:  # Random values in place of a forgotten input would pass for a real result.
            raise ValueError(
                f"the inputs must be {list(arrays)}, got {list(given)}. For made-up values, add: "
                f"{input_options(missing)}"
            )
        say(f"warning: the inputs are made up, as by {input_options(missing)}", stderr=True)
    # np.savez cannot be used, as it would mistake an output named "file" for its own argument.
    with replacing(output) as target, zipfile.ZipFile(target, "w") as archive:
        results = runner.run(arrays)
        for name, array in results.items():
            if not isinstance(array, np.ndarray):
                raise TypeError(f"output {name!r} is no tensor, so a .npz file cannot hold it")
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                # The .npy format has no bfloat16.
                np.save(entry, array.astype(np.float32) if array.dtype.kind == "V" else array)
    rows = [(name, str(array.dtype), array.shape) for name, array in results.items()]
    if as_json:
        outputs = [dict(zip(("name", "type", "shape"), row, strict=True)) for row in rows]
        print_json({"file": output, "outputs": outputs})
    else:
        print_table(("output", "type", "shape"), rows)
        say(f"Wrote {output}.")
