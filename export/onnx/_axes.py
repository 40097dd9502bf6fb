"""Renaming the exporter's symbols (s77) after the axes that they feed (time)."""

import re
from collections.abc import Iterator

import onnx

from trtrnn.export.onnx._model import attributes_of, custom_nodes, declared_shapes
from trtrnn.native import core


def dimensions(model: onnx.ModelProto) -> Iterator[onnx.TensorShapeProto.Dimension]:
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        yield from value.type.tensor_type.shape.dim


def name_axes(model: onnx.ModelProto) -> None:
    shapes = declared_shapes(model)
    names: dict[str, str] = {}
    for node in custom_nodes(model):
        op = core().nodes[node.op_type]
        rule = op.rules(attributes_of(node, op))[0][0]
        for symbol, axis in zip(map(str, shapes.get(node.input[0], ())), rule.axes, strict=False):
            if symbol.isidentifier() and symbol not in names and axis.name in ("time", "batch"):
                # Two sequences of unrelated lengths must not be declared equal.
                earlier = sum(name.startswith(axis.name) for name in names.values())
                names[symbol] = f"{axis.name}_{earlier + 1}" if earlier else axis.name
    for dim in dimensions(model):
        if dim.dim_param:
            dim.dim_param = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), dim.dim_param)
