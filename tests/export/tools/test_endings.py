"""How a command ends at a signal, a full disk or a bad path, and what reaches the terminal."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.commands import refusal, trtrnn
from tests.support.engine import write_model
from tests.support.files import files_of_at_most
from tests.support.stock import StockModel
from trtrnn.export import load, rewrite
from trtrnn.export.base.files import staging
from trtrnn.export.base.text import shell_word

SIZES = ["--shape", "time=2", "--shape", "batch=2"]

# This sends a signal from within a native call that returns only after minutes.
SIGNAL_IN_A_NATIVE_CALL = """
import hashlib, os, signal, sys, threading
from trtrnn.__main__ import main
from trtrnn.export.runtime import rewriting

def stuck(model, **options):
    threading.Timer(0.05, os.kill, (os.getpid(), signal.{name})).start()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)

signal.signal(signal.SIGINT, signal.default_int_handler)
rewriting.rewrite_model, sys.argv = stuck, "trtrnn rewrite m.onnx -o a/b/new.onnx".split()
main()
"""

SIGNAL_IN_A_LIBRARY_CALL = """
import os, signal
from trtrnn.export import rewrite
from trtrnn.export.runtime import rewriting

for number in (signal.SIGTERM, signal.SIGHUP):
    signal.signal(number, signal.SIG_DFL)
    if not (child := os.fork()):
        rewriting.rewrite_model = lambda model, **options: signal.raise_signal(number)
        rewrite("m.onnx", "new.onnx")
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""

CTRL_C_DURING_AN_IMPORT = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def hook(event, details):
    if event == "import" and details[0] == "numpy":
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(hook)
runpy.run_module("trtrnn", run_name="__main__")
"""


@pytest.fixture(autouse=True)
def _beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    StockModel("GRU").save("m.onnx")


def python(script):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )


def files():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 143), ("SIGINT", 130)])
def test_a_signal_ends_a_long_native_call_and_leaves_nothing(name, code):
    result = python(SIGNAL_IN_A_NATIVE_CALL.format(name=name))
    assert (result.returncode, result.stderr, files()) == (code, "", ["m.onnx"])


def test_a_signal_still_kills_a_program_that_is_writing_and_leaves_nothing():
    result = python(SIGNAL_IN_A_LIBRARY_CALL)
    assert (result.stdout.split(), files()) == (["-15", "-1"], ["m.onnx"])


@pytest.mark.parametrize("handler", [signal.SIG_IGN, print])
def test_a_programs_own_handler_stays(handler):
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with staging("new") as staged:
            staged.touch()
            assert signal.getsignal(signal.SIGTERM) == handler
        assert signal.getsignal(signal.SIGTERM) == handler
    finally:
        signal.signal(signal.SIGTERM, before)


def test_ctrl_c_during_start_up_prints_nothing():
    result = python(CTRL_C_DURING_AN_IMPORT)
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "")


def test_the_threads_have_a_limit():
    assert "at most 1024, got 100000" in refusal("bench", "m.onnx", "--threads", "100000")
    with pytest.raises(ValueError, match="at most 1024, got 1025"):
        load("m.onnx", threads=1025)


@pytest.mark.parametrize(
    "command",
    [
        ["rewrite", "m.onnx", "-o"],
        ["run", "m.onnx", "-i", "X=2x1x4", "-o"],
        ["export", "torch.nn:Tanh", "-i", "x=2x1x4", "-o"],
        ["build", "m.onnx", *SIZES, "-o"],
        ["build", "m.onnx", *SIZES, "--timing-cache"],
    ],
    ids=" ".join,
)
def test_an_output_that_is_spelt_as_a_folder_is_refused(command):
    assert "missing/ is a folder's name" in refusal(*command, "missing/")
    assert files() == ["m.onnx"]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["rewrite", "m.onnx"], "new"),
        (["run", "m.onnx", "-i", "X=99x9x4"], "new"),
        (["build", "m.onnx", *SIZES], "new"),
        (["triton", "m.onnx"], "new/m/"),
    ],
    ids=lambda value: value[0],
)
def test_a_file_that_is_too_large_is_named(command, name):
    with files_of_at_most(300):
        line = refusal(*command, "-o", "new")
    assert line.startswith(f"error: cannot write {name}")
    assert "File too large. Raise the limit with ulimit -f" in line
    assert files() == ["m.onnx"]


def test_a_failure_keeps_an_empty_folder_that_was_there_before():
    Path("models").mkdir()
    with files_of_at_most(300):
        refusal("triton", "m.onnx", "-o", "models")
    assert list(Path("models").iterdir()) == []


def test_an_external_weight_that_does_not_fit_is_named():
    model = onnx.load("m.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(9999, "f"), "table"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("table", 1, [9999]))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights")
    with files_of_at_most(9999), pytest.raises(OSError, match="tensor 'table' to new") as info:
        rewrite("m.onnx", "new")
    assert info.value.errno in (errno.EFBIG, None)
    assert files() == ["m.onnx", "weights"]


@pytest.mark.parametrize("fails", [False, True], ids=["reports", "errors"])
def test_no_name_sends_an_escape_sequence_to_the_terminal(fails, capfd):
    last = "Reshape(n, to)" if fails else "Neg(n)"
    text = f"""g (float[time, 2, 2] x) => (float[time, 1, 2, 2] y)
        <float[1, 2, 2] w = {{1, 0, 0, 1}}, int64[2] to = {{7919, 3}}>
        {{ [first] n = RNN <hidden_size = 2> (x, w, w)\n [second] y = {last} }}"""
    model, escape = onnx.load(write_model("m.onnx", text)), "\x1b]0;title\x07\x9b2J"
    for node in model.graph.node:
        node.name += escape
        for names in (node.input, node.output):
            names[:] = [name + escape if name in "xny" else name for name in names]
    for port in (*model.graph.input, *model.graph.output):
        port.name += escape
        port.type.tensor_type.shape.dim[0].dim_param += escape
    onnx.save(model, "m.onnx")
    printed = trtrnn("rewrite", "m.onnx", "-o", "m.onnx").output
    printed += trtrnn("inspect", "m.onnx").output + trtrnn("build", "m.onnx", code=2).output
    for command in ("verify", "bench --seconds 0", "run -o out", f"build --shape time{escape}=3"):
        printed += trtrnn(*command.split(" "), "m.onnx", code=2 * fails).output
    printed += trtrnn("triton", "m.onnx", "-o", "models").output + "".join(capfd.readouterr())
    assert "\\x1b]0;title" in printed
    assert not set("\x1b\x07\x9b") & set(printed)


def test_the_shell_reads_a_quoted_word_as_it_was():
    words = ["time", "2*s0 + 1", "it's $HOME", "é\x1b[2J\n'\\n", "\u202eab"]
    script = f"printf '%s\\0' {' '.join(map(shell_word, words))}"
    assert script.isprintable()
    printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout
    assert printed.decode().split("\0")[:-1] == words
