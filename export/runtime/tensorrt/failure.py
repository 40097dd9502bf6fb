"""Working out from TensorRT's error message which node failed, and what the user can do."""

import json
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from trtrnn.export.base.text import printable, shell_word
from trtrnn.export.graph.control_flow import condition_dependencies, enclosing_nodes, subgraphs
from trtrnn.export.graph.data_flow import DataFlow
from trtrnn.export.graph.input_values import find_cases
from trtrnn.export.graph.queries import is_onnx_op
from trtrnn.export.graph.stock import STOCK
from trtrnn.native import DOMAIN

# This matches TensorRT's source locations and error codes, where a name could appear by chance.
_INTERNALS = re.compile(r"\[[\w.]+:[^\]]*\]|In \S+ at \S+|Error Code \d+:|\w+::\w+")

# This is the parser's whole message for an operator that it knows of and does not support.
_UNSUPPORTED = "false"

# One error sets off others, and the first is the cause. So only this many characters are quoted.
_MOST_QUOTED = 1000


@dataclass(eq=False)
class Refusal(Exception):
    """TensorRT would not take a model, though it may take another that computes the same.

    The parser says which node it stopped at. The builder only gives a message to search for names.
    """

    message: str
    _: KW_ONLY
    node: str = ""
    op_type: str = ""
    index: int = -1
    """The node's position in its own graph, which is all that identifies a node with no name."""
    parsing: bool = False


class Diagnosis(NamedTuple):
    """The node that a refusal is about, if one was found, what is wrong, and what to do."""

    node: ir.Node | None
    problem: str
    remedy: str
    refusal: Refusal
    is_about_shapes: bool

    def error(self, source: Path) -> Exception:
        text = f"TensorRT cannot build {source}: {self.problem}. {self.remedy}"
        if self.refusal.message != _UNSUPPORTED:
            lines = (line for line in self.refusal.message.splitlines() if "cudaError" not in line)
            message = textwrap.shorten(" ".join(lines) or self.refusal.message, _MOST_QUOTED)
            text += f" TensorRT says: {message}"
        return (ValueError if self.refusal.parsing else RuntimeError)(printable(text))


def layer_name(node: ir.Node) -> str:
    """Return the name that TensorRT's parser gives the node's layer."""
    return node.name or f"node_of_{node.outputs[0].name}"


def node_text(node: ir.Node) -> str:
    """Describe a node for a message, by its name or else by its output."""
    if node.name:
        return f"node {node.name!r} ({node.op_type})"
    output = next((value.name for value in node.outputs if value.name), "")
    return f"the {node.op_type} node that computes {output!r}"


def fixing_advice(model: ir.Model, nodes: Sequence[ir.Node]) -> tuple[ir.Node | None, str]:
    """Return the first If among `nodes` that a build option can decide, and advice on how."""
    for node in nodes:
        if not is_onnx_op(node, "If"):
            continue
        values, shapes = condition_dependencies(model, node)
        if values and all(map(_is_setting, values)):
            flow = DataFlow(model)
            options = " ".join(_constant_option(flow, value) for value in values)
            return node, f"Give {options} or another value, so that only one branch is built."
        if shapes and not values:
            names = " and ".join(repr(value.name) for value in shapes)
            return node, (
                f"A branch depends on the shape of {names}. Give the axis that it tests one size "
                "with --shape, so that only that branch is built."
            )
    return None, ""


def _constant_option(flow: DataFlow, value: ir.Value) -> str:
    """Return the option that fixes an input at a value that a condition compares it with."""
    number = next(iter(find_cases(flow, value)), 0)
    text = json.dumps(bool(number) if value.dtype == ir.DataType.BOOL else number)
    count = math.prod(value.shape.numpy()) if value.shape else 1
    return f"--constant {shell_word(f'{value.name}=' + ','.join([text] * count))}"


def _is_setting(value: ir.Value) -> bool:
    """Return whether an input looks like a flag or a rate: a scalar, or a vector of fixed size."""
    return value.shape is not None and len(value.shape) <= 1 and value.shape.is_static()


