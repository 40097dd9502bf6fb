"""Casting a float32 graph's heavy operators to 16 bits, as autocast does.

Everything else stays float32: inputs, outputs, states, norms, softmax and masks.
"""

import numpy as np
import onnx_ir as ir

from trtrnn.export.graph.editing import LAYOUT_OPS, Editor, constant, is_stock, prune, replace
from trtrnn.native import DOMAIN, core

PRECISIONS = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}

_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_BFLOAT16_CONVOLUTIONS_OPSET = 22


def narrow(model: ir.Model, dtype: ir.DataType) -> None:
    if dtype == ir.DataType.BFLOAT16 and model.opset_imports[""] < _BFLOAT16_CONVOLUTIONS_OPSET:
        _Narrowing(model, dtype).run(_PRODUCTS)
    else:
        _Narrowing(model, dtype).run((*_PRODUCTS, *_CONVOLUTIONS))


class _Narrowing:
    def __init__(self, model: ir.Model, dtype: ir.DataType) -> None:
        self._model, self._dtype, self._g = model, dtype, Editor(model)
        self._twins: dict[ir.Value, ir.Value] = {}

    def run(self, heavy: tuple[str, ...]) -> None:
        for node in list(self._model.graph):
            inputs, outputs = self._data_ports(node, heavy)
            if not inputs or any(
                v is None or v.dtype != ir.DataType.FLOAT for v in inputs.values()
            ):
                continue
            self._g.before(node)
            narrowed = [
                v and self._twin(v) if i in inputs else v for i, v in enumerate(node.inputs)
            ]
            for i, (old, new) in enumerate(
                zip(node.outputs, self._copy(node, narrowed), strict=True)
            ):
                if i in outputs:
                    self._twins[wide := self._g("Cast", new, to=int(ir.DataType.FLOAT))] = new
                    replace(old, wide)
                    new.dtype, new.shape = self._dtype, old.shape
                else:
                    replace(old, new)
            prune(node.outputs[0])

    def _data_ports(
        self, node: ir.Node, heavy: tuple[str, ...]
    ) -> tuple[dict[int, ir.Value | None], list[int]]:
        if is_stock(node, *heavy):
            return dict(enumerate(node.inputs)), [0]
        op = core().nodes[node.op_type] if node.domain == DOMAIN else None
        if op is None or len(op.outputs) == 1:  # no recurrence; what is tiled may be a state
            return {}, []
        inputs, outputs = (
            [i for i, port in enumerate(ports) if op.dtype_of(port, self._dtype) == self._dtype]
            for ports in (op.inputs, op.outputs)
        )
        return {i: node.inputs[i] for i in inputs}, outputs

    def _twin(self, value: ir.Value) -> ir.Value:
        """The value in 16 bits. Weights are stored so, and rearranged afterwards."""
        if value not in self._twins:
            node = value.producer()
            if (array := constant(value)) is not None:
                twin = self._g.weight(self._rounded(array, value), str(value.name))
            elif node and self._comes_narrow(value):
                moved = _moved(node)
                [twin] = self._copy(node, [self._twin(v) if v in moved else v for v in node.inputs])
            else:
                twin = self._g("Cast", value, to=int(self._dtype))
            twin.dtype, twin.shape = self._dtype, value.shape
            self._twins[value] = twin
        return self._twins[value]

    def _comes_narrow(self, value: ir.Value) -> bool:
        if value in self._twins or value.is_initializer():
            return True
        node = value.producer()
        return bool(
            node and is_stock(node, *LAYOUT_OPS) and all(map(self._comes_narrow, _moved(node)))
        )

    def _rounded(self, array: np.ndarray, value: ir.Value) -> np.ndarray:
        with np.errstate(over="ignore"):
            rounded = array.astype(self._dtype.numpy())
        if (np.isinf(rounded) & np.isfinite(array)).any():
            raise ValueError(
                f"the weight {value.name!r} reaches {np.abs(array).max():.3g}, beyond the range of "
                f"{self._dtype.name.lower()}. Use another precision."
            )
        return rounded

    def _copy(self, node: ir.Node, inputs: list[ir.Value | None]) -> list[ir.Value]:
        attributes, count = node.attributes.values(), len(node.outputs)
        copy = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=count)
        return list(self._g.add(copy).outputs)


def _moved(node: ir.Node) -> list[ir.Value]:
    return list(filter(None, node.inputs if node.op_type == "Concat" else node.inputs[:1]))
