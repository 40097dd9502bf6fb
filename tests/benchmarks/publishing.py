"""Writing results into docs/performance.json, and the page's table and plot from that file."""

import importlib.metadata
import json
import re
from statistics import geometric_mean, median

from tests.benchmarks import cells, published, report
from tests.benchmarks.implementations import BUILT_IN, ITS_INT8

PACKAGES = "torch", "onnxruntime", "openvino", "sru", "jax"

# These patterns match the text of a (time, batch, hidden) shape.
FRAME, SEQUENCE = r"\(1, 1,.*", r"\((\d\d\d+|60|77),.*"
BATCH_OF_ONE, BATCHES = r"\(256, 1,.*", r"\((\d\d\d+|60|77), (?!1,).*"
SMALL_FRAME, LARGE_FRAME = r"\(1, 1, (16|64|128)\)", r"\(1, 1, (256|640)\)"
SMALL_CELL, LARGE = r"\((32, 64|33, 1|1, 33),.*", r".*, (256|512|640)\)"

GATED, DENSE = "(LSTM|GRU)", "(LSTM|GRU|RNN)"
FASTEST = None

CELL_SHAPES = {str(shape): re.escape(str(shape)) for shape in cells.SHAPES}
TRAINED, SERVED, AS_A_STEP = (
    ".*, scan in training",
    ".*, scan in ONNX Runtime",
    "LSTMCell as a step",
)

# Each row of a table has a title, patterns for the work and the shape, the threads and the peer.
TABLES = {
    "inference": [
        ("LSTM and GRU, batch 1", f"{GATED}, inference", BATCH_OF_ONE, 1, BUILT_IN),
        ("the same on two threads", f"{GATED}, inference", BATCH_OF_ONE, 2, BUILT_IN),
        ("LSTM and GRU, batch 4 to 32", f"{GATED}, inference", BATCHES, 1, BUILT_IN),
        ("the same on two threads", f"{GATED}, inference", BATCHES, 2, BUILT_IN),
        ("Elman, sequences", "RNN, inference", SEQUENCE, 1, BUILT_IN),
        ("A frame, H = 16 to 128", f"{DENSE}, inference", SMALL_FRAME, 1, BUILT_IN),
        ("A frame, H = 256 and 640", f"{DENSE}, inference", LARGE_FRAME, 1, BUILT_IN),
        ("A frame on two threads", f"{DENSE}, inference", FRAME, 2, BUILT_IN),
        ("Small cells, H = 4 to 16", f"{GATED}, inference", SMALL_CELL, 1, BUILT_IN),
        ("All those on one thread", f"{DENSE}, inference", ".*", 1, "OpenVINO"),
        ("SRU and QRNN", "(SRU|QRNN), inference", SEQUENCE, 1, FASTEST),
    ],
    "quantized": [
        ("float16, batch 1, H ≥ 256", f"{GATED}, fp16", BATCH_OF_ONE, 1, BUILT_IN),
        ("float16, a frame, H ≥ 256", f"{GATED}, fp16", FRAME, 1, BUILT_IN),
        ("int8, batch 1", f"{GATED}, int8", BATCH_OF_ONE, 1, BUILT_IN),
        ("int8, a frame, H ≥ 256", f"{GATED}, int8", LARGE_FRAME, 1, BUILT_IN),
        ("int8 LSTM, batch 1", "LSTM, int8", BATCH_OF_ONE, 1, ITS_INT8),
        ("int8 LSTM, a frame", "LSTM, int8", FRAME, 1, ITS_INT8),
    ],
    "rewriting": [
        ("A masked Keras loop, batch 1", "masked .*", BATCH_OF_ONE, 1, published.ORIGINAL),
        ("the same at batch 16", "masked .*", BATCHES, 1, published.ORIGINAL),
        (
            "LSTM with peepholes or `clip`",
            "LSTM with (peepholes|clip)",
            ".*",
            1,
            published.ORIGINAL,
        ),
        ("LSTM and GRU with a hard sigmoid", ".* with a hard sigmoid", ".*", 1, published.ORIGINAL),
        ("`DynamicQuantizeLSTM`", "DynamicQuantizeLSTM", ".*", 1, published.ORIGINAL),
        ("8 unrolled steps, batch 1", "unrolled .*", r"\(8, 1,.*", 1, published.ORIGINAL),
        ("the same at batch 16", "unrolled .*", r"\(8, 16,.*", 1, published.ORIGINAL),
        ("One step, H = 16 and 64", "unrolled .*", FRAME, 1, published.ORIGINAL),
    ],
    "cells": [
        *((f"Training, {s}", TRAINED, p, 2, cells.LOOP) for s, p in CELL_SHAPES.items()),
        *(("Training, all", TRAINED, ".*", 2, peer) for peer in (cells.COMPILED, cells.JAX)),
        *((f"ONNX Runtime, {s}", SERVED, p, 1, cells.FALLBACK) for s, p in CELL_SHAPES.items()),
        ("`LSTMCell` as a step, training", f"{AS_A_STEP}, training", ".*", 2, cells.OWN_LSTM),
        ("the same in ONNX Runtime", f"{AS_A_STEP}, inference", ".*", 1, cells.OWN_LSTM),
    ],
    "training": [
        ("LSTM", "LSTM, training", SEQUENCE, 2, "torch.nn"),
        ("GRU and Elman", "(GRU|RNN), training", SEQUENCE, 2, "torch.nn"),
        ("LSTM, GRU and Elman, a frame", f"{DENSE}, training", FRAME, 2, "torch.nn"),
        ("SRU and QRNN", "(SRU|QRNN), training", SEQUENCE, 2, FASTEST),
    ],
}


