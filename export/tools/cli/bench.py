"""The `trtrnn bench` command, which times a model."""

import time
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

from trtrnn.export.base.files import existing_file
from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.queries import custom_nodes
from trtrnn.export.graph.storage import read_outline
from trtrnn.export.runtime.loading import is_engine, load
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.tools.cli.accepted_inputs import accepted_inputs
from trtrnn.export.tools.cli.inputs import input_words, read_inputs
from trtrnn.export.tools.cli.options import (
    DeviceOption,
    InputOption,
    JsonFlag,
    ModelFile,
    PluginOption,
    ThreadsOption,
)
from trtrnn.export.tools.cli.output import print_json, print_table, say

_FEWEST_RUNS = 5  # Quartiles need a few runs, even if they take longer than --seconds.


def bench(
    file: ModelFile,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            help="An axis, as in time=256. By default time=128 and batch=1, or the nearest sizes "
            "that the model accepts.",
        ),
    ] = None,
    inputs: InputOption = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="How long to time each route.")
    ] = 2,
    threads: ThreadsOption = None,
    device: DeviceOption = None,
    plugins: PluginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Time a model: on the native kernels, and on its fallback functions."""
    given, sizes = read_inputs(inputs), _sizes(shapes or ())
    if is_engine(existing_file(file)):
        routes = {"engine": True}
    else:
        outline = read_outline(file)
        routes = {"native": True, "fallback": False} if custom_nodes(outline) else {"stock": False}

    rows: list[dict[str, Any]] = []
    for route, native in routes.items():
        runner = load(file, native=native, threads=threads, device=device, plugins=plugins or ())
        if not rows:
            arrays = accepted_inputs(file, runner, given, sizes)
        times = _milliseconds(runner, arrays, seconds)
        low, median, high = np.percentile(times, [25, 50, 75])
        rows.append(
            {"route": route, "median_ms": median, "quartiles_ms": [low, high], "runs": len(times)}
        )
        del runner  # Its idle threads spin, which would slow the next route.

    if as_json:
        print_json({"inputs": {name: a.shape for name, a in arrays.items()}, "routes": rows})
        return
    say(" ".join(input_words(arrays)))
    print_table(
        ("route", "median ms", "quartiles", "runs"),
        [
            (route, f"{median:.4g}", f"{low:.4g} to {high:.4g}", runs)
            for route, median, (low, high), runs in map(dict.values, rows)
        ],
    )


def _sizes(texts: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for text in texts:
        axis, _, size = map(str.strip, text.rpartition("="))
        if not axis or not size.isdecimal():
            raise ValueError(f"--shape must be as in time=256, got {text!r}")
        sizes[axis] = int(size)
    return sizes


def _milliseconds(runner: Runner, inputs: Arrays, seconds: float) -> list[float]:
    for _ in range(2):  # The first runs allocate memory and pack the weights.
        runner.run(inputs)
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < _FEWEST_RUNS:
        runner.run(inputs)
        times.append(1e3 * (time.perf_counter() - start))
    return times
