"""The types and shapes that a graph declares for its inputs, outputs and other values."""

import numpy as np
import onnx
import onnx_ir as ir

from trtrnn.export.base.specs import UNNAMED, Shape, TensorSpec


def shape_of(value: ir.Value | None) -> Shape:
    dims = value.shape if value and value.shape else ()
    return [dim if isinstance(dim, int) else dim.value or UNNAMED for dim in dims]


def declared_shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    """Of those tensors of the main graph that state one."""
    graph = model.graph
    typed = [(v.name, v.type.tensor_type) for v in (*graph.input, *graph.value_info, *graph.output)]
    shapes = {name: tuple(map(_size, t.shape.dim)) for name, t in typed if t.HasField("shape")}
    return shapes | {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dim.dim_param or UNNAMED


def input_specs(model: onnx.ModelProto) -> list[TensorSpec]:
    weights, shapes = {tensor.name for tensor in model.graph.initializer}, declared_shapes(model)
    specs = []
    for value in model.graph.input:
        if not value.type.tensor_type.elem_type:
            kind = value.type.WhichOneof("value")
            raise ValueError(f"input {value.name!r} must be a tensor, got {kind}")
        if value.name not in weights:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            specs.append(TensorSpec(value.name, dtype, shapes.get(value.name)))
    return specs


def declared_types(model: onnx.ModelProto) -> dict[str, int]:
    graph = model.graph
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}


def output_specs(model: onnx.ModelProto) -> list[TensorSpec]:
    """An output that is no tensor, or states no type, has the type `object`."""
    shapes, to_numpy = declared_shapes(model), onnx.helper.tensor_dtype_to_np_dtype
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.output}
    return [
        TensorSpec(name, to_numpy(kind) if kind else np.dtype(object), shapes.get(name))
        for name, kind in types.items()
    ]