def diagnose(
    model: ir.Model, refusal: Refusal, workspace: int | None, *, rewrite_tried: bool
) -> Diagnosis:
    """Explain why TensorRT refused this model."""
    around = enclosing_nodes(model)
    node = _node_at_fault(model, refusal)
    if node is not None:
        inside = f" inside {node_text(around[node][-1])}" if around[node] else ""
        subject, suspects = node_text(node) + inside, [*around[node], node]
    elif refusal.op_type:  # The node is inside a function.
        subject, suspects = f"node {refusal.node!r} ({refusal.op_type})", []
    else:
        subject, suspects = "", list(around)
    branching, advice = fixing_advice(model, suspects)

    message, op_type = refusal.message, node.op_type if node is not None else refusal.op_type
    is_about_shapes = False
    if "Plugin not found" in message:
        problem = (
            f"{subject} is no operator that TensorRT has, and has no function and no registered "
            "plugin"
        )
        remedy = "Give its plugin with --plugin, or in Python with plugins=[...]."
    elif message == _UNSUPPORTED or "not found in plugin registry" in message:
        problem = f"{subject} is an operator that this TensorRT does not support"
        remedy = "Export the model without it."
    elif re.search("tactic|workspace", message, re.IGNORECASE):
        limit = (
            "the default workspace" if workspace is None else f"a workspace of {workspace} bytes"
        )
        problem = f"it finds no way to compute {subject or 'the model'} within {limit}"
        remedy, advice = "Allow more with --workspace, or narrow the ranges.", ""
    elif op_type == "Squeeze" and "without an axes input" in message:
        problem = f"{subject} has no axes, and a dynamic axis of its input may be 1"
        remedy = "Give that axis one size in all profiles, or export with the axes named."
    elif op_type == "If" and "Dimensions are" in message:
        problem = f"the branches of {subject} give different shapes"
        remedy = "" if advice else "Export the model with one shape for both."
    elif re.search(
        "shape|dimension|profile|equalit|broadcast|volume",
        _without_internals(message),
        re.IGNORECASE,
    ):
        problem = f"{subject or 'a node'} gets shapes that do not fit it"
        remedy = "Check that the model runs at the min, opt and max of each range."
        is_about_shapes = True
        if any(is_onnx_op(other, "If") for other in suspects):
            remedy += " TensorRT needs that of every branch, taken or not."
    elif subject:
        problem = f"{subject} is refused"
        if op_type in STOCK and not rewrite_tried:
            remedy = "Try --rewrite, which may replace it with a plugin."
        elif node is not None and node.domain == DOMAIN:
            remedy = "Try --no-plugins, which builds it from standard operators."
        else:
            remedy = "Export the model with other operators, types or attributes in its place."
    elif refusal.parsing:
        problem = "its parser stops without naming a node"
        remedy = "Look for an attribute that has the value which it complains of."
    elif branching := branching or next(filter(subgraphs, around), None):
        problem = f"it names no node, but the likely one is {node_text(branching)}"
        remedy = "" if advice else "Export the model without that control flow."
    else:
        problem = "it fails without naming a node"
        remedy = "Try one size for each axis, or another version of TensorRT."
    return Diagnosis(node, problem, f"{advice} {remedy}".strip(), refusal, is_about_shapes)


def _without_internals(message: str) -> str:
    return _INTERNALS.sub(" ", message)


def _node_at_fault(model: ir.Model, refusal: Refusal) -> ir.Node | None:
    """Return the node that the parser stopped at, or else the first that the message mentions."""
    nodes = list(model.graph.all_nodes())
    if refusal.op_type:
        if not refusal.node:  # Try the nodes at the parser's index before any others.
            graphs = (graph for graph in model.graphs() if 0 <= refusal.index < len(graph))
            nodes = [*(graph[refusal.index] for graph in graphs), *nodes]
        same = (node for node in nodes if node.op_type == refusal.op_type)
        return next((node for node in same if refusal.node in (node.name, layer_name(node))), None)
    text = _without_internals(refusal.message)
    found: list[tuple[int, int, int, ir.Node]] = []
    for node in nodes:
        for name in (layer_name(node), *(value.name for value in node.outputs)):
            # A plain word or number may be part of TensorRT's own sentence.
            if name and name in text and (name == node.name or not name.isalnum()):
                match = re.search(rf"(?<![\w/.]){re.escape(name)}(?![A-Za-z0-9/])", text)
                if match and not name.isdigit():
                    found.append((match.start(), -len(name), len(found), node))
    return min(found)[-1] if found else None
