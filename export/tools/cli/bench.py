"""The `trtrnn bench` command, which times a model, or two in turns."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from trtrnn.export.base.files import existing_file
from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.queries import custom_nodes
from trtrnn.export.graph.storage import read_outline
from trtrnn.export.runtime import profiling
from trtrnn.export.runtime.loading import is_engine, load
from trtrnn.export.runtime.runner import Runner
from trtrnn.export.runtime.timing import in_turns, milliseconds
from trtrnn.export.tools.cli.accepted_inputs import accepted_inputs
from trtrnn.export.tools.cli.inputs import Given, input_words, read_inputs
from trtrnn.export.tools.cli.options import (
    DeviceOption,
    InputOption,
    JsonFlag,
    ModelFile,
    PluginOption,
    ThreadsOption,
)
from trtrnn.export.tools.cli.output import print_json, print_table, say
from trtrnn.export.tools.cli.shared_inputs import shared_inputs

# The text lists this many layers, and operators of each. The JSON has them all.
_MOST_LAYERS, _MOST_OPERATORS = 30, 3

_Report = dict[str, Any]


def bench(
    file: ModelFile,
    other: Annotated[
        Path | None, typer.Argument(help="A second file, to time in turns on the same inputs.")
    ] = None,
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
    with_profile: Annotated[
        bool,
        typer.Option("--profile", help="Add each layer's time, and the recurrences' share."),
    ] = False,
    threads: ThreadsOption = None,
    device: DeviceOption = None,
    plugins: PluginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Time a model on the native kernels and on its fallback functions, or compare two files."""
    given, sizes = read_inputs(inputs), _sizes(shapes or ())
    files = [existing_file(path) for path in (file, other) if path]
    if with_profile:
        _check_can_profile(files, device)
    is_mixed = len(set(map(is_engine, files))) > 1

    def opened(path: Path, route: str) -> Runner:
        # Of an engine and an ONNX file, each takes only the options that are meant for it.
        return load(
            path,
            native=route in ("native", "engine"),
            threads=None if is_mixed and route == "engine" else threads,
            device=device,
            plugins=() if is_mixed and route != "engine" else plugins or (),
        )

    feeds, report = (_compared if other else _by_route)(files, opened, given, sizes, seconds)
    for path, arrays, row in zip(files, feeds, report["routes"], strict=False):
        if with_profile:
            found = profiling.profile(
                path, arrays, threads=threads, run_ms=row["median_ms"], seconds=seconds
            )
            row["profile"] = dataclasses.asdict(found)
    if as_json:
        print_json({"inputs": {name: a.shape for name, a in feeds[0].items()}, **report})
    else:
        say(" ".join(input_words(feeds[0])))
        _print_report(report)


def _check_can_profile(files: Sequence[Path], device: str | None) -> None:
    for path in filter(is_engine, files):
        raise ValueError(
            f"--profile takes ONNX files, and {path} is an engine. Profile its ONNX file, or time "
            "the engine's layers with TensorRT's trtexec --dumpProfile."
        )
    if device not in (None, "cpu"):
        raise ValueError(
            f"--profile needs --device cpu, got {device!r}. On a GPU, ONNX Runtime would time only "
            "the launch of each node."
        )


def _routes(path: Path) -> list[str]:
    """Return the ways to run a file. The first is the one that `load` takes."""
    if is_engine(path):
        return ["engine"]
    return ["native", "fallback"] if custom_nodes(read_outline(path)) else ["stock"]


def _row(route: str, times: Sequence[float]) -> _Report:
    low, median, high = np.percentile(times, [25, 50, 75])
    return {"route": route, "median_ms": median, "quartiles_ms": [low, high], "runs": len(times)}


