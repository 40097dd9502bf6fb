"""Print the peak memory of one training step on the CPU, beside torch.nn's."""

import ctypes
import re
from pathlib import Path

import torch

from tests.benchmarks.dense import layers

SHAPE = (256, 32, 256)
M_MMAP_THRESHOLD = -3


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak(layer):
    x, d_y = torch.randn(SHAPE, requires_grad=True), torch.randn(SHAPE)
    layer(torch.randn(4, 2, SHAPE[2]))[0].sum().backward()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    layer(x)[0].backward(d_y)
    return megabytes("VmHWM") - before


def main():
    # So that freed tensors leave the resident set at once.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16 << 10)
    print(
        f"\n| Peak memory at {SHAPE} | trtrnn, MB | torch.nn, MB | Ratio |\n" + "| --- " * 4 + "|"
    )
    for name in ("LSTM", "GRU", "RNN"):
        ours, theirs = map(peak, layers(name, SHAPE[2]))
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