def record(result):
    """Return a result's median time, and each ratio's median, least and largest value."""

    def spread(ratios):
        return [round(f(ratios), 2) for f in (median, min, max)]

    milliseconds = float(f"{1e3 * median(result.ours):.3g}")
    entry = {"work": result.work, "shape": str(result.shape), "threads": result.threads}
    entry |= {"ms": milliseconds, "speedup": {p: spread(result.speedups(p)) for p in result.peers}}
    if result.errors:
        entry["errors"] = {name: float(f"{error:.1e}") for name, error in result.errors.items()}
    if result.limit:
        entry |= {"limit": result.limit_name, "time_over_limit": spread(result.over_limit())}
    return entry


def speedup(entry, peer=FASTEST):
    return entry["speedup"][peer][0] if peer else min(entry["speedup"].values())[0]


def matching(machine, work, shape, threads):
    for entry in machine["results"]:
        is_wanted = re.fullmatch(work, entry["work"]) and re.fullmatch(shape, entry["shape"])
        if is_wanted and entry["threads"] == threads:
            yield entry


def summary_table(machines, rows, *, with_mean):
    """Return a table with a column for each machine that ran any of its rows."""

    def cell(machine, work, shape, threads, peer):
        entries = matching(machine, work, shape, threads)
        found = [speedup(entry, peer) for entry in entries if peer in (FASTEST, *entry["speedup"])]
        mean = f", mean {geometric_mean(found):.2f}" if found and with_mean else ""
        return f"{min(found):.2f} to {max(found):.2f}{mean}" if found else ""

    columns = {
        "Work": [row[0] for row in rows],
        "Peer": [row[-1] or "the fastest" for row in rows],
        **{name: [cell(machine, *row[1:]) for row in rows] for name, machine in machines.items()},
    }
    columns = {title: column for title, column in columns.items() if any(column)}
    return report.table(list(columns), zip(*columns.values(), strict=True))


def published_table(machine):
    def cell(name, threads, quantize):
        for entry in matching(machine, f"{name}, {quantize or 'fp32'}", ".*", threads):
            error = f", error {entry['errors']['trtrnn']:.0e}" if quantize else ""
            return f"{speedup(entry):.2f}{error}"
        return ""

    rows = [[name, *(cell(name, *v) for v in published.VARIANTS)] for name in published.MODELS]
    return report.table(["Model", "float32", "on two threads", "float16", "int8"], rows)


def plot(machines, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((10, 9), layout="constrained")
    for axes, mode in zip(figure.subplots(1, 2), ("inference", "training"), strict=True):
        for name, machine in machines.items():
            work, threads = f"(?!{AS_A_STEP}).*, {mode}", 1 + (mode == "training")
            if entries := list(matching(machine, work, ".*", threads)):
                labels = [f"{entry['work']} {entry['shape']}" for entry in entries]
                axes.scatter(list(map(speedup, entries)), labels, 18, label=name)
        axes.set(xscale="log", xlabel="speed-up over the fastest peer", title=mode.capitalize())
        axes.set_xticks([0.5, 1, 2, 5] if mode == "inference" else [0.5, 1, 2, 5, 10, 20, 50])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.tick_params(axis="y", labelsize=7)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(alpha=0.3)
        axes.margins(y=0.02)
        axes.invert_yaxis()
    axes.legend(loc="upper right", fontsize=8)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "trtrnn"}):
        figure.savefig(path, metadata={"Date": None})


def publish(cpu, results, docs):
    """Replace this CPU's results for the work that ran, and keep all others."""
    data, page = docs / "performance.json", docs / "performance.md"
    machines = json.loads(data.read_text())
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    works = {result.work for result in results}
    kept = [e for e in machines.get(cpu, {}).get("results", ()) if e["work"] not in works]
    machines[cpu] = {
        "versions": {name: installed.get(name) for name in PACKAGES},
        "results": [*kept, *map(record, results)],
    }
    # Each list of numbers goes on one line.
    text = re.sub(r"\[[\d.,\s]*\]", lambda m: str(json.loads(m[0])), json.dumps(machines, indent=1))
    data.write_text(text + "\n")

    tables = {
        name: summary_table(machines, rows, with_mean=name == "cells")
        for name, rows in TABLES.items()
    }
    tables["published"] = published_table(next(iter(machines.values())))
    text = page.read_text()
    for name, table in tables.items():
        text = re.sub(rf"(?<=<!-- {name} -->\n)(\|.*\n)*", f"{table}\n", text)
    page.write_text(text)
    plot(machines, docs / "performance.svg")
