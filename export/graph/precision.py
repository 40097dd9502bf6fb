"""Casting a float32 graph's products and recurrences to 16 bits, as autocast does.

Everything else stays float32: inputs, outputs, states, norms, softmax and masks.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.export.graph.editing import Editor, prune, replace
from trtrnn.export.graph.queries import LAYOUT_OPS, constant, default_opset, is_onnx_op
from trtrnn.native import DOMAIN, core

PRECISIONS = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}

_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_BFLOAT16_CONVOLUTIONS_OPSET = 22  # Convolutions take bfloat16 only from this opset on.


def autocast(model: ir.Model, dtype: ir.DataType) -> None:
    """Make the matrix products, convolutions and recurrences compute in `dtype`."""
    op_types: tuple[str, ...] = (*_PRODUCTS, *_CONVOLUTIONS)
    if dtype == ir.DataType.BFLOAT16 and default_opset(model) < _BFLOAT16_CONVOLUTIONS_OPSET:
        op_types = _PRODUCTS
    g = Editor(model)
    # Each graph has its own casts, since a branch cannot use those of another.
    for graph in list(model.graphs()):
        _Autocast(g, graph, dtype).run(op_types)
    separate_transposes(model)


def separate_transposes(model: ir.Model) -> None:
    """Put an idle Reshape between each float16 MatMul and a Transpose of three or more axes.

    ONNX Runtime 1.32 would otherwise crash on the CPU, while it tries to fuse the two.
    """
    products = [
        node
        for node in model.graph.all_nodes()
        if is_onnx_op(node, "MatMul")
        and any(v and v.dtype == ir.DataType.FLOAT16 for v in node.inputs)
    ]
    g = Editor(model)
    for product in products:
        for index, value in enumerate(product.inputs):
            node = value and value.producer()
            rank = len(node.attributes.get_ints("perm", ())) if node else 0
            if value and node and is_onnx_op(node, "Transpose") and rank > 2:
                g.before(product)
                same = g("Reshape", value, g.ints(*[0] * rank))
                same.type, same.shape = value.type, value.shape
                product.replace_input_with(index, same)


def rounded(array: NDArray[Any], dtype: ir.DataType, label: str) -> NDArray[Any]:
    """Return a weight in a 16-bit type, or raise a ValueError if it is beyond that type's range."""
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype.numpy())
    if (np.isinf(narrow) & np.isfinite(array)).any():
        raise ValueError(
            f"the weight {label} reaches {np.abs(array).max():.3g}, beyond the range of "
            f"{dtype.name.lower()}. Use another precision."
        )
    return narrow


class _Autocast:
    def __init__(self, g: Editor, graph: ir.Graph, dtype: ir.DataType) -> None:
        self._g, self._graph, self._dtype = g, graph, dtype
        self._casts: dict[ir.Value, ir.Value] = {}

    def run(self, op_types: tuple[str, ...]) -> None:
        for node in list(self._graph):
            inputs, outputs = self._ports_to_cast(node, op_types)
            if not inputs or any(
                v is None or v.dtype != ir.DataType.FLOAT for v in inputs.values()
            ):
                continue
            self._g.before(node)
            cast_inputs = [
                v and self._cast(v) if i in inputs else v for i, v in enumerate(node.inputs)
            ]
            for i, (old, new) in enumerate(
                zip(node.outputs, self._copy(node, cast_inputs, replaces=True), strict=True)
            ):
                if i in outputs:
                    self._casts[wide := self._g("Cast", new, to=int(ir.DataType.FLOAT))] = new
                    replace(old, wide)
                    new.dtype, new.shape = self._dtype, old.shape
                else:
                    replace(old, new)
            prune(node.outputs[0])

    def _ports_to_cast(
        self, node: ir.Node, op_types: tuple[str, ...]
    ) -> tuple[dict[int, ir.Value | None], list[int]]:
        """Return the inputs to cast, by index, and the indices of the outputs to cast back."""
        if is_onnx_op(node, *op_types):
            return dict(enumerate(node.inputs)), [0]
        op = core().plugins.get(node.op_type) if node.domain == DOMAIN else None
        # A node with one output is a Tile, whose input may be a state that must stay float32.
        if op is None or len(op.outputs) == 1:
            return {}, []
        inputs, outputs = (
            [i for i, port in enumerate(ports) if op.dtype_of(port, self._dtype) == self._dtype]
            for ports in (op.inputs, op.outputs)
        )
        return {i: node.inputs[i] for i in inputs}, outputs

    def _cast(self, value: ir.Value) -> ir.Value:
        """Return the value in 16 bits.

        A weight is stored in that type. A layout operator is repeated on 16-bit inputs.
        """
        if value not in self._casts:
            node = value.producer()
            if (array := constant(value)) is not None:
                cast = self._g.weight(
                    rounded(array, self._dtype, repr(value.name)), str(value.name)
                )
            elif node and self._needs_no_cast(value):
                data = _data_inputs(node)
                [cast] = self._copy(node, [self._cast(v) if v in data else v for v in node.inputs])
            else:
                cast = self._g("Cast", value, to=int(self._dtype))
            cast.dtype, cast.shape = self._dtype, value.shape
            self._casts[value] = cast
        return self._casts[value]

    def _needs_no_cast(self, value: ir.Value) -> bool:
        """Return whether the value only rearranges weights and values that exist in 16 bits."""
        if value in self._casts or value.is_initializer():
            return True
        node = value.producer()
        return bool(
            node
            and is_onnx_op(node, *LAYOUT_OPS)
            and all(map(self._needs_no_cast, _data_inputs(node)))
        )

    def _copy(
        self, node: ir.Node, inputs: list[ir.Value | None], *, replaces: bool = False
    ) -> list[ir.Value]:
        """Add the node again with other inputs. A copy that replaces it takes its name."""
        attributes, count = node.attributes.values(), len(node.outputs)
        copy = ir.Node(
            node.domain,
            node.op_type,
            inputs,
            attributes,
            num_outputs=count,
            name=node.name if replaces else None,
        )
        return list(self._g.add(copy).outputs)


def _data_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs whose elements a layout operator rearranges."""
    return list(filter(None, node.inputs if node.op_type == "Concat" else node.inputs[:1]))
