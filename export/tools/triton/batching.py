"""Triton joins requests along the first axis only, and most recurrent models have time there."""

from collections.abc import Sequence

import onnx_ir as ir

from trtrnn.export.base.specs import TensorSpec, is_batch, shape_text


def _batch_axes(spec: TensorSpec) -> list[int]:
    return [
        i for i, axis in enumerate(spec.shape or ()) if isinstance(axis, str) and is_batch(axis)
    ]


def leads_with_batch(spec: TensorSpec) -> bool:
    return _batch_axes(spec) == [0]


def batch_first_order(spec: TensorSpec) -> list[int]:
    """The permutation that moves the batch to the front."""
    axes, shape = _batch_axes(spec), spec.shape or ()
    if len(axes) != 1:
        raise ValueError(
            f"to batch requests, {spec.name!r} must have one dynamic axis named batch, "
            f"got {shape_text(shape)}. Leave out --max-batch-size."
        )
    return axes + [axis for axis in range(len(shape)) if axis not in axes]


def batch_first(spec: TensorSpec) -> TensorSpec:
    shape = spec.shape or ()
    return spec._replace(shape=tuple(shape[axis] for axis in batch_first_order(spec)))


def move_batch_first(model: ir.Model, specs: Sequence[TensorSpec]) -> None:
    """Transpose these inputs and outputs at the graph's edge. They keep their names."""
    graph = model.graph
    moved = {spec.name: spec for spec in specs if not leads_with_batch(spec)}

    def outer_twin(inner: ir.Value) -> tuple[ir.Value, list[int]]:
        spec = moved[str(inner.name)]
        inner.name = f"{spec.name}/as_exported"
        shape = ir.Shape(batch_first(spec).shape or ())
        return ir.Value(name=spec.name, type=inner.type, shape=shape), batch_first_order(spec)

    for index, inner in enumerate(graph.outputs):
        if inner.name in moved:
            outer, order = outer_twin(inner)
            graph.append(ir.node("Transpose", [inner], {"perm": order}, outputs=[outer]))
            graph.outputs[index] = outer
    for index, inner in enumerate(graph.inputs):
        if inner.name in moved:
            outer, order = outer_twin(inner)
            graph.inputs[index] = outer
            back = [order.index(axis) for axis in range(len(order))]
            node = ir.node("Transpose", [outer], {"perm": back}, outputs=[inner])
            graph.insert_before(graph[0], node)
