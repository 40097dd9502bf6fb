"""The stages of `make gpu-check`. Each is a run of pytest, in a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[2]


class Machine(NamedTuple):
    name: str
    emulated: bool
    stage_seconds: int


def this_machine():
    if not torch.cuda.is_available():
        # The emulator gets smaller problems, but more time, since it may have only two cores.
        return Machine("the emulator", True, 600)
    versions = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    return Machine(f"{torch.cuda.get_device_name()}, {versions}", False, 235)


class Stage(NamedTuple):
    tests: tuple[str, ...]
    workers: int
    test_seconds: int


def benchmarks(name, test_seconds=60):
    """Return a stage of benchmarks. It has one worker, so that nothing else uses the GPU."""
    return Stage((f"tests/gpu/test_speed.py::test_{name}",), 1, test_seconds)


STAGES = {
    "demo": Stage(("tests/gpu/test_demo.py",), 2, 180),
    "kernels": Stage(("tests/ops", "--ignore=tests/ops/test_properties.py"), 8, 45),
    "layers": Stage(("tests/nn",), 8, 120),
    "inference": benchmarks("inference"),
    "training": benchmarks("training"),
    "columns": benchmarks("columns"),
    "scan": Stage(("tests/gpu/test_scan.py", "tests/gpu/test_speed.py::test_scan"), 1, 60),
    # The `sru` package needs time to compile its kernels.
    "sru": benchmarks("sru", 180),
}


def run(name, stage, machine, folder, *options):
    """Run a stage, write its record to `folder`, and return it, even if a test hangs or crashes."""
    path = folder / f"{name}.json"
    folder.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    cores = len(os.sched_getaffinity(0))
    workers = min(stage.workers, cores)
    # A thread that waits for a GPU handles no signal. So a test that times out ends its whole
    # worker, and xdist starts another.
    limits = [
        f"--timeout={stage.test_seconds}",
        "--timeout-method=thread",
        "--max-worker-restart=1000",
    ]
    reports = folder / f"{name}.reports"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"-n{workers}", *limits]
    command += ["-p", "tests.gpu.reports", f"--reports={reports}", *stage.tests, *options]
    if machine.emulated:
        command.append("--emulate-gpu")
    environment = os.environ | {"OMP_NUM_THREADS": str(cores // workers)}

    start = time.monotonic()
    reports.write_text("")
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            outcome = "failed" if process.wait(machine.stage_seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    tests = list(map(json.loads, reports.read_text().splitlines()))
    if outcome == "passed" and all(test["outcome"] == "skipped" for test in tests):
        outcome = "skipped"
    record = {
        "stage": name,
        "machine": machine.name,
        "emulated": machine.emulated,
        "outcome": outcome,
        "seconds": round(time.monotonic() - start),
        "tests": tests,
    }
    reports.write_text(json.dumps(record, indent=1))
    reports.replace(path)
    return record
