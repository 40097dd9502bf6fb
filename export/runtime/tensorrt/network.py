"""Parsing an ONNX file into a TensorRT network, and finding what its nodes became."""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx.defs
import onnx_ir as ir

from trtrnn.export.base.specs import UNNAMED, Shape, TensorSpec
from trtrnn.export.base.text import shell_word
from trtrnn.export.graph.declarations import declared_dtype, declared_shape
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.queries import custom_nodes, is_fallback
from trtrnn.export.graph.storage import edited_bytes, read_outline
from trtrnn.export.runtime.tensorrt.backend import errors
from trtrnn.export.runtime.tensorrt.failure import Refusal, layer_name
from trtrnn.export.runtime.tensorrt.registry import Key

_ONNX_TYPES = {"HALF": "FLOAT16", "BF16": "BFLOAT16", "FP8": "FLOAT8E4M3FN", "FP4": "FLOAT4E2M1"}


def numpy_type(dtype: Any) -> np.dtype[Any]:
    """Return NumPy's type for a TensorRT type. TensorRT's own `nptype` lacks bfloat16."""
    return ir.DataType[_ONNX_TYPES.get(dtype.name, dtype.name)].numpy()


def named_shape(dims: Iterable[int], declared: Shape | None) -> Shape:
    """Return TensorRT's sizes, with each -1 replaced by the axis that the file declares."""
    sizes = tuple(dims)
    axes = declared if declared and len(declared) == len(sizes) else [UNNAMED] * len(sizes)
    return tuple(axis if size < 0 else size for size, axis in zip(sizes, axes, strict=True))


def refuse_float64(model: ir.Model, constants: Collection[str]) -> None:
    """Raise a TypeError for a float64 output, or a float64 input that is not given a constant."""
    inputs = [value for value in model.graph.inputs if value.name not in constants]
    for value in (*inputs, *model.graph.outputs):
        if declared_dtype(value) == ir.DataType.DOUBLE:
            raise TypeError(
                f"{value.name!r} is float64, which TensorRT lacks. Export the model in float32."
            )


class Network:
    """An ONNX file as TensorRT's parser reads it.

    trtrnn's nodes become plugin layers, except those named in `fallbacks`, which are built from
    their functions. If `native` is false, all of them are.

    An input's axis that is a number in `shapes` is static, whatever the file declares. The parser
    sees no profiles, and for some operators it needs the size.
    """

    def __init__(
        self,
        trt: Any,
        builder: Any,
        path: Path,
        *,
        native: bool,
        shapes: Mapping[str, Shape | None] | None = None,
        fallbacks: Collection[str] = (),
    ) -> None:
        # A plugin's node may be in the default domain, under a name that ONNX does not define.
        outline = read_outline(path, keep=lambda op_type: not onnx.defs.has(op_type))
        ports = (*outline.graph.inputs, *outline.graph.outputs)
        self._trt, self._shapes = trt, {value.name: declared_shape(value) for value in ports}
        self.definition = builder.create_network(
            1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        )
        # The parser owns the weights, so it must live until the build ends.
        self._parser = trt.OnnxParser(self.definition, errors(trt).logger)

        def falls_back(node: ir.Node) -> bool:
            return not native or layer_name(node) in fallbacks

        pinned = {
            value.name: shape
            for value in outline.graph.inputs
            if shapes
            and (shape := shapes.get(str(value.name))) not in (None, declared_shape(value))
        }

        def edit(model: ir.Model) -> None:
            for value in model.graph.inputs:
                if shape := pinned.get(value.name):
                    value.shape = ir.Shape(None if axis == UNNAMED else axis for axis in shape)
            # The parser builds a node from its function if it lacks this attribute.
            for node in filter(falls_back, custom_nodes(model)):
                node.attributes.pop("plugin_namespace", None)
            # The parser would misread the attributes in the functions of the first release.
            if any(map(is_fallback, model.functions.values())):
                attach_functions(model, renew=True)

        self._bytes = None
        if any(map(falls_back, custom_nodes(outline))):
            self._bytes = edited_bytes(path, edit)
        elif pinned:  # TensorRT takes some files that onnx_ir does not. Their axes stay dynamic.
            with contextlib.suppress(ValueError):
                self._bytes = edited_bytes(path, edit)
        if self._bytes:
            parsed = self._parser.parse(self._bytes, str(path))
        else:
            parsed = self._parser.parse_from_file(str(path))
        if not parsed:
            raise self._parser_refusal()

        layers = map(self.definition.get_layer, range(self.definition.num_layers))
        kinds = trt.LayerType.PLUGIN_V3, getattr(trt.LayerType, "PLUGIN_V2", None)
        self.plugin_layers = [layer.name for layer in layers if layer.type in kinds]
        wanted = [node.name or "" for node in custom_nodes(outline) if not falls_back(node)]
        _require_plugins(wanted, self.plugin_layers)
        functions = {(function.domain, function.name) for function in outline.functions.values()}
        self.function_layers = [
            layer_name(node)
            for node in outline.graph.all_nodes()
            if (node.domain, node.op_type) in functions
            and layer_name(node) not in self.plugin_layers
        ]
        # The parser renames the nodes inside a function, so any of them may have become a plugin.
        inner = [node for function in outline.functions.values() for node in function.all_nodes()]
        outer = [n for n in outline.graph.all_nodes() if layer_name(n) in self.plugin_layers]
        custom = [n for n in (*outer, *inner) if n.domain or not onnx.defs.has(n.op_type)]
        self.creators = sorted(set(map(_creator, custom)))

    def inputs(self) -> list[TensorSpec]:
        tensors = list(map(self.definition.get_input, range(self.definition.num_inputs)))
        for tensor in tensors:
            if tensor.is_shape_tensor:
                option = shell_word(f"{tensor.name}=VALUE")
                raise ValueError(
                    f"the values of input {tensor.name!r} decide a shape, and only ranges of "
                    f"shapes can be given. Fix it with --constant {option}, or take the size from "
                    "an input's shape."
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

    def _parser_refusal(self) -> Refusal:
        """Return the parser's first error. It is the innermost, and the others follow from it."""
        logged = errors(self._trt).take()
        if not self._parser.num_errors:
            return Refusal(logged, parsing=True)
        error = self._parser.get_error(0)
        return Refusal(
            error.desc(),
            node=error.node_name(),
            op_type=error.node_operator(),
            index=error.node(),
            parsing=True,
        )


def _creator(node: ir.Node) -> Key:
    """Return the name, version and namespace by which TensorRT looks up the node's plugin."""
    texts = {name: a.value for name, a in node.attributes.items() if isinstance(a.value, str)}
    return node.op_type, texts.get("plugin_version", "1"), texts.get("plugin_namespace", "")


def _require_plugins(nodes: Sequence[str], layers: Sequence[str]) -> None:
    """Raise unless each node became a plugin layer. TensorRT silently uses its function if not."""
    missed = [name for name in nodes if name and name not in layers]
    if missed or len(layers) < len(nodes):
        raise RuntimeError(
            f"the nodes {missed or nodes} did not all become plugin layers. Each needs the "
            "attribute plugin_namespace that trtrnn.export.to_onnx writes."
        )
