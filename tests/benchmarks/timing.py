"""Timing several implementations alternately, so that the machine's drift affects all alike."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

THREADS = 2

# Thread pools spin for a while after their work, and would slow whoever comes next.
SETTLE_SECONDS = 0.06
# Each sample is the median of the calls that fit in this time.
SAMPLE_SECONDS = 0.05
# One thread needs no pause, so short calls alternate this many times as often, with samples that
# much shorter. The machine's drift then affects a ratio less.
FINER = 5


class Limit(NamedTuple):
    """A lower bound on the time of some work: `scale` times the time of `function`."""

    name: str
    function: Callable[[], object]
    scale: float = 1


@dataclass
class Benchmark:
    work: str
    shape: object
    ours: Callable[[], object]
    peers: dict[str, Callable[[], object]] = field(default_factory=dict)
    limit: Limit | None = None
    counts_host: bool = False
    """Whether a GPU's time includes the Python that launches the kernels."""
    threads: int = THREADS
    errors: dict[str, float] = field(default_factory=dict)
    """The error of each implementation that may round more than float32 does."""


@dataclass
class Result:
    """The times of one benchmark. Each list holds the seconds of each round."""

    work: str
    shape: object
    ours: list[float]
    peers: dict[str, list[float]]
    limit_name: str | None
    limit: list[float] | None
    threads: int = THREADS
    errors: dict[str, float] = field(default_factory=dict)

    def fastest_peer(self):
        return min(self.peers, key=lambda name: statistics.median(self.peers[name]), default=None)

    def speedups(self, peer):
        return [theirs / ours for ours, theirs in zip(self.ours, self.peers[peer], strict=True)]

    def over_limit(self):
        return [ours / least for ours, least in zip(self.ours, self.limit, strict=True)]


def time_on_cpu(function, pause=SETTLE_SECONDS, seconds=SAMPLE_SECONDS):
    time.sleep(pause)
    function()
    times, end = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < end:
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_on_gpu(function, device, counts_host):
    """Return the median device time of five calls, each with the L2 cache flushed.

    Unless `counts_host` is set, the host launches during the flushes, which hides its time.
    """
    size = 20 * torch.cuda.get_device_properties().L2_cache_size
    flush = torch.empty(size, dtype=torch.uint8, device=device)
    function()
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(4):
            flush.zero_()
        start.record()
        if counts_host:
            start.synchronize()
        function()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def run(benchmark, rounds, gpu=None):
    limit = benchmark.limit
    functions = [benchmark.ours, *benchmark.peers.values(), *([limit.function] if limit else [])]
    if gpu:
        sample = partial(time_on_gpu, device=gpu, counts_host=benchmark.counts_host)
    else:
        torch.set_num_threads(benchmark.threads)
        sample = time_on_cpu
        if benchmark.threads == 1:
            finer = FINER if time_on_cpu(benchmark.ours) < SAMPLE_SECONDS / 2 else 1
            sample = partial(time_on_cpu, pause=0, seconds=SAMPLE_SECONDS / finer)
            rounds *= finer
    times = [list(map(sample, functions)) for _ in range(rounds)]
    ours, *others = map(list, zip(*times, strict=True))
    least = limit and [limit.scale * seconds for seconds in others.pop()]
    peers = dict(zip(benchmark.peers, others, strict=True))
    measured = ours, peers, limit and limit.name, least
    return Result(benchmark.work, benchmark.shape, *measured, benchmark.threads, benchmark.errors)
