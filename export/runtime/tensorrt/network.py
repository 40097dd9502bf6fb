"""Parsing an ONNX file into a TensorRT network, and finding what its nodes became."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trtrnn.export.base.specs import UNNAMED, Shape, TensorSpec
from trtrnn.export.graph.nodes import custom_nodes, nested_nodes
from trtrnn.export.graph.ports import declared_shapes
from trtrnn.export.runtime.tensorrt.backend import errors
from trtrnn.export.runtime.tensorrt.failure import Refusal
from trtrnn.export.runtime.tensorrt.registry import Key

_ONNX_TYPES = {"HALF": "FLOAT16", "BF16": "BFLOAT16", "FP8": "FLOAT8E4M3FN", "FP4": "FLOAT4E2M1"}


def numpy_type(dtype: Any) -> np.dtype[Any]:
    """Through ONNX, since TensorRT's own `nptype` lacks bfloat16."""
    number = onnx.TensorProto.DataType.Value(_ONNX_TYPES.get(dtype.name, dtype.name))
    return onnx.helper.tensor_dtype_to_np_dtype(number)


def named_shape(dims: Iterable[int], declared: Shape | None) -> Shape:
    """TensorRT's sizes, with the declared axis wherever it says -1."""
    sizes = tuple(dims)
    axes = declared if declared and len(declared) == len(sizes) else [UNNAMED] * len(sizes)
    return tuple(axis if size < 0 else size for size, axis in zip(sizes, axes, strict=True))


def _layer_name(node: onnx.NodeProto) -> str:
    return node.name or f"node_of_{node.output[0]}"


def refuse_float64(model: onnx.ModelProto, constants: Collection[str]) -> None:
    inputs = [value for value in model.graph.input if value.name not in constants]
    for value in (*inputs, *model.graph.output):
        if value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            raise TypeError(
                f"{value.name!r} is float64, which TensorRT lacks. Export the model in float32."
            )


class Network:
    """The nodes named in `fallbacks`, or with `native` off all of trtrnn's, are built from their
    functions. That edits `model`.
    """

    def __init__(
        self,
        trt: Any,
        builder: Any,
        model: onnx.ModelProto,
        path: Path,
        *,
        native: bool,
        fallbacks: Collection[str] = (),
    ) -> None:
        self._trt, self._shapes = trt, declared_shapes(model)
        self.definition = builder.create_network(
            1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        )
        # It owns the weights until the build ends.
        self._parser = trt.OnnxParser(self.definition, errors(trt).logger)
        unmarked = [n for n in custom_nodes(model) if not native or _layer_name(n) in fallbacks]
        if native and not unmarked:
            parsed = self._parser.parse_from_file(str(path))
        else:
            _unmark_plugins(unmarked)
            self._bytes = model.SerializeToString()
            parsed = self._parser.parse(self._bytes, str(path))
        if not parsed:
            raise self._parser_refusal(model)

        layers = map(self.definition.get_layer, range(self.definition.num_layers))
        kinds = trt.LayerType.PLUGIN_V3, getattr(trt.LayerType, "PLUGIN_V2", None)
        self.plugin_layers = [layer.name for layer in layers if layer.type in kinds]
        if native:
            wanted = [n.name for n in custom_nodes(model) if _layer_name(n) not in fallbacks]
            _require_plugins(wanted, self.plugin_layers)
        functions = {(function.domain, function.name) for function in model.functions}
        self.function_layers = [
            _layer_name(node)
            for node in nested_nodes(model.graph.node)
            if (node.domain, node.op_type) in functions
            and _layer_name(node) not in self.plugin_layers
        ]
        # The parser renames a function's nodes, so of those any that names a creator may be in use.
        inner = [node for function in model.functions for node in nested_nodes(function.node)]
        outer = [n for n in nested_nodes(model.graph.node) if _layer_name(n) in self.plugin_layers]
        custom = [n for n in (*outer, *inner) if n.domain or not onnx.defs.has(n.op_type)]
        self.creators = sorted(set(map(_creator, custom)))

    def inputs(self) -> list[TensorSpec]:
        tensors = list(map(self.definition.get_input, range(self.definition.num_inputs)))
        for tensor in tensors:
            if tensor.is_shape_tensor:
                raise ValueError(
                    f"the values of input {tensor.name!r} decide a shape, and only ranges of "
                    f"shapes can be given. Fix it with --constant {tensor.name}=VALUE, or take the "
                    "size from an input's shape."
                )
        return list(map(self._spec, tensors))

    def outputs(self) -> list[TensorSpec]:
        tensors = map(self.definition.get_output, range(self.definition.num_outputs))
        return list(map(self._spec, tensors))

    def _spec(self, tensor: Any) -> TensorSpec:
        # The bindings mark a shape that TensorRT could not work out with a negative length.
        if tensor.shape.__len__() < 0:
            reason = errors(self._trt).take()
            raise Refusal(f"no shape for {tensor.name!r}: {reason}", parsing=True)
        shape = named_shape(tensor.shape, self._shapes.get(tensor.name))
        return TensorSpec(tensor.name, numpy_type(tensor.dtype), shape)

    def _parser_refusal(self, model: onnx.ModelProto) -> Refusal:
        """The first error is the innermost, and the others follow from it."""
        logged = errors(self._trt).take()
        if not self._parser.num_errors:
            return Refusal(logged, parsing=True)
        error = self._parser.get_error(0)
        name, op_type = error.node_name(), error.node_operator()
        if not name:  # then the parser gives only the node's index in its own graph
            graphs = [
                model.graph,
                *(a.g for n in nested_nodes(model.graph.node) for a in n.attribute),
            ]
            nodes = [g.node[error.node()] for g in graphs if 0 <= error.node() < len(g.node)]
            name = next((_layer_name(n) for n in nodes if n.op_type == op_type and not n.name), "")
        return Refusal(error.desc(), node=name, op_type=op_type, parsing=True)


def _creator(node: onnx.NodeProto) -> Key:
    texts = {attribute.name: attribute.s.decode(errors="replace") for attribute in node.attribute}
    return node.op_type, texts.get("plugin_version", "1"), texts.get("plugin_namespace", "")


def _unmark_plugins(nodes: Iterable[onnx.NodeProto]) -> None:
    for node in nodes:
        marks = [a for a in node.attribute if a.name == "plugin_namespace"]
        if marks:
            node.attribute.remove(marks[0])


def _require_plugins(nodes: Sequence[str], layers: Sequence[str]) -> None:
    """TensorRT builds a node's fallback function as a loop, silently, if it misses the plugin."""
    missed = [name for name in nodes if name and name not in layers]
    if missed or len(layers) < len(nodes):
        raise RuntimeError(
            f"the nodes {missed or nodes} did not all become plugin layers. Each needs the "
            "attribute plugin_namespace that trtrnn.export.to_onnx writes."
        )
