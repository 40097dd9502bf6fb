"""Formatting the stages' records as the Markdown tables of docs/gpu.md."""

import json
import re
from collections import Counter

from tests.benchmarks import report, timing
from tests.gpu.stages import STAGES

START, END = "<!-- gpu-check -->", "<!-- end -->"


def read(folder):
    paths = (folder / f"{name}.json" for name in STAGES)
    return [json.loads(path.read_text()) for path in paths if path.exists()]


def stage_table(records):
    def row(record):
        counts = Counter(test["outcome"] for test in record["tests"])
        tests = ", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items()))
        return [
            record["stage"],
            record["machine"],
            record["outcome"],
            tests,
            str(record["seconds"]),
        ]

    return report.table(["Stage", "Ran on", "Outcome", "Tests", "Seconds"], map(row, records))


def markdown(records):
    tests = [test for record in records for test in record["tests"]]
    demos = [
        [d["cell"], f"{d['gpu_loss']:.3f}", f"{d['cpu_loss']:.3f}", f"{d['difference']:.1e}"]
        for test in tests
        if (d := test.get("demo"))
    ]
    results = [timing.Result(**test["timing"]) for test in tests if "timing" in test]
    tables = [stage_table(records)]
    if demos:
        columns = ["Cell", "Held-out loss", "On the CPU", "Plugin's difference from PyTorch"]
        tables.append(report.table(columns, demos))
    if results:
        tables.append(report.table(report.COLUMNS, map(report.row, results)))
    return "\n\n".join(tables)


def publish(records, page):
    if emulated := [record["stage"] for record in records if record["emulated"]]:
        raise SystemExit(
            f"{page.name} takes a GPU's results, and these are the emulator's: {emulated}"
        )
    text = f"{START}\n{markdown(records)}\n{END}"
    page.write_text(re.sub(f"(?s){START}.*?{END}", lambda _: text, page.read_text()))
