"""The stored findings of the trials, and the table that is made of them."""

import ast
import hashlib
import importlib.metadata
import inspect
import json
import re
from pathlib import Path

import trtrnn.export
from tests.models.recipe import FOLDER, SITE
from tests.models.trials import EXPORTERS, OURS

PAGE = Path(__file__).parents[2] / "docs/models.md"


def version(package):
    (installed,) = importlib.metadata.distributions(name=package, path=[str(SITE)])
    return installed.version


def _digest(*texts):
    return hashlib.sha256(" ".join(texts).encode()).hexdigest()[:8]


def _file(recipe, exporter):
    """Return a path that changes with the recipe's code and with the versions that matter."""
    code = ast.parse(inspect.getsource(recipe.make)).body[0].body[1:]
    versions = map(importlib.metadata.version, ("torch", "onnxscript", "onnxruntime"))
    digest = _digest(*map(ast.unparse, code), version(recipe.package), *versions)
    return FOLDER / "results" / f"{recipe.name}.{exporter}.{digest}.json"


def source_digest():
    """Return a digest of trtrnn's exporter, by which its older findings can be told."""
    files = sorted(Path(trtrnn.export.__file__).parent.rglob("*.py"))
    return _digest(*(file.read_text() for file in files))


def store(recipe, exporter, findings):
    file = _file(recipe, exporter)
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(findings, indent=1) + "\n")


def stored(recipe, exporter):
    """Return a trial's last findings, or None if it has never run."""
    file = _file(recipe, exporter)
    return json.loads(file.read_text()) if file.exists() else None


def table(rows):
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def verdict(recipe, exporter):
    return (stored(recipe, exporter) or {"verdict": "not run"})["verdict"]


def is_worse_than_published(recipe):
    ranks = {"right": 0, "no engine": 1, "frozen": 2, "fails": 3}
    row = re.search(rf"^\| `{recipe.name}` \| (.*?) \|", PAGE.read_text(), re.MULTILINE)
    return ranks.get(verdict(recipe, OURS), len(ranks)) > ranks.get(row and row[1], 0)


def verdicts(recipes):
    """Return the table of the stored findings."""

    def details(recipe):
        ours = stored(recipe, OURS) or {}
        difference = f"{ours['difference']:.0e}" if "difference" in ours else ""
        return ours.get("route") or "", str(ours.get("nodes", "")), difference

    header = ["Model", "`to_onnx`", "`dynamo=True`", "`dynamo=False`", "Route", "Nodes", "Error"]
    rows = [[f"`{r.name}`", *(verdict(r, e) for e in EXPORTERS), *details(r)] for r in recipes]
    totals = [f"**{sum(verdict(r, e) == 'right' for r in recipes)}**" for e in EXPORTERS]
    return table([header, *rows, [f"**Right, of {len(recipes)}**", *totals, "", "", ""]])


def descriptions(recipes):
    rows = [
        [f"`{r.name}`", r.field, f"{r.package} {version(r.package)}", r.description]
        for r in recipes
    ]
    return table([["Model", "Field", "Package", "Class, and what is hard about it"], *rows])


def publish(recipes):
    text = PAGE.read_text()
    tables = {"verdicts": verdicts(recipes), "descriptions": descriptions(recipes)}
    for marker, rows in tables.items():
        text = re.sub(rf"(?<=<!-- {marker} -->\n)(\|.*\n)*", rows, text)
    PAGE.write_text(text)
