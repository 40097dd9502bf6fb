"""Giving dynamic axes readable names, such as time, in place of PyTorch's symbols, such as s77."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir

from trtrnn.export.graph.declarations import shape_of
from trtrnn.export.graph.queries import all_values, attributes_of, is_onnx_op
from trtrnn.export.graph.stock import STOCK
from trtrnn.export.pytorch.free_axes import Axis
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


def name_axes(model: ir.Model, given: Mapping[Axis, str]) -> None:
    """Rename the symbols in all of the model's shapes.

    An input axis that is not in `given` is called time or batch if a recurrent node uses it so, and
    otherwise gets a name such as x_dim0.
    """
    graph = model.graph
    names = {str(shape_of(graph.inputs[i])[dim]): name for (i, dim), name in given.items()}
    fed = {size for value in graph.inputs for size in shape_of(value)}
    for kind, size in recurrent_axes(model):
        # After a strided convolution the size is an expression of the input's.
        symbols = set(_SYMBOL.findall(str(size)))
        if len(symbols) == 1 and (symbol := symbols.pop()) in fed and symbol not in names:
            names[symbol] = numbered(kind, names.values())
    for value in (*graph.inputs, *graph.outputs):
        for axis, size in enumerate(shape_of(value)):
            for symbol in _SYMBOL.findall(str(size)):
                names.setdefault(symbol, f"{value.name}_dim{axis}")
    substitute(model, names)
    # The tracer may have written one of these as an expression, such as 2*s0.
    for (i, dim), name in given.items():
        sizes = shape_of(graph.inputs[i])
        graph.inputs[i].shape = ir.Shape([*sizes[:dim], name, *sizes[dim + 1 :]])


def numbered(kind: str, taken: Collection[str]) -> str:
    """Return time, or time_2 if that is taken, since unrelated axes must not be declared equal."""
    names = (f"{kind}_{n}" if n > 1 else kind for n in itertools.count(1))
    return next(name for name in names if name not in taken)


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
