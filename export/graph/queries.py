"""Finding nodes and values in a model, and reading them, without changing anything."""

from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.native import DOMAIN, Attributes, AttributeSpec, Op

# No node is in this domain. fallbacks/tensorrt.py says why it has functions.
TENSORRT_DOMAIN = f"{DOMAIN}.tensorrt"

# These operators only rearrange the elements of their first input, or for Concat, of all inputs.
LAYOUT_OPS = frozenset(
    [
        "Concat",
        "Expand",
        "Gather",
        "Identity",
        "Reshape",
        "Slice",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    ]
)


def default_opset(model: ir.Model) -> int:
    """Return the version of ONNX's own operators that the model imports, or 0 if there is none."""
    return max(model.opset_imports.get(domain, 0) for domain in ("", "ai.onnx"))


def is_fallback(function: ir.Function) -> bool:
    """Return whether the function says what one of trtrnn's nodes computes."""
    return function.domain in (DOMAIN, TENSORRT_DOMAIN)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    """Yield the nodes of the main graph and of the user's functions, with their subgraphs'.

    The fallback functions are left out, since they only say what trtrnn's nodes compute.
    """
    yield from model.graph.all_nodes()
    for function in model.functions.values():
        if not is_fallback(function):
            yield from function.all_nodes()


def custom_nodes(model: ir.Model) -> list[ir.Node]:
    """Return trtrnn's nodes, including those in subgraphs and in the user's functions."""
    return [node for node in all_nodes(model) if node.domain == DOMAIN]


def all_values(model: ir.Model) -> Iterator[ir.Value]:
    """Yield the inputs, initializers and node outputs of the main graph and its subgraphs."""
    for graph in model.graphs():
        yield from values_of(graph)


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """Return the values that this graph defines, without those of its subgraphs."""
    computed = (value for node in graph for value in node.outputs)
    return [*graph.inputs, *graph.initializers.values(), *computed]


def functions_containing(
    model: ir.Model,
    wanted: Callable[[ir.Node], bool],
    *,
    skip: Callable[[ir.Function], bool] = lambda function: False,
) -> set[ir.Function]:
    """Return the functions that hold a wanted node, directly or through the functions they call.

    A function that `skip` accepts is neither returned nor searched.
    """
    searched = {key: function for key, function in model.functions.items() if not skip(function)}
    found: dict[ir.OperatorIdentifier, ir.Function] = {}
    while more := {
        key: function
        for key, function in searched.items()
        if key not in found
        and any(wanted(node) or node.op_identifier() in found for node in function.all_nodes())
    }:
        found |= more
    return set(found.values())


def is_onnx_op(node: ir.Node, *op_types: str) -> bool:
    """Return whether the node is one of these operators of ONNX's default domain."""
    return node.domain == "" and node.op_type in op_types


def is_loop(node: ir.Node) -> bool:
    return is_onnx_op(node, "Scan", "Loop")


def name_of(node: ir.Node) -> str:
    """Return the node's name, or else a description by which a user can find it."""
    output = next((value.name for value in node.outputs if value.name), "")
    return node.name or f"the {node.op_type} that computes {output!r}"


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    """Return the elements of an initializer or a Constant, or None if a run can change them."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def is_zeros(value: ir.Value | None) -> bool:
    """Return whether the value holds nothing but zeros, whatever its shape."""
    if (array := constant(value)) is not None:
        return not array.any()
    if not (node := value and value.producer()):
        return False
    if is_onnx_op(node, "ConstantOfShape"):
        fill = node.attributes.get_tensor("value")
        return fill is None or not fill.numpy().any()
    data = node.inputs if node.op_type == "Concat" else node.inputs[:1]
    return is_onnx_op(node, *LAYOUT_OPS, "Tile", "Split", "Cast") and all(map(is_zeros, data))


def attributes_of(node: ir.Node, op: Op) -> Attributes:
    """Return the attributes of one of trtrnn's nodes, in the order of the op table.

    A missing attribute is an empty tuple, which the core replaces with its default or refuses.
    So is one of the wrong type, unless the core would then silently take the default.
    """

    def value(spec: AttributeSpec) -> Any:
        found = node.attributes.get(spec.name)
        kind = ir.AttributeType.INTS if spec.is_list else ir.AttributeType.INT
        if found is not None and found.type == kind:
            return found.value
        if found is not None and spec.default is not None:
            expected = "a list of integers" if spec.is_list else "an integer"
            raise ValueError(f"{op.name}: attribute {spec.name} must be {expected}")
        return ()

    return tuple(map(value, op.attributes))
