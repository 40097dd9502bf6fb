"""Time trtrnn on the CPU, beside its peers and the machine's limits."""

import argparse
import dataclasses
import importlib
import json
import re
import warnings
from pathlib import Path

import torch

from tests.benchmarks import columns, dense, report, stress, timing
from trtrnn.native import core

SUITES = {"dense": dense, "columns": columns, "stress": stress}
DOCS = Path(__file__).parents[2] / "docs"


def publish(results):
    """Replaces the table that follows each marker."""
    text = (DOCS / "performance.md").read_text()
    tables = {
        "targets": report.targets_table(results),
        "results": report.table(report.COLUMNS, map(report.row, results)),
    }
    for name, table in tables.items():
        text = re.sub(rf"(?<=<!-- {name} -->\n)(\|.*\n)*", f"{table}\n", text)
    (DOCS / "performance.md").write_text(text)
    report.plot(results, DOCS / "performance.svg")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SUITES, action="append")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, default=Path("build/benchmark.json"))
    parser.add_argument("--publish", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if options.publish and options.only:
        parser.error("--publish needs a whole run")

    warnings.filterwarnings("ignore", "Running SRU on CPU")
    torch.manual_seed(0)
    machine = f"{timing.THREADS} threads, {core().cpu_level()}"
    torch.set_num_threads(timing.THREADS)
    importlib.import_module("sru")  # with the kernel that it compiles, which the tests skip
    print(f"{machine}, torch {torch.__version__}\n\n{report.table(report.COLUMNS, [])}")

    results = []
    for name in options.only or SUITES:
        for make in SUITES[name].CONTESTS:
            results.append(timing.run(make(), options.rounds))
            print(report.line(report.row(results[-1])), flush=True)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    seconds = list(map(dataclasses.asdict, results))
    options.json.write_text(json.dumps({"machine": machine, "seconds": seconds}))
    print(f"\n{report.targets_table(results)}")
    if options.publish:
        publish(results)


if __name__ == "__main__":
    main()
