"""Calling ONNX's version converter, shape inference and reference evaluator on `onnx_ir` models."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.export.base.specs import Arrays

# A tensor with more elements is taken for a weight, whose values decide no shape or condition.
# A higher limit would copy and compute more, and a lower one would leave more shapes unknown.
MOST_SHAPE_ELEMENTS = 4096


def convert_version(model: ir.Model, opset: int) -> ir.Model:
    """Return a copy at another opset, or raise a ValueError. The copy loses all functions."""
    try:
        return _transformed(model, lambda p: onnx.version_converter.convert_version(p, opset))
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise ValueError(str(error)) from error


def infer_shapes(
    model: ir.Model, *, strict: bool = False, through_values: bool = False
) -> ir.Model:
    """Return a copy with inferred types and shapes. If `strict`, raise a TypeError on a conflict.

    With `through_values`, sizes are also followed through the tensors that hold them.
    `ShapeInferencePass` would change the model itself, and only log a conflict.
    """

    def infer(proto: onnx.ModelProto) -> onnx.ModelProto:
        return onnx.shape_inference.infer_shapes(
            proto, check_type=strict, strict_mode=strict, data_prop=through_values
        )

    try:
        return _transformed(model, infer)
    except onnx.shape_inference.InferenceError as error:
        raise (TypeError if strict else ValueError)(str(error)) from error


def fill_in_types(model: ir.Model) -> None:
    """Give each computed tensor that states no type the inferred one. Shapes stay as they are."""
    copies = infer_shapes(model).graph.all_nodes()
    for node, copy in zip(model.graph.all_nodes(), copies, strict=True):
        for value, inferred in zip(node.outputs, copy.outputs, strict=False):
            if value.type is None and isinstance(inferred.type, ir.TensorType):
                value.dtype = inferred.type.dtype
    for value in _initializers(model):
        if value.type is None and value.const_value is not None:
            value.dtype = value.const_value.dtype


def _transformed(
    model: ir.Model, function: Callable[[onnx.ModelProto], onnx.ModelProto]
) -> ir.Model:
    """Apply `function` to the model, and return a new model that shares the large weights.

    ONNX is given references in place of those weights, since it would copy them several times, and
    takes no message over 2 GiB.
    """
    weights: dict[str, tuple[ir.Value, ir.TensorProtocol]] = {}
    for value in _initializers(model):
        if (tensor := value.const_value) is not None and tensor.size > MOST_SHAPE_ELEMENTS:
            weights[key := f"trtrnn-withheld-{len(weights)}"] = value, tensor
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(key, 0, 0, tensor.dtype, shape=shape, name=key)
    try:
        proto = ir.serde.serialize_model(model)
    finally:
        for value, tensor in weights.values():
            value.const_value = tensor
    result = ir.serde.deserialize_model(function(proto))
    if (folder := _weight_folder(model)) is not None:
        ir.external_data.set_base_dir(result.graph, folder)
    for value in _initializers(result):
        if (
            isinstance(tensor := value.const_value, ir.ExternalTensor)
            and tensor.location in weights
        ):
            _, value.const_value = weights[str(tensor.location)]
    return result


def _initializers(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def _weight_folder(model: ir.Model) -> Any:
    """Return the folder to which external tensors are relative, which a proto does not record."""
    attributes = (a.value for node in model.graph.all_nodes() for a in node.attributes.values())
    tensors = (*(value.const_value for value in _initializers(model)), *attributes)
    return next((t.base_dir for t in tensors if type(t) is ir.ExternalTensor), None)


def infer_node(node: ir.Node, constants: Mapping[str, NDArray[Any]], opset: int) -> None:
    """State the types and shapes of a standard node's outputs, from those of its inputs.

    `constants` has the elements of any inputs that are known, by name.
    """
    types = {str(v.name): ir.serde.serialize_value(v).type for v in node.inputs if v}
    small = {
        name: onnx.numpy_helper.from_array(array, name)
        for name, array in constants.items()
        if array.size <= MOST_SHAPE_ELEMENTS
    }
    schema, proto = onnx.defs.get_schema(node.op_type, opset), ir.serde.serialize_node(node)
    found = onnx.shape_inference.infer_node_outputs(schema, proto, types, small)
    for value in node.outputs:
        value.type = ir.serde.deserialize_type_proto_for_type(found[str(value.name)])
        value.shape = ir.serde.deserialize_type_proto_for_shape(found[str(value.name)])


def evaluate_node(node: ir.Node, inputs: Mapping[str, Any], opset: int) -> list[NDArray[Any]]:
    """Compute the outputs of a standard node in NumPy, from its inputs by name."""
    evaluator = _evaluator(ir.serde.serialize_node(node), opsets={"": opset})
    try:
        return [np.asarray(result) for result in evaluator.run(None, dict(inputs))]
    except (TypeError, IndexError) as error:
        raise ValueError(f"the inputs of node {node.name!r} do not fit {node.op_type}") from error


def evaluate_model(model: ir.Model, inputs: Arrays, new_ops: Sequence[type]) -> Arrays:
    """Compute a model's outputs in NumPy. The classes in `new_ops` replace ONNX's operators."""
    # The evaluator would not use `new_ops` inside a function.
    proto = onnx.inliner.inline_local_functions(ir.serde.serialize_model(model))
    evaluator = _evaluator(proto, new_ops=list(new_ops))
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))


def _evaluator(proto: onnx.ModelProto | onnx.NodeProto, **options: Any) -> Any:
    from onnx.reference import ReferenceEvaluator  # This import takes a second.

    return ReferenceEvaluator(proto, **options)
