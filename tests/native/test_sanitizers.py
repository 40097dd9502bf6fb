"""The core and its kernels are clean under AddressSanitizer and UBSan."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.simt.build import built
from trtrnn.native import core

ROOT = Path(__file__).parents[2]


def fuzz(*arguments, program="fuzz"):
    command = [built(program), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def events(result):
    assert result.returncode == 0, result.stderr
    return {line.split(maxsplit=1)[1] for line in result.stdout.splitlines()}


def test_spoiled_fields_attributes_and_descriptors_are_refused_or_planned():
    refusals = {f"refused the {what}" for what in ("fields", "attributes", "descriptors")}
    accepted = {"accepted the fields", "accepted a long list", "planned"}
    assert events(fuzz("plan", 0, 15_000)) == refusals | accepted


def test_whatever_is_planned_runs_within_its_bounds():
    assert events(fuzz("run", 0, 800)) >= {f"ran {name}" for name in core().ops}


def test_valid_and_mutated_programs_are_refused_or_run_within_their_bounds():
    reached = events(fuzz("programs", 0, 600))
    assert reached >= {"refused the attributes", "ran CellLayer in int8"}
    assert reached >= {"ran CellRecurrence", "ran CellLayer", "ran CellSequences"}
    assert reached >= {f"launched program_{kernel}" for kernel in ("columns", "rows", "product")}


def test_defaults_and_long_lists_are_refused_or_run_within_their_bounds():
    reached = events(fuzz("run", 0, 1000, program="fuzz_extra_op"))
    assert reached >= {"used a default", "accepted a long list", "ran AddPattern"}
    assert reached >= {"refused the fields", "refused the attributes"}


def test_the_fuzzer_finds_a_planted_write_out_of_bounds():
    result = fuzz("run", 0, 5000, program="fuzz_past_the_end")
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr
    assert "WRITE of size" in result.stderr
    assert re.search(r"To repeat: fuzz run \d+ 1", result.stderr)


# The sanitized build has no bfloat16 and always has an emulated GPU. The dense cells share their
# schedules, so the LSTM's padded cases stand for the others'.
SELECTION = """
    (test_core.py and not without_a_gpu and not cpu_level)
    or test_handle.py
    or (schedule_matches and not bfloat16 and not gru-padded and not elman-padded)
"""


def test_the_cores_tests_and_each_gpu_schedule_are_clean():
    built("libsanitized.so")
    runtimes = [
        subprocess.check_output(["c++", f"-print-file-name={file}"], text=True).strip()
        for file in ("libasan.so", "libstdc++.so")
    ]
    # Python itself leaks. The fuzzer, which has no Python, looks for leaks.
    environment = os.environ | {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "pytest", "-qxs", "-p", "tests.simt.sanitized"]
    command += ["tests/native/test_core.py", "tests/native/test_handle.py", "tests/simt"]
    command += ["-k", " ".join(SELECTION.split())]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "libsanitized.so" in result.stdout
