"""Tracing a function with PyTorch's older exporter, `torch.onnx.export(dynamo=False)`.

It writes whatever Python reads from a tensor into the graph as a constant, and calls any axis
dynamic that it is asked to. So only verification can tell whether its graph is right.
"""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn

from trtrnn.export.base.temporary import temporary_folder
from trtrnn.export.graph.onnx_api import infer_shapes
from trtrnn.export.graph.queries import all_values
from trtrnn.export.graph.storage import read_model
from trtrnn.export.pytorch.eager import has_script
from trtrnn.export.pytorch.free_axes import FreeAxis
from trtrnn.export.pytorch.node_names import name_nodes
from trtrnn.export.pytorch.quiet import quiet
from trtrnn.export.pytorch.tracing import Function, Surroundings, distinct, export_error

_OPSET = 20  # This is the last that the exporter knows.


def trace_with_torchscript(
    function: Function,
    owner: nn.Module,
    tensors: Sequence[Tensor],
    dynamic: Collection[FreeAxis],
    surroundings: Surroundings,
) -> ir.Model:
    """Trace `function` as `trace` does, with a symbol such as s0 for each dynamic size."""
    ranks: list[int] = []

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = owner

        def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
            # The exporter has turned this on, and would print the whole graph if it failed.
            torch._C._jit_set_onnx_log_enabled(False)
            with surroundings(inputs):
                results = function([tensor.clone() for tensor in inputs])
            ranks[:] = [result.dim() for result in results]
            return tuple(results)

    names = [f"trtrnn_input_{i}" for i in range(len(tensors))]
    symbols: dict[tuple[FreeAxis, int], str] = {}
    axes: dict[str, dict[int, str]] = {name: {} for name in names}
    for free in dynamic:
        for axis in free.rates:
            symbol = symbols.setdefault((free, axis.size_in(tensors)), f"s{len(symbols)}")
            axes[names[axis.input]][axis.dim] = symbol
    with temporary_folder() as folder:
        try:
            with quiet():
                flat, inputs = Flat().eval(), tuple(distinct(tensors))
                torch.onnx.export(
                    # The exporter's own tracer cannot call a scripted module.
                    torch.jit.trace(flat, inputs, check_trace=False) if has_script(owner) else flat,
                    inputs,
                    str(file := Path(folder, "model.onnx")),
                    input_names=names,
                    dynamic_axes=axes,
                    opset_version=_OPSET,
                    dynamo=False,
                )
        except Exception as error:
            raise export_error(error) from error
        model = ir.external_data.load_to_model(read_model(file))

    _restore_unused_inputs(model.graph, tensors, axes)
    _separate_outputs(model.graph)
    paths = {re.sub(r"[./]", "/", path): path for path, _ in owner.named_modules()}
    name_nodes(model, lambda node: _path_of(node, paths))
    return _with_honest_shapes(model, ranks, set(symbols.values()))


def _restore_unused_inputs(
    graph: ir.Graph, tensors: Sequence[Tensor], axes: dict[str, dict[int, str]]
) -> None:
    kept = {value.name: value for value in graph.inputs}
    graph.inputs.clear()
    for (name, symbols), tensor in zip(axes.items(), tensors, strict=True):
        shape = [symbols.get(dim, size) for dim, size in enumerate(tensor.shape)]
        graph.inputs.append(kept.get(name) or ir.val(name, ir.tensor(tensor).dtype, shape))


def _separate_outputs(graph: ir.Graph) -> None:
    """Give an output a value of its own if it is also an input, a weight or an earlier output."""
    for i, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:i]:
            copy = ir.Value(name=f"trtrnn_output_{i}", type=value.type)
            graph.append(ir.node("Identity", [value], outputs=[copy]))
            graph.outputs[i] = copy


def _path_of(node: ir.Node, paths: dict[str, str]) -> str | None:
    """Read a name such as /model/blocks.0/rnn_1/LSTM, in which _1 marks a second call."""
    path = None
    for scope in (node.name or "").split("/")[2:-1]:
        parent = path or ""
        for name in (scope, re.sub(r"_\d+$", "", scope)):
            # The scope of an item of a Sequential repeats the name of that Sequential.
            options = (f"{parent}.{name}", f"{parent}.{name.rpartition('.')[2]}")
            if found := next(filter(None, (paths.get(_key(o)) for o in options)), None):
                path = found
                break
    return path if path or not node.name else ""


def _key(path: str) -> str:
    return path.strip(".").replace(".", "/")


def _with_honest_shapes(model: ir.Model, ranks: Sequence[int], symbols: set[str]) -> ir.Model:
    """Replace the exporter's shapes, which often hold the example's sizes, by inferred ones."""
    for value in all_values(model):
        if value.producer() and isinstance(value.type, ir.TensorType):
            value.shape = None
    model = infer_shapes(model)
    for i, (value, rank) in enumerate(zip(model.graph.outputs, ranks, strict=True)):
        dims = value.shape if value.shape and len(value.shape) == rank else [None] * rank
        value.shape = ir.Shape(
            dim if isinstance(dim, int) or str(dim) in symbols else f"u{100 * i + axis}"
            for axis, dim in enumerate(dims)
        )
    return model
