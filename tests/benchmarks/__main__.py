"""Time trtrnn on the CPU, beside its peers and the machine's limits."""

import argparse
import dataclasses
import importlib
import json
import sys
import warnings
from pathlib import Path

import torch

from tests.benchmarks import (
    cells,
    columns,
    dense,
    published,
    report,
    rewriting,
    serving,
    stress,
    timing,
)
from tests.benchmarks.implementations import SITE
from tests.benchmarks.publishing import publish
from trtrnn.native import core

SUITES = {
    "serving": serving,
    "published": published,
    "rewriting": rewriting,
    "dense": dense,
    "columns": columns,
    "cells": cells,
    "stress": stress,
}
DOCS = Path(__file__).parents[2] / "docs"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SUITES, action="append")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, default=Path("build/benchmark.json"))
    parser.add_argument("--publish", metavar="CPU", help="put the results in docs/ under this name")
    options = parser.parse_args()

    warnings.filterwarnings("ignore", "Running SRU on CPU")
    torch.manual_seed(0)
    sys.path.append(str(SITE))
    machine = core().cpu_level()
    # Importing the package first lets it compile its CPU kernel, which the tests go without.
    importlib.import_module("sru")
    print(f"{machine}, torch {torch.__version__}\n\n{report.table(report.CPU_COLUMNS, [])}")

    results = []
    for name in options.only or SUITES:
        for make in SUITES[name].BENCHMARKS:
            results.append(timing.run(make(), options.rounds))
            print(report.line(report.cpu_row(results[-1])), flush=True)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    seconds = list(map(dataclasses.asdict, results))
    options.json.write_text(json.dumps({"machine": machine, "seconds": seconds}))
    if options.publish:
        publish(options.publish, results, DOCS)


if __name__ == "__main__":
    main()
