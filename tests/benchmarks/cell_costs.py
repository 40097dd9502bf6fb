"""Print what a scan costs besides its kernels: the first call, each later call, and memory."""

import ctypes
import gc
import itertools
import multiprocessing
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import torch

from tests.benchmarks.cells import CELLS, SHAPES, loop
from tests.benchmarks.memory import M_MMAP_THRESHOLD, megabytes
from tests.benchmarks.report import table
from trtrnn.native import Plan
from trtrnn.ops import scan

STEPS, BATCH, HIDDEN = SHAPES[-1]
PROCESSES = 5
COLUMNS = [
    *("Cell", "First call, s", "Python, µs", "at a new size", "in training"),
    *(
        "Inference, MB beside the outputs",
        "at 100 times the length",
        "Training, over the loop's MB",
    ),
]


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def call(run, cell, steps=STEPS, batch=BATCH):
    x = torch.randn(steps, batch, cell.input_size, requires_grad=True)
    return partial(run, cell, cell.start(x), x)


def python_microseconds(cell, sizes):
    """Time calls whose kernel does nothing. Their outputs are allocated and never touched."""
    with mock.patch.object(Plan, "run", lambda *arguments: None):  # noqa: PT008
        return 1e6 * median(map(seconds, [call(scan, cell, *size) for size in sizes]))


def peak(function):
    function()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = megabytes("VmRSS")
    function()
    return megabytes("VmHWM") - before


def training(run, cell):
    forward, d_y = call(run, cell), torch.randn(STEPS, BATCH, HIDDEN)
    return lambda: forward()[1].backward(d_y)


def times(kind):
    cell, frames = kind(HIDDEN), [(1, 1)] * 1000
    first = seconds(training(scan, cell))
    with torch.no_grad():
        inference = python_microseconds(cell, frames)
        new_sizes = python_microseconds(cell, itertools.product(range(2, 40), range(1, 9)))
    return first, inference, new_sizes, python_microseconds(cell, frames)


def row(kind, pool):
    first, *later = map(median, zip(*pool.map(times, [kind] * PROCESSES, 1), strict=True))
    durations = f"{first:.1f}", *(f"{each:.0f}" for each in later)
    return [kind.__name__, *durations, *pool.apply(memory, [kind])]


def memory(kind):
    # This makes freed tensors leave the resident set at once.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16 << 10)
    cell, outputs = kind(HIDDEN), STEPS * BATCH * HIDDEN * 4 / 2**20
    with torch.no_grad():
        extra = [peak(call(scan, cell, n * STEPS)) - n * outputs for n in (1, 100)]
    ratio = peak(training(scan, cell)) / peak(training(loop, cell))
    return [*(f"{each:.1f}" for each in extra), f"{ratio:.2f}"]


def main():
    # Each measure has a new process, so that a first call includes all that is loaded on demand.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [row(kind, pool) for kind in CELLS]
    print("\n" + table(COLUMNS, rows))


if __name__ == "__main__":
    main()
