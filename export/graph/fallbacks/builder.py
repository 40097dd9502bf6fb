"""Writing a node's fallback function from standard operators."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from trtrnn.native import DOMAIN, Op

Values = Sequence[str]
Branch = Callable[[], Values]

_END = 2**31 - 1  # TensorRT narrows slice bounds to 32 bits


class Builder:
    """Appends nodes to a function, or to the subgraph that is being written. Values are names.

    Nothing names a type, so one function serves all four.
    """

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._count = itertools.count()

    def __call__(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.many(1, op_type, *inputs, **attributes)[0]

    def many(self, outputs: int, op_type: str, *inputs: str, **attributes: Any) -> Values:
        names = [self._name(op_type) for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, names[0], **attributes))
        return names

    def ints(self, *values: int) -> str:
        return self("Constant", value_ints=values)

    def number(self, value: float, like: str) -> str:
        return self("CastLike", self("Constant", value_float=float(value)), like)

    def attribute(self, name: str, *, is_list: bool = False) -> str:
        output = self("Constant")
        kind = onnx.AttributeProto.INTS if is_list else onnx.AttributeProto.INT
        field = "value_ints" if is_list else "value_int"
        self.nodes[-1].attribute.add(name=field, type=kind, ref_attr_name=name)
        return output

    def size(self, x: str, axis: int) -> str:
        """As a vector of one."""
        return self("Gather", self("Shape", x), self.ints(axis))

    def plane(self, x: str, index: str, count: str) -> str:
        """Of a sequence whose last axis interleaves `count` planes."""
        return self("Slice", x, index, self.ints(_END), self.ints(2), count)

    def split(self, x: str, count: int, *, axis: int) -> Values:
        return self.many(count, "Split", x, axis=axis, num_outputs=count)

    def blend(self, share: str, chosen: str, other: str) -> str:
        """share * chosen + (1 - share) * other"""
        return self("Add", other, self("Mul", share, self("Sub", chosen, other)))

    def padded(self, pad: str) -> str:
        """The mask as booleans, with a third axis."""
        return self("Unsqueeze", self("Cast", pad, to=onnx.TensorProto.BOOL), self.ints(2))

    def over_time(self, x: str, lead: str) -> str:
        """Broadcast to as many steps as `lead` has."""
        return self("Expand", x, self("Concat", self.size(lead, 0), self.ints(1, 1), axis=0))

    def branch(self, condition: str, then: Branch, otherwise: Branch) -> Values:
        first, second = self._subgraph(then), self._subgraph(otherwise)
        return self.many(len(first.output), "If", condition, then_branch=first, else_branch=second)

    def choose(self, attribute: str, *branches: Branch, first: int = 0) -> Values:
        """The branch that the attribute's value numbers. Runtimes resolve this when they load.

        All must give the same shapes, idle or not: TensorRT takes those of the first.
        """
        if len(branches) == 1:
            return branches[0]()
        chosen = self("Equal", self.attribute(attribute), self("Constant", value_int=first))
        return self.branch(
            chosen, branches[0], lambda: self.choose(attribute, *branches[1:], first=first + 1)
        )

    def scan(
        self, step: Callable[..., Values], states: Values, sequences: Values, *, reverse: bool
    ) -> Values:
        """`step(*states, *sequences at t)` returns the new states, then the outputs at t.

        Returns the final states, then the output sequences. It fails on an empty sequence.
        """
        body = self._subgraph(step, len(states) + len(sequences))
        return self.many(
            len(body.output),
            "Scan",
            *states,
            *sequences,
            body=body,
            num_scan_inputs=len(sequences),
            scan_input_directions=[int(reverse)] * len(sequences),
            scan_output_directions=[int(reverse)] * (len(body.output) - len(states)),
        )

    def function(
        self,
        domain: str,
        name: str,
        inputs: Values,
        outputs: Mapping[str, str],
        attributes: Sequence[str],
        opsets: Mapping[str, int],
    ) -> onnx.FunctionProto:
        """Of the nodes so far. `outputs` maps each output's name to its value."""
        ends = [
            helper.make_node("Identity", [value], [output]) for output, value in outputs.items()
        ]
        imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
        nodes = [*self.nodes, *ends]
        return helper.make_function(domain, name, inputs, list(outputs), nodes, imports, attributes)

    def _subgraph(self, body: Callable[..., Values], inputs: int = 0) -> onnx.GraphProto:
        outer, self.nodes = self.nodes, []
        names = [self._name("input") for _ in range(inputs)]
        results = body(*names)
        # A subgraph's outputs must be distinct, and made inside it.
        made = {name for node in self.nodes for name in node.output}
        outputs = [
            name if name in made and name not in results[:i] else self("Identity", name)
            for i, name in enumerate(results)
        ]
        nodes, self.nodes = self.nodes, outer
        ins, outs = ([onnx.ValueInfoProto(name=name) for name in side] for side in (names, outputs))
        return helper.make_graph(nodes, self._name("graph"), ins, outs)

    def _name(self, hint: str) -> str:
        return f"{hint.lower()}_{next(self._count)}"


def make_function(op: Op, body: Callable[..., Values], opset: int) -> onnx.FunctionProto:
    """`body(builder, **inputs)` returns the outputs."""
    g, inputs = Builder(), [port.name for port in op.inputs]
    results = body(g, **{name: name for name in inputs})
    outputs = {port.name: result for port, result in zip(op.outputs, results, strict=True)}
    attributes = [*(spec.name for spec in op.attributes), "plugin_namespace"]
    return g.function(DOMAIN, op.name, inputs, outputs, attributes, {"": opset})
