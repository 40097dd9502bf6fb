"""The manual's examples run, its links lead somewhere, and its nodes are the table's."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch

import trtrnn
from tests.docs import node_tables
from tests.support import branching, commands
from trtrnn.native import core

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Yield a page's Python blocks and `trtrnn` commands, in order.

    A block that is marked `py` or `shell` needs a GPU, and is left out.
    """
    for kind, block in re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.S | re.M):
        if kind == "python":
            yield block
        else:
            lines = (shlex.split(line, comments=True) for line in block.splitlines())
            yield from (words[1:] for words in lines if words[0] == "trtrnn")


def write_stock_lstm():
    axes = {"x": {0: "time", 1: "batch"}}
    example = (torch.randn(3, 1, 16),)
    torch.onnx.export(
        torch.nn.LSTM(16, 32),
        example,
        "stock.onnx",
        input_names=["x"],
        dynamic_axes=axes,
        dynamo=False,
    )


def write_lstm():
    example = torch.randn(3, 1, 16), tuple(torch.zeros(2, 1, 1, 32))
    names = {"input_names": ["x", "h0", "c0"], "output_names": ["y", "h", "c"]}
    trtrnn.export.to_onnx(torch.nn.LSTM(16, 32), example, "lstm.onnx", **names)


def write_tagger():
    first_example = next(examples(ROOT / "docs/export.md"))
    Path("tagger.py").write_text(first_example.partition("\nexample =")[0])
    torch.save(runpy.run_path("tagger.py")["Tagger"]().state_dict(), "tagger.pt")


def write_branched():
    branching.write("branched.onnx", branching.BRANCHED)


# For each page, the functions that write its examples' input files, and the files they must leave.
FILES = {
    "README.md": ([write_stock_lstm], ["model.engine", "fast.engine", "plain.onnx"]),
    "building.md": ([write_branched], ["one.engine", "two.engine", "wide.engine", "any.engine"]),
    "export.md": (
        [write_stock_lstm, write_tagger],
        ["cell.onnx", "scale.onnx", "outputs.npz", "rewritten.onnx"],
    ),
    "loops.md": ([], ["lifted.onnx"]),
    "onnxruntime.md": ([write_lstm], []),
    "streaming.md": ([], ["state.npz", "clean.npz"]),
    "tensorrt.md": ([], ["models/gru_engine/config.pbtxt"]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    preparations, results = FILES.get(page.name, ([], []))
    for prepare in preparations:
        prepare()
    variables = {"__name__": __name__}
    for number, example in enumerate(examples(page)):
        if isinstance(example, str):
            (file := tmp_path / f"example_{number}.py").write_text(example)
            exec(compile(example, file, "exec"), variables)
        else:
            commands.trtrnn(*example)
    assert [name for name in results if not Path(name).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose):
        text = (page.parent / (file or page.name)).read_text()
        headings = re.findall(r"^#+ (.*)", text.lower(), re.M)
        anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
        assert anchor in ["", *anchors], file


def test_the_documented_nodes_are_those_of_the_table():
    """Signatures are stored formats, so this also catches one that changes by accident."""
    text = node_tables.PAGE.read_text()
    assert text == node_tables.updated(text), "run `make docs`"
    assert set(re.findall(r"^## (.*)", text, re.M)) == core().nodes.keys()
