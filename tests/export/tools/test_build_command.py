"""The `trtrnn build` command."""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.commands import in_new_process, refusal, report, trtrnn
from tests.support.engine import install_engine, write_model
from tests.support.gpu import Gpu
from trtrnn.export.tools.cli.parsing import parse_bytes

RANGES = ["--shape", "time=1:8:64", "--shape", "batch=1:2:4"]
DELAY_PLUGIN = Path(__file__).parents[3] / "samples" / "delay_plugin.py"


@pytest.fixture
def build(exported, tmp_path):
    return "build", exported.path, "-o", tmp_path / "sru.engine"


@pytest.mark.parametrize(
    "ranges",
    [
        RANGES,
        ["--shape", "x=1x1x5:8x2x5:64x4x5"],
        [
            "--minShapes=x:1x1x5,'c0':2x1x14",
            "--optShapes=x:8x2x5,c0:2x2x14",
            "--maxShapes=x:64x4x5",
            "--maxShapes=c0:2x4x14",
        ],
    ],
)
def test_each_spelling_gives_the_same_ranges(exported, build, ranges):
    [profile] = report(*build, *ranges)["profiles"]
    assert {
        n: list(map(tuple, bounds.values())) for n, bounds in profile.items()
    } == exported.shapes


@pytest.mark.parametrize(
    "ranges",
    [
        ["--shape", "time=1", "--shape", "batch=2", "--shape", "time=9"],
        ["--optShapes=x:1x2x5", "--optShapes=x:9x2x5"],
    ],
)
def test_a_name_that_comes_again_starts_another_profile(build, ranges):
    assert [profile["pad"] for profile in report(*build, *ranges)["profiles"]] == [
        dict.fromkeys(["min", "opt", "max"], size) for size in ([1, 2], [9, 2])
    ]


def test_the_summary_is_in_the_engine_and_read_with_no_gpu(exported, build):
    summary, engine = report(*build, *RANGES, "--compute-capability", "sm_89,120"), build[-1]
    nodes = [n.name for n in onnx.load(exported.path).graph.node if n.domain == "ai.trtrnn"]
    assert (summary["size"], summary["plugin_layers"]) == (engine.stat().st_size, nodes)
    assert summary["inputs"][2] == {"name": "pad", "dtype": "bool", "shape": ["time", "batch"]}
    assert "a GPU of compute capability 8.9 or 12.0" in summary["needs"]
    assert report("inspect", engine) == summary
    text = trtrnn(*build, *RANGES).stdout
    assert re.search(r"x +\(1, 1, 5\) +\(8, 2, 5\) +\(64, 4, 5\)", text)
    assert f"Plugin layers: {', '.join(nodes)}\nLoading it needs:" in text


def test_without_plugins_the_engine_needs_only_tensorrt(build):
    summary = report(*build, *RANGES, "--no-plugins")
    assert [len(summary[key]) for key in ("plugin_layers", "function_layers", "needs")] == [0, 2, 1]


def test_stock_nodes_are_rewritten_first_and_the_file_left_alone(tmp_path):
    weights = ", ".join(["0.1"] * 12)
    text = f"""g (float[time, batch, 2] x) => (float[time, 1, batch, 2] y)
        <float[1, 6, 2] w = {{{weights}}}> {{ y = GRU <hidden_size = 2> (x, w, w) }}"""
    before = (path := write_model(tmp_path / "stock.onnx", text)).read_bytes()
    [plugin] = report("build", path, *RANGES, "--rewrite")["plugins"]
    assert (plugin["name"], path.read_bytes()) == ("GruRecurrence", before)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["stock.engine", "stock.onnx"]


def test_a_terminal_gets_progress_bars(build):
    result = in_new_process(*build, *RANGES, "--json", env=os.environ | {"FORCE_COLOR": "1"})
    assert result.returncode == 0
    assert "\N{BOX DRAWINGS HEAVY HORIZONTAL}" in result.stderr
    assert result.stdout.startswith("{")


def test_the_other_commands_take_engines(exported, build, tmp_path, monkeypatch):
    trtrnn(*build, *RANGES)
    profile = {"time": (1, 8, 64), "batch": (1, 2, 4)}
    state = install_engine(monkeypatch, Gpu(monkeypatch), exported.path, [profile])
    np.savez(tmp_path / "inputs.npz", **exported.inputs(7, 3))
    for command in (
        ["run", build[-1], "-i", tmp_path / "inputs.npz", "-o", tmp_path / "outputs.npz"],
        ["bench", build[-1], "--seconds", "0"],
        ["verify", build[-1], exported.path],
    ):
        state.runs.clear()
        trtrnn(*command)
        assert state.runs


