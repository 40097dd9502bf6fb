"""Turning what TensorRT says about a failure into the node at fault and the likely way out."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.graph.control_flow import condition_dependencies, enclosing_nodes, subgraphs
from trtrnn.export.graph.editing import is_stock
from trtrnn.export.graph.stock import STOCK
from trtrnn.native import DOMAIN

# TensorRT's source locations and error codes, in which a short name could be found by chance.
_INTERNALS = re.compile(r"\[[\w.]+:[^\]]*\]|In \S+ at \S+|Error Code \d+:|\w+::\w+")

# The parser's whole text for an operator that it knows of and does not support.
_UNSUPPORTED = "false"

# One error sets off others, and the first is the one that tells. This counts characters.
_MOST_QUOTED = 1000


class Refusal(Exception):
    """TensorRT would not take a model, though it may take another form of it."""

    def __init__(self, said: str, *, node: str = "", op_type: str = "", parsing: bool = False):
        """The parser says which node it stopped at. The builder's text has to be searched."""
        super().__init__(said)
        self.said, self.node, self.op_type, self.parsing = said, node, op_type, parsing


class Diagnosis(NamedTuple):
    node: ir.Node | None
    problem: str
    way_out: str
    refusal: Refusal

    def error(self, source: Path) -> Exception:
        text = f"TensorRT cannot build {source}: {self.problem}. {self.way_out}"
        if self.refusal.said != _UNSUPPORTED:
            lines = (line for line in self.refusal.said.splitlines() if "cudaError" not in line)
            said = textwrap.shorten(" ".join(lines) or self.refusal.said, _MOST_QUOTED)
            text += f" TensorRT says: {said}"
        return (ValueError if self.refusal.parsing else RuntimeError)(text)


def layer_name(node: ir.Node) -> str:
    """Return the name that TensorRT's parser gives the node's layer."""
    return node.name or f"node_of_{node.outputs[0].name}"


def node_text(node: ir.Node) -> str:
    if node.name:
        return f"node {node.name!r} ({node.op_type})"
    output = next((value.name for value in node.outputs if value.name), "")
    return f"the {node.op_type} node that computes {output!r}"


def fixing_advice(model: ir.Model, nodes: Sequence[ir.Node]) -> tuple[ir.Node | None, str]:
    """Find the first If among `nodes` that the options of a build can decide, and say how."""
    for node in nodes:
        if not is_stock(node, "If"):
            continue
        values, shapes = condition_dependencies(model, node)
        if values and all(map(_is_setting, values)):
            options = " ".join(f"--constant {value.name}=VALUE" for value in values)
            return node, f"Give {options}, so that only one branch is built."
        if shapes and not values:
            names = " and ".join(repr(value.name) for value in shapes)
            return node, (
                f"A branch depends on the shape of {names}. Give the axis that it tests one size "
                "with --shape, so that only that branch is built."
            )
    return None, ""


def _is_setting(value: ir.Value) -> bool:
    """A flag or a rate has no axis to speak of, whereas nobody would fix the audio."""
    return value.shape is not None and len(value.shape) <= 1 and value.shape.is_static()


def diagnose(
    model: ir.Model, refusal: Refusal, workspace: int | None, *, rewrite_tried: bool
) -> Diagnosis:
    around = enclosing_nodes(model)
    node = _blamed(list(around), refusal)
    if node is not None:
        inside = f" inside {node_text(around[node][-1])}" if around[node] else ""
        subject, suspects = node_text(node) + inside, [*around[node], node]
    elif refusal.op_type:  # the node is in a function
        subject, suspects = f"node {refusal.node!r} ({refusal.op_type})", []
    else:
        subject, suspects = "", list(around)
    branching, advice = fixing_advice(model, suspects)

    said, op_type = refusal.said, node.op_type if node is not None else refusal.op_type
    if "Plugin not found" in said:
        problem = (
            f"{subject} is no operator that TensorRT has, and has no function and no registered "
            "plugin"
        )
        way_out = "Give its plugin with --plugin, or in Python with plugins=[...]."
    elif said == _UNSUPPORTED or "not found in plugin registry" in said:
        problem = f"{subject} is an operator that this TensorRT does not support"
        way_out = "Export the model without it."
    elif re.search("tactic|workspace", said, re.IGNORECASE):
        limit = (
            "the default workspace" if workspace is None else f"a workspace of {workspace} bytes"
        )
        problem = f"it finds no way to compute {subject or 'the model'} within {limit}"
        way_out, advice = "Allow more with --workspace, or narrow the ranges.", ""
    elif op_type == "Squeeze" and "without an axes input" in said:
        problem = f"{subject} has no axes, and a dynamic axis of its input may be 1"
        way_out = "Export the model with that axis fixed, or with the axes to squeeze named."
    elif op_type == "If" and "Dimensions are" in said:
        problem = f"the branches of {subject} give different shapes"
        way_out = "" if advice else "Export the model with one shape for both."
    elif re.search("shape|dimension|profile|equalit|broadcast|volume", _words(said), re.IGNORECASE):
        problem = f"{subject or 'a node'} gets shapes that do not fit it"
        way_out = "Check that the model runs at the min, opt and max of each range."
        if any(is_stock(other, "If") for other in suspects):
            way_out += " TensorRT needs that of every branch, taken or not."
    elif subject:
        problem = f"{subject} is refused"
        if op_type in STOCK and not rewrite_tried:
            way_out = "Try --rewrite, which may replace it with a plugin."
        elif node is not None and node.domain == DOMAIN:
            way_out = "Try --no-plugins, which builds it from standard operators."
        else:
            way_out = "Export the model with other operators, types or attributes in its place."
    elif refusal.parsing:
        problem = "its parser stops without naming a node"
        way_out = "Look for an attribute that has the value which it complains of."
    elif branching := branching or next(filter(subgraphs, around), None):
        problem = f"it names no node, but the likely one is {node_text(branching)}"
        way_out = "" if advice else "Export the model without that control flow."
    else:
        problem = "it fails without naming a node"
        way_out = "Try one size for each axis, or another version of TensorRT."
    return Diagnosis(node, problem, f"{advice} {way_out}".strip(), refusal)


def _words(said: str) -> str:
    return _INTERNALS.sub(" ", said)


def _blamed(nodes: Sequence[ir.Node], refusal: Refusal) -> ir.Node | None:
    if refusal.op_type:
        same = (node for node in nodes if node.op_type == refusal.op_type)
        return next((node for node in same if refusal.node in (node.name, layer_name(node))), None)
    text = _words(refusal.said)
    found: list[tuple[int, int, int, ir.Node]] = []
    for node in nodes:
        for name in (layer_name(node), *(value.name for value in node.outputs)):
            # A plain word or number may be part of TensorRT's own sentence.
            if name and name in text and (name == node.name or not name.isalnum()):
                match = re.search(rf"(?<![\w/.]){re.escape(name)}(?![A-Za-z0-9/])", text)
                if match and not name.isdigit():
                    found.append((match.start(), -len(name), len(found), node))
    return min(found)[-1] if found else None
