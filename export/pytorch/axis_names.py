"""Giving dynamic axes readable names, such as time, in place of PyTorch's symbols, such as s77."""

import re
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from trtrnn.export.graph.declarations import shape_of
from trtrnn.export.graph.queries import all_values, attributes_of, is_onnx_op
from trtrnn.export.graph.stock import STOCK
from trtrnn.native import DOMAIN, core

_SYMBOL = re.compile(r"\b[su]\d+\b")


def recurrent_axes(model: ir.Model) -> Iterator[tuple[str, int | str]]:
    """Yield ("time", size) and ("batch", size) for the first input of each recurrent node."""
    for node in model.graph.all_nodes():
        kinds = ["time", "batch"] if is_onnx_op(node, *STOCK) else []
        if node.domain == DOMAIN:
            op = core().nodes[node.op_type]
            rules, _ = op.rules(attributes_of(node, op))
            kinds = [axis.name for axis in rules[0].axes]
        sizes = shape_of(node.inputs[0]) if kinds else ()
        yield from (
            pair for pair in zip(kinds, sizes, strict=False) if pair[0] in ("time", "batch")
        )


def name_axes(model: ir.Model, given: Mapping[tuple[int, int], str | None]) -> None:
    """Rename the symbols in all of the model's shapes.

    `given` holds the user's names, by the indices of the input and the axis. Any other axis is
    called time or batch if a recurrence uses it so, and otherwise gets a name such as x_dim0.
    """
    graph = model.graph
    names = {str(shape_of(graph.inputs[i])[a]): name for (i, a), name in given.items() if name}
    fed = {size for value in graph.inputs for size in shape_of(value)}
    for kind, size in recurrent_axes(model):
        # After a strided convolution the size is an expression of the input's.
        symbols = set(_SYMBOL.findall(str(size)))
        if len(symbols) == 1 and (symbol := symbols.pop()) in fed and symbol not in names:
            # Two sequences of unrelated lengths must not be declared equal.
            earlier = sum(name.startswith(kind) for name in names.values())
            names[symbol] = f"{kind}_{earlier + 1}" if earlier else kind
    for value in (*graph.inputs, *graph.outputs):
        for axis, size in enumerate(shape_of(value)):
            for symbol in _SYMBOL.findall(str(size)):
                names.setdefault(symbol, f"{value.name}_dim{axis}")
    substitute(model, names)


def substitute(model: ir.Model, symbols: Mapping[str, str]) -> None:
    """Replace these symbols in every shape. An axis that becomes a number is then fixed."""

    def changed(dim: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(dim, int) or dim.value is None:
            return dim if isinstance(dim, int) else None
        text = _SYMBOL.sub(lambda symbol: symbols.get(symbol[0], symbol[0]), dim.value)
        return int(text) if text.isdigit() else text

    for value in all_values(model):
        if value.shape is not None:
            value.shape = ir.Shape(map(changed, value.shape))
