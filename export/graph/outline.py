"""Deserializing only the part of an ONNX file that loading, checking and describing it need.

`onnx_ir` takes about as long to deserialize a whole model as ONNX Runtime takes to open it. It
also refuses files with maps and drops sparse initializers, and its objects keep the weights in
memory until the garbage collector next runs. An outline avoids all three.
"""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx
import onnx_ir as ir

_Scope = ChainMap[str, onnx.ValueInfoProto | onnx.TensorProto]

_PLAIN_ATTRIBUTES = (
    onnx.AttributeProto.INT,
    onnx.AttributeProto.INTS,
    onnx.AttributeProto.FLOAT,
    onnx.AttributeProto.FLOATS,
)


def deserialize_outline(proto: onnx.ModelProto, keep: Callable[[str], bool]) -> ir.Model:
    """Return the model's outline, as `storage.read_outline` describes it."""
    function_names = {function.name for function in proto.functions}

    def wanted(node: onnx.NodeProto) -> bool:
        return bool(node.domain) or node.op_type in function_names or keep(node.op_type)

    scope = _scope(proto.graph, ChainMap())
    weights = {tensor.name for tensor in proto.graph.initializer}
    graph = ir.Graph(
        [_declared(info) for info in proto.graph.input if info.name not in weights],
        [_value(info.name, scope) for info in proto.graph.output],
        nodes=_nodes(proto.graph.node, scope, wanted),
        opset_imports=ir.serde.deserialize_opset_import(proto.opset_import),
    )
    functions = []
    for function in proto.functions:
        scope = ChainMap({info.name: info for info in function.value_info})
        body = ir.Graph([], [], nodes=_nodes(function.node, scope, wanted))
        functions.append(
            ir.Function(
                function.domain, function.name, function.overload, graph=body, attributes=()
            )
        )
    metadata = ir.serde.deserialize_metadata_props(proto.metadata_props)
    return ir.Model(
        graph, ir_version=proto.ir_version, functions=functions, metadata_props=metadata
    )


def _scope(graph: onnx.GraphProto, outer: _Scope) -> _Scope:
    declarations: Sequence[onnx.ValueInfoProto | onnx.TensorProto]
    declarations = (*graph.input, *graph.value_info, *graph.output, *graph.initializer)
    return outer.new_child({declaration.name: declaration for declaration in declarations})


def _value(name: str, scope: _Scope) -> ir.Value:
    return _declared(scope[name]) if name in scope else ir.Value(name=name)


def _declared(info: onnx.ValueInfoProto | onnx.TensorProto) -> ir.Value:
    if isinstance(info, onnx.TensorProto):
        info = onnx.helper.make_tensor_value_info(info.name, info.data_type, info.dims)
    try:
        return ir.serde.deserialize_value_info_proto(info, None)
    except ir.serde.SerdeError:  # onnx_ir has no class for this type.
        return ir.Value(name=info.name, type=ir.OpaqueType(name=info.type.WhichOneof("value")))


def _nodes(
    protos: Iterable[onnx.NodeProto], scope: _Scope, wanted: Callable[[onnx.NodeProto], bool]
) -> list[ir.Node]:
    nodes = []
    for proto in protos:
        subgraphs = [
            ir.AttrGraph(a.name, ir.Graph([], [], nodes=inner))
            for a in proto.attribute
            if a.HasField("g") and (inner := _nodes(a.g.node, _scope(a.g, scope), wanted))
        ]
        if subgraphs or wanted(proto):
            node = ir.Node(
                proto.domain,
                proto.op_type,
                [_value(name, scope) if name else None for name in proto.input],
                [*_attributes(proto), *subgraphs],
                overload=proto.overload,
                outputs=[ir.Value(name=name) for name in proto.output],
                name=proto.name,
            )
            nodes.append(node)
    return nodes


def _attributes(node: onnx.NodeProto) -> Iterator[ir.Attr]:
    for attribute in node.attribute:
        if attribute.type in _PLAIN_ATTRIBUTES:
            yield ir.serde.deserialize_attribute(attribute)
        elif attribute.type == onnx.AttributeProto.STRING and not attribute.ref_attr_name:
            # A custom operator may keep arbitrary bytes in a string.
            yield ir.AttrString(attribute.name, attribute.s.decode(errors="replace"))
