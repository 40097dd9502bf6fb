"""Finding the numbers by which a model divides a size: to cut frames, or to choose a branch."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

import onnx_ir as ir

from trtrnn.export.base.specs import UNNAMED
from trtrnn.export.graph.data_flow import DataFlow, operand, reads_elements
from trtrnn.export.graph.declarations import declared_shape
from trtrnn.export.graph.queries import is_onnx_op


def find_frame_size(flow: DataFlow, time: Collection[str], sizes: Mapping[str, int]) -> int:
    """Return the number of steps in the frames that a time axis is reshaped to, or else 1.

    `sizes` are those of the axes that cannot vary. A Reshape in a subgraph may never run, and so
    requires nothing.
    """
    main = {value.graph for value in flow.inputs}
    reshapes = (node for node in flow.nodes if is_onnx_op(node, "Reshape") and node.graph in main)
    return math.lcm(*(_frame_size(flow, node, time, sizes) for node in reshapes))


def _frame_size(
    flow: DataFlow, reshape: ir.Node, time: Collection[str], sizes: Mapping[str, int]
) -> int:
    source, result = operand(reshape, 0), reshape.outputs[0]
    before = [sizes.get(str(n), n) for n in (source and declared_shape(source)) or ()]
    cut = set(time).intersection(before).difference(declared_shape(result) or ())
    target = _entries(flow, operand(reshape, 1))
    # An unknown axis may be the one that is cut, and a target with no free entry counts no frames.
    if not cut or UNNAMED in before or {None, -1}.isdisjoint(target):
        return 1
    copied = [size for size, entry in zip(before, target, strict=False) if entry == 0]
    given, wanted = (
        math.prod(n for n in shape if isinstance(n, int) and n > 0)
        for shape in (before, [*target, *copied])
    )
    return wanted // math.gcd(wanted, given)


def _entries(flow: DataFlow, shape: ir.Value | None) -> list[int | None]:
    """Return the numbers in a shape, with None for each part that is computed."""
    if (node := shape and shape.producer()) and is_onnx_op(node, "Concat"):
        return [entry for part in node.inputs for entry in _entries(flow, part)]
    array = flow.constant(shape)
    return [None] if array is None else [int(entry) for entry in array.flat]


def find_divisible_sizes(flow: DataFlow) -> set[int]:
    """Return a size that divides evenly, for each branch that tests the remainder of a size."""
    conditions = (operand(node, 0) for node in flow.nodes if is_onnx_op(node, "If"))
    divisors = (
        flow.constant(operand(node, 1))
        for node in _producers(flow, conditions)
        if is_onnx_op(node, "Mod")
        and any(is_onnx_op(n, "Shape", "Size") for n in _producers(flow, node.inputs[:1]))
    )
    return {int(n) for array in divisors if array is not None for n in array.flat if 1 < n < 2**31}


def _producers(flow: DataFlow, values: Iterable[ir.Value | None]) -> Iterator[ir.Node]:
    return filter(None, (value.producer() for value in flow.upstream(values, reads_elements)))
