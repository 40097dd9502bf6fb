"""Putting the nodes that a `Specializer` wrote in the place of one of trtrnn's."""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir import Value

from trtrnn.export.graph.control_flow import nodes_inside, subgraphs
from trtrnn.export.graph.declarations import declared_dtype
from trtrnn.export.graph.editing import Editor, prune, remove, replace
from trtrnn.export.graph.fallbacks.builder import Values
from trtrnn.export.graph.lowering.specializer import Specializer
from trtrnn.export.graph.queries import attributes_of, is_onnx_op, is_used, name_of
from trtrnn.export.graph.weight_sharing import SMALLEST_SHARED
from trtrnn.native import Op, core


def replace_node(g: Editor, node: ir.Node, write: Callable[..., Values], operator: str) -> None:
    """Replace a node with what `write(builder, inputs=...)` writes for its inputs by name.

    The new nodes keep the module's path in their names, and those of type `operator` its metadata.
    """
    op = core().nodes[node.op_type]
    names = (spec.name for spec in op.attributes)
    written = Specializer(g.opset, dict(zip(names, _attributes(node, op), strict=True)))
    outputs = write(written, inputs=_stand_ins(g, written, node, op))
    # Each of the node's outputs needs a new value, to give its name to.
    outputs = [written("Identity", value) for value in outputs]
    g.before(node)
    for new in written.nodes:
        new.name = None
        g.add(new)
    nodes = [each for new in written.nodes for each in (new, *nodes_inside(new))]
    _name(g, node, nodes, operator)
    for old, new_value in zip(node.outputs, outputs, strict=True):
        if is_used(old):
            _hand_over(old, new_value)
    # Dead nodes go first, so that no constant is stored for them.
    for new in reversed(nodes):
        if new.graph is not None:
            prune(new.outputs[0])
    _connect(g, written, [new for new in nodes if new.graph is not None])
    remove(node)


def _attributes(node: ir.Node, op: Op) -> list[object]:
    found = zip(attributes_of(node, op), op.attributes, strict=True)
    return [spec.default if value == () else value for value, spec in found]


def _stand_ins(g: Editor, written: Specializer, node: ir.Node, op: Op) -> dict[str, Value]:
    """Return the node's inputs by name, with the types and the sizes that the op table fixes."""
    attributes = attributes_of(node, op)
    rules, _ = op.rules(attributes)
    dtype = _type_of(node, op)
    inputs = {}
    for value, port, rule in zip(node.inputs, op.inputs, rules, strict=True):
        assert value is not None
        sizes = tuple(a.factor if a.input < 0 and not a.broadcasts else None for a in rule.axes)
        if port.name in ("input", "weight_ih"):  # `fuse_product` does not know the input's size.
            sizes = (*sizes[:-1], None)
        # A constant sequence stays an input, since its results could be much larger than itself.
        array = None if port is op.inputs[0] else g.compute(value)
        inputs[port.name] = written.given(value, op.dtype_of(port, dtype, attributes), sizes, array)
    return inputs


def _type_of(node: ir.Node, op: Op) -> int:
    if op.is_layer:
        return ir.DataType.FLOAT
    ports = zip((*node.inputs, *node.outputs), (*op.inputs, *op.outputs), strict=True)
    for value, port in ports:
        if value and port.role == op.inputs[0].role and (dtype := declared_dtype(value)):
            return dtype
    raise ValueError(f"the file does not state the type of the inputs of {name_of(node)}")


def _name(g: Editor, old: ir.Node, nodes: list[ir.Node], operator: str) -> None:
    """Name the nodes like encoder.lstm/Transpose_3, so that a profile finds their module."""
    path, slash, last = (old.name or "").rpartition("/")
    is_first = True
    for node in nodes:
        node.name = g.name(f"{path}{slash}{node.op_type}", keeps_case=True)
        if is_first and is_onnx_op(node, operator) and old.name:
            node.name = f"{path}{slash}{last.replace(old.op_type, operator)}"
            node.metadata_props.update(old.metadata_props)
            is_first = False
        for graph in subgraphs(node):
            for value in (*graph.inputs, *(v for inner in graph for v in inner.outputs)):
                value.name = g.name(node.op_type)


def _hand_over(old: Value, copy: Value) -> None:
    """Give the uses of `old` to what this Identity copies, or to the copy if that is not free."""
    identity = copy.producer()
    assert identity is not None
    [source] = identity.inputs
    is_free = source and source.producer() and len(source.uses()) == 1
    new = source if source and is_free else copy
    dtype = new.dtype
    replace(old, new)
    if dtype and not new.dtype:
        new.dtype = dtype


def _connect(g: Editor, written: Specializer, nodes: list[ir.Node]) -> None:
    """Replace the builder's stand-ins with the model's values, and store its constants."""
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value in written.originals:
                node.replace_input_with(index, written.originals[value])
            elif value in written.constants:
                array = written.constants[value]
                g.before(node)
                is_large = array.nbytes >= SMALLEST_SHARED
                hint = "weight" if is_large else "constant"
                node.replace_input_with(index, g.shared_weight(array, hint, outermost=is_large))
