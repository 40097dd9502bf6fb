"""Timing several contenders in turn, so that the machine's drift falls on all alike."""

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
TURN_SECONDS = 0.05


class Limit(NamedTuple):
    """The least that the work could take: `scale` times as long as `function`."""

    name: str
    function: Callable[[], object]
    scale: float = 1


@dataclass
class Contest:
    work: str
    shape: object
    ours: Callable[[], object]
    peers: dict[str, Callable[[], object]] = field(default_factory=dict)
    limit: Limit | None = None
    counts_host: bool = False
    """Whether a GPU's time includes the Python that launches the kernels."""


@dataclass
class Result:
    """Seconds, for each round."""

    work: str
    shape: object
    ours: list[float]
    peers: dict[str, list[float]]
    limit_name: str | None
    limit: list[float] | None

    def fastest_peer(self):
        return min(self.peers, key=lambda name: statistics.median(self.peers[name]), default=None)

    def speedups(self, peer):
        return [theirs / ours for ours, theirs in zip(self.ours, self.peers[peer], strict=True)]

    def over_limit(self):
        return [ours / least for ours, least in zip(self.ours, self.limit, strict=True)]


def turn_on_cpu(function):
    time.sleep(SETTLE_SECONDS)
    function()
    times, end = [], time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end:
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def turn_on_gpu(function, device, counts_host):
    """Time with L2 flushed. Unless the host counts, it launches while the flushes still run."""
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


def run(contest, rounds, gpu=None):
    on_gpu = partial(turn_on_gpu, device=gpu, counts_host=contest.counts_host)
    turn, limit = on_gpu if gpu else turn_on_cpu, contest.limit
    functions = [contest.ours, *contest.peers.values(), *([limit.function] if limit else [])]
    times = [list(map(turn, functions)) for _ in range(rounds)]
    ours, *others = map(list, zip(*times, strict=True))
    least = limit and [limit.scale * seconds for seconds in others.pop()]
    peers = dict(zip(contest.peers, others, strict=True))
    return Result(contest.work, contest.shape, ours, peers, limit and limit.name, least)
