"""Writing a node's fallback function from standard operators."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from trtrnn.native import DOMAIN, DOMAIN_VERSION, Op

Values = Sequence[Value]
Branch = Callable[[], Values]

_END = 2**31 - 1  # TensorRT narrows the bounds of a slice to 32 bits.

_CONSTANT_FIELDS = {
    ir.AttributeType.INT: "value_int",
    ir.AttributeType.INTS: "value_ints",
    ir.AttributeType.TENSOR: "value",
}


class Builder:
    """Appends nodes to a function, or to the subgraph that is being written.

    `g("Add", a, b)` appends a node and returns its output. No value states its type, so that one
    function serves float16, bfloat16, float32 and float64.

    TensorRT confuses a function's values with outer ones of the same name. So if the nodes are for
    the function of an `op`, their names differ from the graph's, and a layer's from those of the
    recurrence that it calls.
    """

    def __init__(self, op: Op | None = None) -> None:
        self._prefix = "" if op is None else "l." if op.is_layer else "r."
        self.nodes: list[ir.Node] = []
        self.literals: Mapping[str, int] = {}
        """The attributes of the calling node that are known, and so are written as numbers."""
        self._outermost = self.nodes
        self._count = itertools.count()

    def __call__(self, op_type: str, *inputs: Value, **attributes: Any) -> Value:
        return self.multi_output(1, op_type, *inputs, **attributes)[0]

    def multi_output(self, count: int, op_type: str, *inputs: Value, **attributes: Any) -> Values:
        """Append a node with `count` outputs, and return them."""
        outputs = [Value(name=self._name(op_type)) for _ in range(count)]
        attributes = dict(sorted(attributes.items()))
        node = ir.node(op_type, inputs, attributes, outputs=outputs, name=outputs[0].name)
        self.nodes.append(node)
        return outputs

    def call(self, op: Op, inputs: Mapping[str, Value], fixed: Mapping[str, int]) -> Values:
        """Append one of trtrnn's nodes. An attribute that is not `fixed` is the calling node's."""
        known = {**self.literals, **fixed}
        attributes = {
            spec.name: known.get(spec.name, ir.RefAttr(spec.name, spec.name, ir.AttributeType.INT))
            for spec in op.attributes
        }
        values = (inputs[port.name] for port in op.inputs)
        outputs = self.multi_output(
            len(op.outputs), op.name, *values, plugin_namespace=DOMAIN, **attributes
        )
        self.nodes[-1].domain = DOMAIN
        return outputs

    def add(self, node: ir.Node) -> Values:
        """Append a node that was made elsewhere, name it and its outputs, and return those."""
        for value in node.outputs:
            value.name = self._name(node.op_type)
        node.name = node.outputs[0].name
        self.nodes.append(node)
        return node.outputs

    def ints(self, *values: int) -> Value:
        """Return a constant int64 vector."""
        return self("Constant", value_ints=ir.AttrInt64s("value_ints", values))

    def number(self, value: float, like: Value) -> Value:
        """Return a constant scalar with the type of `like`."""
        return self("CastLike", self("Constant", value_float=float(value)), like)

    def attribute(self, name: str, kind: ir.AttributeType = ir.AttributeType.INT) -> Value:
        """Return an attribute of the calling node as a tensor.

        The constant goes outside every subgraph, where TensorRT-RTX 1.7 would read it as 0.
        """
        if name in self.literals:
            return self("Constant", value_int=self.literals[name])
        field = _CONSTANT_FIELDS[kind]
        value = self("Constant", **{field: ir.RefAttr(field, name, kind)})
        self._outermost.append(self.nodes.pop())
        return value

    def size(self, x: Value, axis: int) -> Value:
        """Return the size of an axis as a vector of one element."""
        return self("Gather", self("Shape", x), self.ints(axis))

    def deinterleave(self, x: Value, index: Value, count: Value) -> Value:
        """Return `x[:, :, index::count]`."""
        return self("Slice", x, index, self.ints(_END), self.ints(2), count)

    def split(self, x: Value, count: int, *, axis: int) -> Values:
        return self.multi_output(count, "Split", x, axis=axis, num_outputs=count)

    def swap_leading_axes(self, flag: Value, *sequences: Value) -> Values:
        """Swap the first two of three axes if `flag`, which depends only on attributes, is 1."""
        first = self("Unsqueeze", flag, self.ints(0))
        order = self("Concat", first, self("Sub", self.ints(1), first), self.ints(2), axis=0)
        # The branches flatten their results so that both have one shape. The first branch's nodes
        # stay outside it: ONNX Runtime loses a value that only a Shape node and a branch read.
        as_given = [self("Flatten", x, axis=2) for x in sequences]
        flat = self.branch(
            self("Equal", flag, self("Constant", value_int=0)),
            lambda: as_given,
            lambda: [
                self("Flatten", self("Transpose", x, perm=[1, 0, 2]), axis=2) for x in sequences
            ],
        )
        return [
            self("Reshape", rows, self("Gather", self("Shape", x), order), allowzero=1)
            for rows, x in zip(flat, sequences, strict=True)
        ]

    def lerp(self, start: Value, end: Value, weight: Value) -> Value:
        """Return `(1 - weight) * start + weight * end`."""
        return self("Add", start, self("Mul", weight, self("Sub", end, start)))

    def padding_mask(self, pad: Value) -> Value:
        """Return the (time, batch) integers `pad` as booleans of shape (time, batch, 1)."""
        return self("Unsqueeze", self("Cast", pad, to=int(ir.DataType.BOOL)), self.ints(2))

    def unless_padded(self, is_padding: Value, state: Value, updated: Value) -> Value:
        """Return a step's new state, which in a padded row is the old one."""
        return self("Where", is_padding, state, updated)

    def over_time(self, x: Value, sequence: Value) -> Value:
        """Broadcast `x` along its first axis, to as many steps as `sequence` has."""
        shape = self("Concat", self.size(sequence, 0), self.ints(1, 1), axis=0)
        return self("Expand", x, shape)

    def mask_over_time(self, mask: Value, sequence: Value) -> Value:
        """Do what `over_time` does, for booleans.

        TensorRT-RTX 1.7 fails on a loop over an Expand of one element, as for a batch of one row.
        """
        zero, one = (self("Constant", value_int=number) for number in (0, 1))
        steps = self("Range", zero, self("Gather", self("Shape", sequence), zero), one)
        return self("Or", mask, self("Unsqueeze", self("Less", steps, zero), self.ints(1, 2)))

    def branch(self, condition: Value, then: Branch, otherwise: Branch) -> Values:
        """Append an If node, and return its outputs."""
        first, second = self._subgraph(then), self._subgraph(otherwise)
        return self.multi_output(
            len(first.outputs), "If", condition, then_branch=first, else_branch=second
        )

    def unless_empty(self, is_empty: Value, empty: Branch, loops: Branch) -> Values:
        """Return the results of `loops`, or of `empty` if a Scan would have no steps."""
        return self.branch(is_empty, empty, loops)

    def choose(self, attribute: str, *branches: Branch, first: int = 0) -> Values:
        """Return the results of the branch whose index is the attribute's value.

        The last branch also takes all greater values. Runtimes choose when they load the model.
        Every branch must give the same shapes, taken or not, since TensorRT uses the first one's.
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
        """Append a Scan node, and return the final states followed by the output sequences.

        `step` takes the states and one step of each sequence, and returns the new states followed
        by that step's outputs. A Scan fails on an empty sequence.
        """
        body = self._subgraph(step, len(states) + len(sequences))
        return self.multi_output(
            len(body.outputs),
            "Scan",
            *states,
            *sequences,
            body=body,
            num_scan_inputs=len(sequences),
            scan_input_directions=[int(reverse)] * len(sequences),
            scan_output_directions=[int(reverse)] * (len(body.outputs) - len(states)),
        )

    def move_invariants(self, inputs: Values, outer: list[ir.Node]) -> None:
        """Move to `outer` the nodes of this loop's body that do not depend on its inputs.

        A constant stays if only the body reads it, since each outer value costs time at each step.
        """
        varying, staying = set(inputs), set()
        for node in self.nodes:
            if not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
                staying.add(node)
        staying |= {n for n in self.nodes if not n.inputs and staying.issuperset(n.successors())}
        outer += [node for node in self.nodes if node not in staying]
        self.nodes[:] = [node for node in self.nodes if node in staying]

    def function(
        self,
        domain: str,
        name: str,
        inputs: Values,
        outputs: Mapping[str, Value],
        attributes: Iterable[ir.Attr],
        opsets: Mapping[str, int],
    ) -> ir.Function:
        """Return a function of the nodes so far. `outputs` maps each output's name to its value."""
        ends = [
            ir.node("Identity", [value], outputs=[Value(name=output)], name="")
            for output, value in outputs.items()
        ]
        results, nodes = [node.outputs[0] for node in ends], [*self.nodes, *ends]
        graph = ir.Graph(inputs, results, nodes=nodes, opset_imports=dict(opsets))
        return ir.Function(domain, name, graph=graph, attributes=attributes)

    def _subgraph(self, body: Callable[..., Values], input_count: int = 0) -> ir.Graph:
        outer, self.nodes = self.nodes, []
        inputs = [Value(name=self._name("input")) for _ in range(input_count)]
        results = body(*inputs)
        # A subgraph's outputs must be distinct, and computed inside it.
        inside = {value for node in self.nodes for value in node.outputs}
        outputs = [
            value if value in inside and value not in results[:i] else self("Identity", value)
            for i, value in enumerate(results)
        ]
        nodes, self.nodes = self.nodes, outer
        return ir.Graph(inputs, outputs, nodes=nodes, name=self._name("graph"))

    def _name(self, hint: str) -> str:
        return f"{self._prefix}{hint.lower()}_{next(self._count)}"


