"""The README's example runs, and the documented nodes are the table's."""

import re
from pathlib import Path

from trtrnn.native import core

ROOT = Path(__file__).parents[1]


def test_the_readmes_example_runs(tmp_path, monkeypatch):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(example, variables := {})
    assert variables["outputs"]["h"].shape == (500, 2, 256)
    assert (tmp_path / "sru.engine").stat().st_size > 0


def test_the_documented_nodes_are_those_of_the_table():
    """Signatures are stored formats, so this also catches one that changes by accident."""
    sections = (ROOT / "docs" / "export.md").read_text().split("\n### ")[1:]
    row = re.compile(r"^\| (input|output|attribute) \| `(\w+)` \| (\w+) \|", re.MULTILINE)
    documented = {section.split()[0]: row.findall(section) for section in sections}
    roles = ["data", "state", "int32"]
    assert documented == {
        name: [
            *(("input", port.name, roles[port.role]) for port in op.inputs),
            *(("output", port.name, roles[port.role]) for port in op.outputs),
            *(("attribute", a.name, "ints" if a.is_list else "int") for a in op.attributes),
        ]
        for name, op in core().nodes.items()
    }
