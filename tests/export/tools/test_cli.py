"""The commands export, rewrite, inspect, verify, run and bench."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch

from tests.support.commands import report, trtrnn
from tests.support.engine import write_model
from tests.support.exporting import assert_file_matches, declared_shapes
from tests.support.stock import StockModel
from trtrnn.export.pytorch.checkpoints import load_weights

MODEL = """
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        print("a chatty constructor")
        self.embed, self.lstm, self.head = nn.Embedding(9, 4), nn.LSTM(4, 4), nn.Linear(4, 9)
        self.head.weight = self.embed.weight

    def forward(self, tokens, hx=None):
        y, hx = self.lstm(self.embed(tokens), hx)
        return self.head(y), hx
"""


def assert_refused(message, *arguments):
    [line] = trtrnn(*arguments, code=2).stderr.replace("a chatty constructor\n", "").splitlines()
    assert line.startswith("error: ")
    assert message in line


@pytest.fixture(autouse=True)
def _in_an_awkward_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "mes modèles [1]").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def model():
    Path("user_model.py").write_text(MODEL)
    exec(MODEL, variables := {})
    yield variables["Model"]()
    sys.modules.pop("user_model", None)


@pytest.fixture
def stock():
    """Save a standard LSTM as stock.onnx, and its rewritten form as ours.ONNX."""
    stock = StockModel("LSTM", given=("B", "lens", "h0"))
    trtrnn("rewrite", stock.save("stock.onnx"), "-o", "ours.ONNX")
    return stock


def test_export_loads_weights_and_groups_a_state(model):
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, "model.pt")
    np.save("h.npy", np.asfortranarray(np.ones((1, 2, 4))))
    inputs = ["-i", "tokens=[5, 2]:int64", "-i", "hx.0=h.npy", "-i", "hx.1=1,2,4"]
    path = Path("new folder/é.onnx")
    result = trtrnn("export", "user_model:Model", "--weights", "model.pt", *inputs, "-o", path)
    assert "export with --standard" in result.stdout
    assert list(declared_shapes(path))[:3] == ["tokens", "hx_0", "hx_1"]
    example = torch.randint(9, (8, 3)), (torch.randn(1, 3, 4), torch.randn(1, 3, 4))
    assert_file_matches(path, model, [example])


def test_export_takes_a_file_and_its_options(model):
    options = ["--standard", "--output-name", "logits", "-o", "a.onnx"]
    found = report("export", "user_model.py:Model", "-i", "ids=5x2:int64", *options)
    assert found["inputs"] == [{"name": "ids", "dtype": "int64", "shape": ["time", "batch"]}]
    assert found["outputs"][0]["name"] == "logits"
    assert (found["custom_nodes"], found["stock_recurrent_nodes"]) == ([], {"LSTM": 1})


def test_safetensors_with_a_tied_weight_load(model):
    safetensors.torch.save_model(model, "weights.bin")
    load_weights(fresh := type(model)(), Path("weights.bin"))
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (torch.nn.Linear(2, 2), "holds Python objects"),
        ({"epoch": 3}, "must hold a state_dict, or one under 'state_dict', got the keys ['epoch']"),
        ({"head.bias": torch.zeros(9)}, 'Missing key(s) in state_dict: "embed.weight"'),
        (b"", "is not a checkpoint, or is cut short"),
        (b"\x10\0\0\0\0\0\0\0{cut", "is not a checkpoint, or is cut short"),
    ],
)
def test_bad_weights_are_named(model, saved, message):
    Path("w").write_bytes(saved) if isinstance(saved, bytes) else torch.save(saved, "w")
    arguments = ["--weights", "w", "-i", "tokens=5x2:int64", "-o", "a.onnx"]
    assert_refused(message, "export", "user_model:Model", *arguments)


@pytest.mark.parametrize(
    ("factory", "example", "message"),
    [
        ("user_model", "x=5x2", "named as in package.module:factory"),
        ("absent:Model", "x=5x2", "No module named 'absent'"),
        ("user_model:Absent", "x=5x2", "has no attribute 'Absent'"),
        ("builtins:dict", "x=5x2", "must give a torch.nn.Module, got dict"),
        ("user_model:Model", "tokens=5x2", "the model refuses the example"),
        ("user_model:Model", "tokens=5x2:long", "the type of 'tokens' must be one of"),
        ("user_model:Model", "tokens=5*2", "a shape must be written as 35x8x128"),
        ("user_model:Model", "hx.0=1x2x4", "forward takes ['tokens', 'hx'], got the inputs ['hx']"),
        ("user_model:Model", "5x2", "--input must be as in x=example.npy"),
    ],
)
def test_a_bad_export_is_named(model, factory, example, message):
    assert_refused(message, "export", factory, "-i", example, "-o", "a.onnx")


def test_rewrite_says_which_nodes_it_kept_and_why():
    StockModel("GRU", clip=-1.0).save("clip.onnx")
    assert "Kept rnn, since its clip" in trtrnn("rewrite", "clip.onnx", "-o", "a.onnx").stdout
    assert report("rewrite", "clip.onnx", "-o", "a.onnx")["kept"] == {"rnn": "its clip is -1.0"}


def test_inspect_shows_ports_axes_and_nodes(stock):
    found = report("inspect", "ours.ONNX")
    assert found["inputs"][0] == {"name": "X", "dtype": "float32", "shape": ["time", "batch", 4]}
    assert found["axes"] == ["time", "batch"]
    [node] = found["custom_nodes"]
    assert (node["op"], node["attributes"]["hidden_size"]) == ("LstmLayer", 5)
    assert "ai.trtrnn::LstmLayer" in trtrnn("inspect", "ours.ONNX").stdout
    assert "Stock recurrent nodes: 1 LSTM" in trtrnn("inspect", "stock.onnx").stdout


def test_verify_compares_at_several_shapes(stock):
    for files in (["ours.ONNX"], ["ours.ONNX", "stock.onnx"]):
        checks = report("verify", *files)["checks"]
        sizes = {check["inputs"].split()[0] for check in checks}
        assert sizes == {"X=1x1x4", "X=7x3x4", "X=200x2x4", "X=1000x2x4"}
        assert max(check["error"] for check in checks) < 1e-5
    np.savez("example.npz", **stock.inputs(6, 2))
    checks = report("verify", "ours.ONNX", "-i", "example.npz")["checks"]
    assert checks[0]["inputs"].startswith("X=6x2x4")
    assert {check["inputs"].split()[0] for check in checks} == {"X=6x2x4", *sizes}
    assert_refused("Name a second file", "verify", "stock.onnx")


def test_verify_exits_with_1_on_a_mismatch(stock):
    stock.weights["R"][0, 0, 0] += 0.1
    assert "DIFFERS" in trtrnn("verify", "ours.ONNX", stock.save("other.onnx"), code=1).stdout
    assert report("verify", "ours.ONNX", "other.onnx", "--tolerance", "0.5")["ok"]


def test_run_takes_arrays_as_numpy_makes_them(stock):
    inputs = stock.inputs(6, 3)
    np.save("x é.npy", np.asfortranarray(inputs["X"].astype(">f8")))
    np.savez("rest.npz", lens=inputs["lens"].astype(np.int64), h0=inputs["h0"])
    trtrnn("run", "ours.ONNX", "-i", "X=x é.npy", "-i", "rest.npz", "-o", "new/out.npz")
    expected = onnxruntime.InferenceSession("stock.onnx").run(None, inputs)
    with np.load("new/out.npz") as saved:
        assert list(saved) == ["Y", "Y_h", "Y_c"]
        for actual, wanted in zip(saved.values(), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": "6x3x4"}, "the inputs are ['X', 'lens', 'h0'], got 'x'"),
        ({"X": "6x3"}, "input 'X' must be (time, batch, 4), got (6, 3)"),
        ({"X": "6x3x4:int64"}, "input 'X' must be float32, got int64"),
        ({"lens": "half.npy"}, "input 'lens' must be int32, got float64 values"),
        ({"X": "absent.npy"}, "absent.npy does not exist"),
        ({"X": "stock.onnx"}, "stock.onnx is not a .npy or .npz file"),
    ],
)
def test_a_bad_input_is_named_and_the_old_output_kept(stock, change, message):
    np.save("half.npy", np.full(3, 0.5))
    Path("out.npz").write_bytes(b"old")
    inputs = {"X": "6x3x4", "lens": "3", "h0": "1x3x5"} | change
    arguments = [f"--input={name}={value}" for name, value in inputs.items()]
    assert_refused(message, "run", "ours.ONNX", *arguments, "-o", "out.npz")
    assert Path("out.npz").read_bytes() == b"old"


def test_bench_times_each_route_at_the_given_sizes(stock):
    found = report("bench", "ours.ONNX", "--shape", "time=9", "--seconds", "0")
    assert found["inputs"] == {"X": [9, 1, 4], "lens": [1], "h0": [1, 1, 5]}
    assert [(row["route"], row["runs"]) for row in found["routes"]] == [
        ("native", 5),
        ("fallback", 5),
    ]
    assert "stock" in trtrnn("bench", "stock.onnx", "--seconds", "0").stdout
    assert_refused("the dynamic axes are ['batch', 'time']", "bench", "ours.ONNX", "--shape", "t=9")


def from_a_newer_version(path):
    model = onnx.load("ours.ONNX", format="protobuf")
    next(opset for opset in model.opset_import if opset.domain == "ai.trtrnn").version = 2
    onnx.save(model, path)


def without_its_weights(path):
    StockModel("GRU").save(path, save_as_external_data=True, location="w", size_threshold=0)
    Path("w").unlink()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "does not exist"),
        (Path.mkdir, "is not a file"),
        (Path.touch, "is empty"),
        (lambda path: path.write_bytes(Path("ours.ONNX").read_bytes()[:999]), "cut short"),
        (lambda path: path.write_text("<html>Not found</html>"), "is not an ONNX file"),
        (without_its_weights, "keeps its weights in w, which is missing"),
        (from_a_newer_version, "version 2 of ai.trtrnn"),
    ],
)
def test_every_command_names_a_bad_file(stock, make, message):
    make(Path("bad.onnx"))
    before = Path("stock.onnx").read_bytes()
    for command in ("inspect", "verify", "bench", "run -o out.npz", "rewrite -o stock.onnx"):
        assert_refused(message, *command.split(), "bad.onnx")
    assert Path("stock.onnx").read_bytes() == before
    assert not Path("out.npz").exists()


def test_a_named_input_keeps_its_parameter_and_the_module_sees_no_arguments(monkeypatch):
    Path("two_inputs.py").write_text(
        "import argparse, torch\n"
        "argparse.ArgumentParser().parse_args()\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, src, tgt): return src - tgt\n"
    )
    monkeypatch.setattr(sys, "argv", ["trtrnn", "export"])
    trtrnn("export", "two_inputs:Model", "-i", "tgt=3x2", "-i", "source=3x2", "-o", "m.onnx")
    np.savez("in.npz", source=np.full((3, 2), 5), tgt=np.ones((3, 2)))
    trtrnn("run", "m.onnx", "-i", "in.npz", "-o", "out.npz")
    assert np.unique(*np.load("out.npz").values()) == [4]


@pytest.mark.parametrize(
    "command", [["rewrite"], ["run", "-i", "X=2x1x4"], ["build", "--shape", "time=2"]], ids=str
)
def test_no_output_overwrites_the_models_weights(command):
    StockModel("GRU").save("m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    before = Path("w").read_bytes()
    assert_refused("holds the weights of m.onnx", *command, "m.onnx", "-o", "w")
    assert Path("w").read_bytes() == before


def test_an_output_keeps_its_link_and_mode_and_must_be_a_file(stock):
    Path("private").touch(0o600)
    Path("link").symlink_to("private")
    trtrnn("rewrite", "stock.onnx", "-o", "link")
    assert Path("private").read_bytes() == Path("ours.ONNX").read_bytes()
    assert (Path("link").is_symlink(), Path("private").stat().st_mode & 0o777) == (True, 0o600)
    os.mkfifo("pipe")
    assert_refused("pipe is not a regular file", "rewrite", "stock.onnx", "-o", "pipe")


def test_an_empty_input_is_kept_from_a_stock_node():
    StockModel("GRU").save("m.onnx")
    assert_refused("input 'X' is empty", "run", "m.onnx", "-i", "X=0x3x4", "-o", "out.npz")


def test_random_lengths_follow_the_time_axis_wherever_it_is():
    text = "g (float[batch, 5, time] x, int64[batch] lens) => (int64[batch] y) { y = Abs(lens) }"
    path = write_model(Path("m.onnx"), text)
    trtrnn("run", path, "-i", "x=2x5x200", "-i", "lens=2", "-o", "out.npz")
    assert np.load("out.npz")["y"].max() == 200
