"""Write the tables of docs/nodes.md from the op table. `make docs` runs this."""

import re
from collections import defaultdict
from pathlib import Path

from tests.benchmarks.report import table
from tests.support.op_table import configurations
from trtrnn.native import core

PAGE = Path(__file__).parents[2] / "docs" / "nodes.md"
ROLES = ["data", "state", "int32", "weight"]


def shapes_text(rules):
    """Describe a port's shape, given its rule under each condition."""
    sizes = defaultdict(set)
    for _, rule in rules:
        for axis in rule.axes:
            sizes[axis.name].add(axis.factor)

    def axis_text(axis):
        if axis.input < 0:
            is_one = sizes[axis.name] == {1} and axis.name != "directions"
            return "1" if is_one else axis.name.replace("*", "·")
        size = axis.name if axis.factor == 1 else f"{axis.factor} · {axis.name}"
        return size + r"\|1" * axis.broadcasts

    conditions = {}
    for condition, rule in rules:
        conditions.setdefault(f"({', '.join(map(axis_text, rule.axes))})", condition)
    return ";<br>".join(f"{shape} if {c}" if c else shape for shape, c in conditions.items())


def values_text(spec):
    limited = spec.max < 2**62
    text = f"{spec.min} to {spec.max:,}" if limited else f"at least {spec.min}"
    return text + ("" if spec.default is None else f"; {spec.default} by default")


def node_table(op):
    rules = [(condition, op.rules(attributes)) for condition, attributes in configurations(op)]
    rows = [
        [kind, f"`{port.name}`", ROLES[port.role], shapes_text([(c, r[side][i]) for c, r in rules])]
        for side, (kind, ports) in enumerate([("input", op.inputs), ("output", op.outputs)])
        for i, port in enumerate(ports)
    ]
    rows += [
        ["attribute", f"`{spec.name}`", "ints" if spec.is_list else "int", values_text(spec)]
        for spec in op.attributes
    ]
    return table(["Kind", "Name", "Type", "Shape or values"], rows)


def updated(text):
    """Return the page with a current table under each node's heading, which is added if missing."""
    for name, op in core().nodes.items():
        heading = f"\n## {name}\n\n"
        before, _, after = text.partition(heading)
        text = f"{before}{heading}{node_table(op)}\n" + re.sub(r"^(\|.*\n)*", "", after)
    return text


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
