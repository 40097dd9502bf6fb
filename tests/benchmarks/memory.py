"""Print the peak memory of one training step on the CPU, beside torch.nn's."""

import ctypes
import gc
import re
from pathlib import Path

import torch

from tests.benchmarks.dense import CELLS, layers
from tests.benchmarks.report import table

SHAPE, TENFOLD = (256, 32, 256), (2560, 32, 256)
M_MMAP_THRESHOLD = -3


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak(layer, shape=SHAPE):
    x, d_y = torch.randn(shape, requires_grad=True), torch.randn(shape)
    layer(torch.randn(4, 2, SHAPE[2]))[0].sum().backward()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = megabytes("VmRSS")
    layer(x)[0].backward(d_y)
    return megabytes("VmHWM") - before


def main():
    # This makes freed tensors leave the resident set at once.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16 << 10)
    rows = []
    for name in CELLS:
        ours, theirs, _ = layers(name, SHAPE)
        used = peak(ours)
        ratios = used / peak(theirs), peak(ours, TENFOLD) / used
        rows.append([name, f"{used:.0f}", *(f"{ratio:.2f}" for ratio in ratios)])
    print(
        "\n" + table([f"At {SHAPE}", "trtrnn, MB", "Over torch.nn", "Ten times the length"], rows)
    )


if __name__ == "__main__":
    main()