def function_attribute(name: str, default: int | tuple[int, ...] | None = None) -> ir.Attr:
    """Declare an attribute of a function. `default` is its value for a node that lacks it."""
    if default is None:
        return ir.Attr(name, ir.AttributeType.UNDEFINED, None)
    return ir.AttrInt64(name, default) if isinstance(default, int) else ir.AttrInt64s(name, default)


def inputs_of(op: Op) -> dict[str, Value]:
    """Return the inputs of an op's function, by the names of their ports."""
    # Some releases of TensorRT confuse a function's input with an outer value of the same name.
    return {port.name: Value(name=f"{op.name}_{port.name}") for port in op.inputs}


def make_function(
    op: Op, body: Callable[..., Values], opset: int, more_attributes: Iterable[str]
) -> ir.Function:
    """Build an op's function. `body` takes a builder and the inputs by name, and gives outputs."""
    g, inputs = Builder(op), inputs_of(op)
    return function_of(g, op, list(inputs.values()), body(g, **inputs), more_attributes, opset)


def function_of(
    g: Builder, op: Op, inputs: Values, results: Values, more_attributes: Iterable[str], opset: int
) -> ir.Function:
    """Return an op's function, of the nodes that the builder holds."""
    outputs = dict(zip((port.name for port in op.outputs), results, strict=True))
    attributes = [function_attribute(spec.name, spec.default) for spec in op.attributes]
    attributes += map(function_attribute, more_attributes)
    opsets = {"": opset} | ({DOMAIN: DOMAIN_VERSION} if op.is_layer else {})
    return g.function(DOMAIN, op.name, inputs, outputs, attributes, opsets)
