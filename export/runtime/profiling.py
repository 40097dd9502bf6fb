"""Measuring where a run of an ONNX file spends its time, with ONNX Runtime's profiler."""

import collections
import dataclasses
import itertools
import json
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from trtrnn.export.base.specs import Arrays
from trtrnn.export.base.temporary import temporary_folder
from trtrnn.export.graph.module_paths import module_paths, path_in
from trtrnn.export.graph.recurrences import CONTRIB_LSTMS
from trtrnn.export.graph.stock import STOCK
from trtrnn.export.graph.storage import read_model
from trtrnn.export.runtime.onnxruntime import OnnxRunner
from trtrnn.native import core

_LOOPS = ("Loop", "Scan")

# These are the name of a whole run's event, and the ending of a node's.
_RUN, _NODE = "model_run", "_kernel_time"

# The first runs allocate memory and pack the weights.
_WARM_UP = 2

# More runs give steadier medians. Each event takes half a kilobyte, and a loop has one for each
# node at each step, so the second limit bounds the time and the memory.
_MOST_RUNS, _MOST_EVENTS = 50, 50_000

# The profiler adds a few microseconds to a node's time. Any more is the machine's noise.
_MOST_OVERHEAD = 10

# ONNX Runtime names most of the nodes that it fuses after an old node or value, so marks survive.
_MARK = re.compile(r"<node (\d+)>")


@dataclasses.dataclass(frozen=True)
class LayerTime:
    """The time that the nodes of one module take in a run."""

    layer: str
    """The module's path. Without one, it is a recurrence's name, or else the operator's."""
    operators: list[str]
    """The operators that ran, slowest first."""
    ms: float
    share: float
    recurrence_ms: float


@dataclasses.dataclass(frozen=True)
class TimeProfile:
    layers: list[LayerTime]
    """The slowest is first."""
    total_ms: float
    """The sum over the layers."""
    recurrence_ms: float
    recurrence_share: float


class _Event(NamedTuple):
    name: str
    operator: str
    start: int
    microseconds: int


class _Call(NamedTuple):
    """One execution of a node."""

    name: str
    operator: str
    microseconds: float
    inner: int
    """The number of executions in a loop's body."""
    least: float
    """The time that those took beyond the quickest one's, which is not the profiler's own."""


class _ProfilingRunner(OnnxRunner):
    def __init__(
        self, path: Path, edited: ir.Model | None, folder: Path, threads: int | None
    ) -> None:
        self._prefix = str(folder / "profile")
        super().__init__(path, native=True, threads=threads, edited=edited)

    def _open(self, model: str | bytes, options: Any) -> Any:
        options.enable_profiling, options.profile_file_prefix = True, self._prefix
        return super()._open(model, options)

    def events_of(self, inputs: Arrays, runs: int) -> list[_Event]:
        """Return the events of nodes and of whole runs, in the order in which they ended."""
        try:
            for _ in range(runs):
                self.run(inputs)
        finally:
            file = Path(self._session.end_profiling())
        # Each event has a line. With all their details, those of a long loop would take gigabytes.
        with file.open(errors="replace") as lines:
            events = (json.loads(line.rstrip(",\n")) for line in lines if line.startswith("{"))
            return [
                _Event(event["name"], event["args"].get("op_name", ""), event["ts"], event["dur"])
                for event in events
                if event["name"] == _RUN or event["name"].endswith(_NODE)
            ]


