"""Moving the batch to the first axis of a model's inputs and outputs.

Triton batches requests only along the first axis, where most recurrent models have time.
"""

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
    """Return the permutation that moves the tensor's batch axis to the front."""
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
    """Add a Transpose at each of these inputs and outputs, so that callers see the batch first."""
    graph = model.graph
    moved = {spec.name: spec for spec in specs if not leads_with_batch(spec)}

    def make_outer(inner: ir.Value) -> tuple[ir.Value, list[int]]:
        """Return a batch-first value that takes over the name of `inner`, and the permutation."""
        spec = moved[str(inner.name)]
        inner.name = f"{spec.name}/as_exported"
        shape = ir.Shape(batch_first(spec).shape or ())
        return ir.Value(name=spec.name, type=inner.type, shape=shape), batch_first_order(spec)

    for index, inner in enumerate(graph.outputs):
        if inner.name in moved:
            outer, order = make_outer(inner)
            graph.append(ir.node("Transpose", [inner], {"perm": order}, outputs=[outer]))
            graph.outputs[index] = outer
    for index, inner in enumerate(graph.inputs):
        if inner.name in moved:
            outer, order = make_outer(inner)
            graph.inputs[index] = outer
            inverse = [order.index(axis) for axis in range(len(order))]
            node = ir.node("Transpose", [outer], {"perm": inverse}, outputs=[inner])
            graph.insert_before(graph[0], node)
