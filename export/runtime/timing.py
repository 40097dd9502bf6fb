"""Timing runs of one model, or of several in turns."""

import time
from collections.abc import Callable, Sequence

# Quartiles need a few runs, even if they take longer than was asked for.
_FEWEST_RUNS = 5

# More turns spread a drift in the machine's speed more evenly, but each begins with a wait.
_MOST_TURNS, _SHORTEST_TURN = 10, 0.02

# The process is idle if it hardly computes during one pause. The wait ends after the second time.
_PAUSE, _LONGEST_WAIT = 0.01, 0.3

Run = Callable[[], object]


def milliseconds(run: Run, seconds: float) -> list[float]:
    """Return the time of each run, of as many as fit into `seconds`."""
    _warm_up(run)
    return _timed(run, seconds, _FEWEST_RUNS)


def in_turns(runs: Sequence[Run], seconds: float) -> list[list[list[float]]]:
    """Time each function for `seconds` in all. Return its milliseconds, by turn and by run."""
    for run in runs:
        _warm_up(run)
    count = max(_FEWEST_RUNS, min(_MOST_TURNS, int(seconds / _SHORTEST_TURN)))
    turns: list[list[list[float]]] = [[] for _ in runs]
    for turn in range(count):
        for run, own in list(zip(runs, turns, strict=True))[:: -1 if turn % 2 else 1]:
            _wait_until_idle()
            own.append(_timed(run, seconds / count, 1))
    return turns


def _warm_up(run: Run) -> None:
    for _ in range(2):  # The first runs allocate memory and pack the weights.
        run()


def _timed(run: Run, seconds: float, fewest: int) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < fewest:
        run()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def _wait_until_idle() -> None:
    """Wait for the last session's threads, which spin after a run and would slow the next."""
    deadline = time.perf_counter() + _LONGEST_WAIT
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - before < _PAUSE / 10:
            return