def profile(
    path: Path, inputs: Arrays, *, threads: int | None, run_ms: float, seconds: float
) -> TimeProfile:
    """Return the median time of each layer on the CPU, over runs that take about `seconds`.

    `run_ms` is the time of a run without the profiler, which shows what the profiler adds.
    """
    try:
        model = read_model(path)
    except ValueError:  # A file with maps or sparse weights runs, but cannot be edited.
        model = None
    labels = _marked(model) if model else []
    has_loops = not model or any(node.op_type in _LOOPS for node in model.graph.all_nodes())
    count = min(_MOST_RUNS, max(3, int(1e3 * seconds / run_ms)))

    def measured(warm_up: int, runs: int) -> list[tuple[float, list[_Call]]]:
        with temporary_folder() as folder:
            runner = _ProfilingRunner(path, model, folder, threads)
            found = list(_runs(runner.events_of(inputs, warm_up + runs)))
        if not found:
            raise ValueError(
                f"a run of {path} has more steps than ONNX Runtime's profiler can record. "
                "Give a shorter input with --shape."
            )
        return found[warm_up:]

    runs = measured(0, 1) if has_loops else []
    events = sum(1 + call.inner for _, calls in runs for call in calls) or len(labels) or 1
    if (affordable := _MOST_EVENTS // events) > 1 or not runs:
        runs = measured(_WARM_UP, max(1, min(count, affordable)))
    return _summary([_without_overhead(*run, 1e3 * run_ms) for run in runs], labels)


def _marked(model: ir.Model) -> list[tuple[str, str]]:
    """Put each node's number into its name and its outputs'. Return their modules and old names."""
    labels = []
    for index, (node, path) in enumerate(module_paths(model).items()):
        labels.append((path, node.name or ""))
        node.name = f"<node {index}>"
        for place, value in enumerate(node.outputs):
            if value.name and not (value.is_graph_output() and value.graph is model.graph):
                value.name = f"{node.name}{place}"
    return labels


def _runs(events: Sequence[_Event]) -> Iterator[tuple[float, list[_Call]]]:
    """Yield each run's time and calls. A loop is one call, and an If gives way to its nodes."""
    ended: list[tuple[int, int, _Call]] = []
    for name, operator, start, time in events:
        if name == _RUN:
            yield time, [call for _, _, call in ended]
            ended = []
            continue
        inside = []
        # Times are whole microseconds, so a node that ended as this one began is not inside it.
        while operator in ("If", "SequenceMap", *_LOOPS) and ended and _is_after(ended[-1], start):
            inside.append(ended.pop())
        if operator == "If" and inside:
            ended += reversed(inside)
        else:
            count = sum(1 + call.inner for _, _, call in inside)
            quickest = min((call.microseconds for _, _, call in inside), default=0)
            least = sum(c.least if c.inner else c.microseconds - quickest for _, _, c in inside)
            call = _Call(name.removesuffix(_NODE), operator, time, count, least)
            ended.append((start, start + time, call))


def _is_after(entry: tuple[int, int, _Call], moment: int) -> bool:
    start, end, _ = entry
    return start >= moment and end > moment


def _without_overhead(whole: float, calls: Sequence[_Call], plain: float) -> list[_Call]:
    """Take out the profiler's own time, which is the larger part of a small node's or a loop's.

    What the run took beyond a `plain` one is shared evenly among its events, and a loop holds the
    shares of those inside it. Then every call loses the same time, until they sum to `plain`.
    """
    each = max(whole - plain, 0) / max(sum(1 + call.inner for call in calls), 1)
    times = [max(call.microseconds - each * call.inner, call.least) for call in calls]
    longest_first = itertools.accumulate(sorted(times, reverse=True))
    cut = max([0, *((total - plain) / count for count, total in enumerate(longest_first, 1))])
    cut = min(cut, _MOST_OVERHEAD)
    return [
        call._replace(microseconds=max(time - cut, 0))
        for call, time in zip(calls, times, strict=True)
    ]


def _is_recurrence(operator: str) -> bool:
    ours = core().nodes.get(operator)
    # A node with one output is a Tile, which has no state.
    return len(ours.outputs) > 1 if ours else operator in (*STOCK, *CONTRIB_LSTMS, *_LOOPS)


def _layer_of(call: _Call, labels: Sequence[tuple[str, str]]) -> str:
    if mark := _MARK.search(call.name):
        path, name = labels[int(mark[1])]
    else:
        path, name = "" if labels else path_in(call.name), call.name
    return path or (_is_recurrence(call.operator) and name) or call.operator


def _summary(runs: Sequence[Sequence[_Call]], labels: Sequence[tuple[str, str]]) -> TimeProfile:
    samples: dict[tuple[str, str], list[float]] = collections.defaultdict(lambda: [0.0] * len(runs))
    for index, calls in enumerate(runs):
        for call in calls:
            samples[_layer_of(call, labels), call.operator][index] += call.microseconds / 1e3
    medians = {key: statistics.median(times) for key, times in samples.items()}
    times: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for layer, operator in sorted(medians, key=medians.__getitem__, reverse=True):
        times[layer][operator] = medians[layer, operator]
    total = sum(medians.values())
    layers = [
        LayerTime(
            layer,
            list(own),
            ms=sum(own.values()),
            share=sum(own.values()) / (total or 1),
            recurrence_ms=sum(ms for operator, ms in own.items() if _is_recurrence(operator)),
        )
        for layer, own in times.items()
    ]
    recurrent = sum(layer.recurrence_ms for layer in layers)
    layers.sort(key=lambda layer: -layer.ms)
    return TimeProfile(layers, total, recurrent, recurrent / (total or 1))
