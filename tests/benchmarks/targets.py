"""The speeds that the project aims for."""

import re
import statistics
from typing import NamedTuple

from tests.benchmarks.dense import AT_THE_LIMIT, BATCH_OF_ONE, SMALL_BATCHES

ORT, TORCH = "the built-in op", "torch.nn"


class Target(NamedTuple):
    """A least speed-up over `peer`, or without one, a greatest multiple of the limit."""

    text: str
    works: str
    bound: float
    peer: str | None = None
    shapes: list | None = None
    on_average: bool = False

    def measured(self, results):
        """The geometric mean or the worst case, and whether it meets the bound."""
        ratios = [
            statistics.median(r.speedups(self.peer) if self.peer else r.over_limit())
            for r in results
            if re.fullmatch(self.works, r.work) and (not self.shapes or r.shape in self.shapes)
        ]
        if not ratios:
            return None
        worst = min(ratios) if self.peer else max(ratios)
        value = statistics.geometric_mean(ratios) if self.on_average else worst
        return value, value >= self.bound if self.peer else value <= self.bound


_GATED, _TRAINING = "(LSTM|GRU), inference", "(LSTM|GRU|RNN), training"
TARGETS = [
    Target("SRU and QRNN inference, over the input product", "(SRU|QRNN), inference", 1.25),
    Target("LSTM and GRU inference at batch 1", _GATED, 2, ORT, BATCH_OF_ONE, on_average=True),
    Target("The same at (2048, 4, 256) and (60, 32, 128)", _GATED, 1.4, ORT, SMALL_BATCHES),
    Target("The same at (128, 32, 512) and single frames", _GATED, 1, ORT, AT_THE_LIMIT),
    Target("Any rewritten file", "(LSTM|GRU|RNN), inference", 1 / 1.1, ORT),
    Target("LSTM, GRU and Elman training", _TRAINING, 2, TORCH, on_average=True),
    Target("LSTM, GRU and Elman training", _TRAINING, 1, TORCH),
    Target("An LSTM call in PyTorch at (1, 1, 32)", "LSTM, PyTorch without grad", 1, TORCH),
    Target("ForgetMult, over the bandwidth", "ForgetMult, .*", 1.5),
    Target("Tile backward", "Tile, backward", 1, "torch.tile"),
    Target("Tile backward, over the bandwidth", "Tile, backward", 1.5),
    Target("AVX2, over AVX-512", ".*AVX2 only", 2),
    Target("Ten times the length, over ten short runs", ".*ten times the length", 1.1),
]

_REPLAYED = r"(LSTM|GRU), one layer, \w+, graph, .*"
GPU_TARGETS = [
    Target("LSTM and GRU inference as CUDA graphs", _REPLAYED, 1, "cuDNN"),
    Target("LSTM and GRU inference as CUDA graphs", _REPLAYED, 2, "cuDNN", on_average=True),
    Target("The SRU kernel", "SRU kernel, forward, beside the package", 4, "sru"),
]
