"""Exporting with `standard=True`, which writes ONNX's own operators only, and no functions.

A layer that ONNX has an operator for is traced as that operator. Every other layer is traced as
usual, and its fallback function is then inlined.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import RemoveUnusedOpsetsPass
from torch import Tensor, nn

from trtrnn.cell.pytorch.stand_ins import is_tracing
from trtrnn.export.graph.cell_layers import expand_cell
from trtrnn.export.graph.cell_nodes import is_cell
from trtrnn.export.graph.editing import Editor, make_names_unique
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.queries import is_onnx_op
from trtrnn.export.graph.stock import STOCK, Stock
from trtrnn.export.pytorch.redirection import redirected
from trtrnn.loops.whole_sequences import run_layer
from trtrnn.nn import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell

_LIFTED: dict[str, tuple[Stock, dict[str, Any]]] = {
    "lstm": (STOCK["LSTM"], {}),
    "gru": (STOCK["GRU"], {"linear_before_reset": 1}),
    "rnn_tanh": (STOCK["RNN"], {"activations": ["Tanh"]}),
    "rnn_relu": (STOCK["RNN"], {"activations": ["Relu"]}),
}


def lower(model: ir.Model) -> None:
    """Replace trtrnn's nodes with their fallback functions, which must be attached already."""
    has_functions = bool(model.functions)
    # A cell's function would bring along the branches of the other cells.
    if cells := list(filter(is_cell, model.graph.all_nodes())):
        editor = Editor(model)
        for node in cells:
            expand_cell(editor, node)
        make_names_unique(model)
        attach_functions(model)
    if has_functions:
        # This inlines them, and removes the branches that their attributes rule out.
        onnxscript.optimizer.optimize(model)
    editor = Editor(model)
    for node in list(model.graph):
        # Some runtimes take the weights of an LSTM, GRU or RNN only as initializers.
        if is_onnx_op(node, *STOCK):
            editor.fold_inputs(node)
    RemoveUnusedOpsetsPass()(model)


@contextlib.contextmanager
def stock_layers(model: nn.Module) -> Iterator[None]:
    """Within this block, make the model's layers trace as ONNX's LSTM, GRU or RNN if they can."""
    layers = [(module, form) for module in model.modules() if (form := _stock_of(module))]
    for module, (stock, attributes) in layers:
        emit = functools.partial(_layer, stock, attributes, module.hidden_size)
        vars(module)["_layer"] = functools.partial(_outside_a_step, emit, module._layer)

    def lifted_layer(kind: str, direction: str, x: Tensor, *rest: Any) -> Any:
        if x.dtype != torch.float32:
            return usual(kind, direction, x, *rest)
        return _layer(*_LIFTED[kind], rest[1].shape[1], x, *rest, direction=direction)

    try:
        with redirected(run_layer, lifted_layer) as usual:
            yield
    finally:
        for module, _ in layers:
            del vars(module)["_layer"]


def _outside_a_step(emit: Any, usual: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Emit ONNX's operator, unless a step of `scan` calls the cell, which joins its program."""
    return (usual if is_tracing() else emit)(*args, **kwargs)


def _stock_of(module: Any) -> tuple[Stock, dict[str, Any]] | None:
    """Return the ONNX operator that computes this layer and its attributes, or None."""
    # In 16 bits ONNX's operators would round the state, and ONNX Runtime lacks them in float64.
    if getattr(module, "proj_size", 0) or any(
        p.dtype != torch.float32 for p in module.parameters()
    ):
        return None
    if isinstance(module, LSTM | LSTMCell):
        return STOCK["LSTM"], {}
    if isinstance(module, GRU | GRUCell):
        return STOCK["GRU"], {"linear_before_reset": int(module.linear_before_reset)}
    if isinstance(module, RNN | RNNCell) and module.nonlinearity != "identity":
        directions = 2 if getattr(module, "bidirectional", False) else 1
        return STOCK["RNN"], {"activations": [module.nonlinearity.title()] * directions}
    return None


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _emit(
    name: str, inputs: Sequence[Any], attributes: dict[str, Any], **outputs: Any
) -> Sequence[Tensor]:
    """Add a node. Dynamo, which traces the branches of torch.cond, refuses torch's own function."""
    return torch.onnx.ops.symbolic_multi_out(name, inputs, attributes, **outputs)


def _layer(
    stock: Stock,
    attributes: dict[str, Any],
    hidden: Any,
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Any,
    bias_hh: Any,
    *states: Tensor,
    pad: Tensor | None = None,
    direction: str = "forward",
) -> Sequence[Tensor]:
    (steps, batch, _), directions = x.shape, 2 if direction == "both" else 1
    # A tensor of indices would be a constant, which torch cannot export inside torch.cond.
    order = [stock.gates.index(gate) for gate in range(len(stock.gates))]

    def reordered(parameter: Tensor) -> Tensor:
        blocks = torch.unflatten(parameter, 0, (directions, len(order), hidden))
        return torch.cat([blocks[:, gate] for gate in order], 1)

    bias = None if bias_ih is None else torch.cat([reordered(bias_ih), reordered(bias_hh)], 1)
    # A layer's padding comes from lengths, so it is all at the end.
    lengths = None if pad is None else (~pad).sum(0).int()
    y, *finals = _emit(
        stock.name,
        [x, reordered(weight_ih), reordered(weight_hh), bias, lengths, *states],
        attributes
        | {"hidden_size": hidden, "direction": "bidirectional" if directions == 2 else direction},
        dtypes=[x.dtype] * (1 + stock.states),
        shapes=[(steps, directions, batch, hidden), *[(directions, batch, hidden)] * stock.states],
    )
    if lengths is not None and states:  # Runtimes give a zero state for a row of length 0.
        empty = (lengths == 0)[:, None]
        finals = [torch.where(empty, *pair) for pair in zip(states, finals, strict=True)]
    return y.squeeze(1) if directions == 1 else torch.cat(y.unbind(1), 2), *finals
