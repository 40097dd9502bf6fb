"""Timing several contenders in turn, so that the machine's drift falls on all alike."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

# Thread pools spin for a while after their work, and would slow whoever comes next.
SETTLE_SECONDS = 0.05
TURN_SECONDS = 0.05


@dataclass
class Contest:
    work: str
    shape: object
    ours: Callable[[], object]
    peer_name: str
    peer: Callable[[], object]
    # The least speed-up over the peer that the project aims for.
    target: float | None = None


@dataclass
class Result:
    ours: float
    peer: float
    ratios: list[float]


def turn_on_cpu(function):
    time.sleep(SETTLE_SECONDS)
    function()
    times = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def turn_on_cuda(function):
    """Device time with L2 flushed. The flushes also keep the GPU busy while Python launches."""
    flush = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    function()
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(4):
            flush.zero_()
        start.record()
        function()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def run(contest, device, rounds):
    turn = turn_on_cuda if device == "cuda" else turn_on_cpu
    times = [(turn(contest.ours), turn(contest.peer)) for _ in range(rounds)]
    ours, peer = map(statistics.median, zip(*times, strict=True))
    return Result(ours, peer, sorted(theirs / mine for mine, theirs in times))
