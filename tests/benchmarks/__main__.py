"""Time trtrnn beside its peers, and print a Markdown table."""

import argparse
import statistics
import warnings

import torch

from tests.benchmarks import dense, qrnn, sru, timing
from tests.benchmarks.layers import THREADS
from trtrnn.native import core

SUITES = {"sru": sru, "qrnn": qrnn, "dense": dense}
COLUMNS = ["Work", "Shape", "trtrnn, ms", "Peer", "Peer, ms", "Speed-up (range)", "Target"]


def row(contest, result):
    ratio = statistics.median(result.ratios)
    target = ""
    if contest.target is not None:
        target = f"{contest.target:.3g}" + (", missed" if ratio < contest.target else "")
    return [
        contest.work,
        str(contest.shape),
        f"{result.ours * 1e3:.3f}",
        contest.peer_name,
        f"{result.peer * 1e3:.3f}",
        f"{ratio:.2f} ({result.ratios[0]:.2f} to {result.ratios[-1]:.2f})",
        target,
    ]


def show(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", choices=SUITES, action="append")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    warnings.filterwarnings("ignore", "Running SRU on CPU")
    torch.manual_seed(0)
    if options.device == "cuda":
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, float32\n")
    else:
        torch.set_num_threads(THREADS)
        print(f"{THREADS} threads, {core().cpu_level()}, torch {torch.__version__}, float32\n")
    show(COLUMNS)
    show(["---"] * len(COLUMNS))
    for name in options.only or SUITES:
        for make in SUITES[name].CONTESTS[options.device]:
            contest = make()
            show(row(contest, timing.run(contest, options.device, options.rounds)))


if __name__ == "__main__":
    main()
