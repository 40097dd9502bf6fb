"""Writing results into docs/performance.json, and the page's table and plot from that file."""

import importlib.metadata
import json
import re
from statistics import median

from tests.benchmarks import report
from tests.benchmarks.timing import THREADS

# These patterns match the text of a (time, batch, hidden) shape.
FRAME, SEQUENCE = r"\(1,.*", r"\(\d\d.*"
BATCH_OF_ONE, BATCHES = r"\(\d\d+, 1,.*", r"\(\d+, (?!1,).*"

# Each row of the page's table has a title, and patterns for the work and the shape of its results.
SUMMARY = [
    ("LSTM and GRU inference, batch 1", "(LSTM|GRU), inference", BATCH_OF_ONE),
    ("LSTM and GRU inference, batch 4 to 32", "(LSTM|GRU), inference", BATCHES),
    ("Elman inference", "RNN, inference", SEQUENCE),
    ("SRU and QRNN inference", "(SRU|QRNN), inference", SEQUENCE),
    ("LSTM, GRU and Elman inference, one frame", "(LSTM|GRU|RNN), inference", FRAME),
    ("LSTM training", "LSTM, training", SEQUENCE),
    ("GRU and Elman training", "(GRU|RNN), training", SEQUENCE),
    ("SRU and QRNN training", "(SRU|QRNN), training", SEQUENCE),
    ("GRU and Elman training, one frame", "(GRU|RNN), training", FRAME),
]


def record(result):
    """Return a result's median time, and its ratios with their range over the rounds."""

    def spread(ratios):
        return {f.__name__: round(f(ratios), 2) for f in (median, min, max)}

    milliseconds = float(f"{1e3 * median(result.ours):.3g}")
    entry = {"work": result.work, "shape": str(result.shape), "ms": milliseconds}
    if peer := result.fastest_peer():
        entry |= {"fastest_peer": peer, "speedup": spread(result.speedups(peer))}
    if result.limit:
        entry |= {"limit": result.limit_name, "time_over_limit": spread(result.over_limit())}
    return entry


def summary_table(machines):
    def speedups(machine, work, shape):
        found = [
            entry["speedup"]["median"]
            for entry in machine["results"]
            if re.fullmatch(work, entry["work"]) and re.fullmatch(shape, entry["shape"])
        ]
        return f"{min(found):.2f} to {max(found):.2f}" if found else ""

    rows = [
        [title, *(speedups(machine, work, shape) for machine in machines.values())]
        for title, work, shape in SUMMARY
    ]
    return report.table(["Speed-up over the fastest peer", *machines], rows)


def plot(machines, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((10, 6.5), layout="constrained")
    for axes, mode in zip(figure.subplots(1, 2), ("inference", "training"), strict=True):
        for name, machine in machines.items():
            entries = [entry for entry in machine["results"] if entry["work"].endswith(mode)]
            labels = [f"{entry['work']} {entry['shape']}" for entry in entries]
            axes.scatter([entry["speedup"]["median"] for entry in entries], labels, 18, label=name)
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
    """Replace the results of this CPU, and keep those of the others."""
    data, page = docs / "performance.json", docs / "performance.md"
    machines = json.loads(data.read_text())
    machines[cpu] = {
        "threads": THREADS,
        "versions": {p: importlib.metadata.version(p) for p in ("torch", "onnxruntime", "sru")},
        "results": list(map(record, results)),
    }
    data.write_text(json.dumps(machines, indent=1) + "\n")
    table = summary_table(machines)
    page.write_text(re.sub(r"(?<=<!-- summary -->\n)(\|.*\n)*", f"{table}\n", page.read_text()))
    plot(machines, docs / "performance.svg")