@pytest.mark.parametrize(
    ("text", "size"), [("2G", 2**31), ("512MiB", 2**29), ("1.5 kb", 1536), ("7B", 7)]
)
def test_a_workspace_is_in_binary_units(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (RANGES[2:], "input 'x' has a dynamic axis 'time' with no range. Add --shape time="),
        (["--shape", "time=9:8:64", *RANGES[2:]], "axis 'time' must have 0 <= min <= opt <= max"),
        (["--shape", "length=1:8:64"], "one of the axes ['time', 'batch'] or the inputs"),
        (["--shape", "time=1:64"], "--shape must be AXIS=MIN:OPT:MAX"),
        (["--shape", "time=-1:8:64"], "got 'time=-1:8:64'"),
        (["--shape", f"time={10**30}"], "max < 2**31"),
        ([*RANGES, *RANGES, *RANGES[:2]], "'batch' must have one range, or one for each of the 3"),
        (["--optShapes=y:1x1"], "or the inputs ['x', 'c0', 'pad'], got 'y'"),
        (["--optShapes=1x1x5"], "must be written as x:1x1x128"),
        (["--minShapes=x:1x1x5", "--optShapes=x:8x2x5"], "got it (1, 1, 0) times"),
        ([*RANGES, "--workspace", "2048"], "a size with a unit"),
        ([*RANGES, "--optimization-level", "6"], "from 0 to 5, got 6"),
        ([*RANGES, "--compute-capability", "9.0"], "must be among 7.5, 8.0, "),
        ([*RANGES, "--backend", "tvm"], "backend must be 'tensorrt' or 'rtx', got 'tvm'"),
        ([*RANGES, "--plugin", "mine.so"], "mine.so does not exist"),
        ([*RANGES, "--plugin", "no_such_module"], "no_such_module cannot be imported"),
        ([*RANGES, "--plugin", os.__file__], "must define get_creators(trt)"),
        ([*RANGES, "--plugin", onnx.onnx_cpp2py_export.__file__], "must export getCreators"),
        ([*RANGES, "--timing-cache", Path(__file__).parent], "is a folder"),
    ],
)
def test_bad_input_gets_one_line_and_the_old_engine_stays(build, tmp_path, options, message):
    build[-1].write_bytes(b"old")
    assert message in refusal(*build, *options)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_too_small_a_workspace_is_named(tmp_path):
    weights = ", ".join(["0"] * 256 * 64)
    text = f"""g (float[time, batch, 64] x) => (float[time, 1, batch, 64] y)
        <float[1, 256, 64] w = {{{weights}}}> {{ y = LSTM <hidden_size = 64> (x, w, w) }}"""
    path = write_model(tmp_path / "m.onnx", text)
    line = refusal("build", path, *RANGES, "--rewrite", "--workspace", "1K")
    assert "within a workspace of 1024 bytes. Allow more" in line


def test_an_engine_whose_plugin_is_not_registered_names_it(tmp_path):
    text = """g (float[time, batch, 2] x, float[2] fill) => (float[time, batch, 2] y) {
        y = Delay <steps = 2, plugin_namespace = "com.example"> (x, fill)
    }"""
    path, engine = write_model(tmp_path / "delay.onnx", text), tmp_path / "delay.engine"
    built = in_new_process("build", path, *RANGES, "--plugin", DELAY_PLUGIN, "--embed-plugins")
    assert "only a C++ library that exports getCreators can be embedded" in built.stderr
    assert in_new_process("build", path, *RANGES, "--plugin", DELAY_PLUGIN).returncode == 0

    result = in_new_process("bench", engine)
    assert (result.returncode, result.stderr) == (
        2,
        f"error: {engine} needs the plugin com.example::Delay, from delay_plugin.py, which is not "
        "registered. Give it with --plugin, or in Python with plugins=[...].\n",
    )
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = in_new_process("bench", engine, "--plugin", DELAY_PLUGIN, env=no_gpu)
    assert "needs an NVIDIA GPU" in result.stderr

    assert "from delay_plugin.py. Give it" in refusal("triton", engine, "-o", tmp_path)
    trtrnn("triton", engine, "-o", tmp_path, "--plugin", DELAY_PLUGIN)
    assert (tmp_path / "delay" / "delay_plugin.py").is_file()