def _by_route(
    files: Sequence[Path],
    opened: Callable[[Path, str], Runner],
    given: Given,
    sizes: dict[str, int],
    seconds: float,
) -> tuple[list[Arrays], _Report]:
    [file] = files
    rows: list[_Report] = []
    for route in _routes(file):
        runner = opened(file, route)
        if not rows:
            arrays = accepted_inputs(file, runner, given, sizes)
        rows.append(_row(route, milliseconds(functools.partial(runner.run, arrays), seconds)))
        del runner  # Its idle threads spin, which would slow the next route.
    return [arrays], {"routes": rows}


def _compared(
    files: Sequence[Path],
    opened: Callable[[Path, str], Runner],
    given: Given,
    sizes: dict[str, int],
    seconds: float,
) -> tuple[list[Arrays], _Report]:
    routes = [_routes(path)[0] for path in files]
    runners = list(map(opened, files, routes))
    feeds = shared_inputs(files, runners, given, sizes)
    runs = [functools.partial(r.run, arrays) for r, arrays in zip(runners, feeds, strict=True)]
    turns = in_turns(runs, seconds)
    rows = [
        {"file": str(path), **_row(route, list(itertools.chain(*own)))}
        for path, route, own in zip(files, routes, turns, strict=True)
    ]
    ratios = [np.median(first) / np.median(second) for first, second in zip(*turns, strict=True)]
    low, median, high = np.percentile(ratios, [25, 50, 75])
    return feeds, {"routes": rows, "speedup": median, "speedup_quartiles": [low, high]}


def _print_report(report: _Report) -> None:
    rows = report["routes"]
    labels = [key for key in ("file", "route") if key in rows[0]]
    print_table(
        (*labels, "median ms", "quartiles", "runs"),
        [
            (
                *(row[key] for key in labels),
                f"{row['median_ms']:.4g}",
                "{:.4g} to {:.4g}".format(*row["quartiles_ms"]),
                row["runs"],
            )
            for row in rows
        ],
    )
    if "speedup" in report:
        say(_verdict(report))
    for row in rows:
        if "profile" in row:
            say(f"\nLayers of {row.get('file') or 'the ' + row['route'] + ' route'}:")
            _print_profile(row["profile"])


def _verdict(report: _Report) -> str:
    first, second = (row["file"] for row in report["routes"])
    speedup, (low, high) = report["speedup"], report["speedup_quartiles"]
    if low <= 1 <= high:
        return f"Neither is clearly faster: {second} has {low:.3g} to {high:.3g} times the speed."
    if speedup > 1:
        return f"{second} is {speedup:.3g} times as fast as {first} ({low:.3g} to {high:.3g})."
    spread = f"{1 / high:.3g} to {1 / low:.3g}"
    return f"{second} is slower: it takes {1 / speedup:.3g} times as long as {first} ({spread})."


def _print_profile(profile: Mapping[str, Any]) -> None:
    layers, rest = profile["layers"][:_MOST_LAYERS], profile["layers"][_MOST_LAYERS:]
    if rest:
        sums = {key: sum(layer[key] for layer in rest) for key in ("ms", "share")}
        layers.append({"layer": f"{len(rest)} more", "operators": [], **sums})

    def operators(names: Sequence[str]) -> str:
        return ", ".join([*names[:_MOST_OPERATORS], *["..."] * (len(names) > _MOST_OPERATORS)])

    print_table(
        ("layer", "ms", "share", "operators"),
        [
            (
                each["layer"],
                f"{each['ms']:.4f}",
                f"{each['share']:.1%}",
                operators(each["operators"]),
            )
            for each in layers
        ],
    )
    say(
        f"The recurrences take {profile['recurrence_share']:.1%} of the time: "
        f"{profile['recurrence_ms']:.4g} of {profile['total_ms']:.4g} ms."
    )


def _sizes(texts: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for text in texts:
        axis, _, size = map(str.strip, text.rpartition("="))
        if not axis or not size.isdecimal():
            raise ValueError(f"--shape must be as in time=256, got {text!r}")
        sizes[axis] = int(size)
    return sizes
