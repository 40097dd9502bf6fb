"""Replacing the layers that torch has quantized dynamically by floating-point ones.

No exporter can trace their packed weights. The new layers hold the same rounded weights, but do not
round their inputs, so the results of an int8 layer change a little.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.nn import quantized
from torch.ao.nn.intrinsic.quantized.dynamic import LinearReLU
from torch.ao.nn.quantized import dynamic

# This is a floating-point layer with no values yet, and its parameters by name.
Twin = tuple[nn.Module, dict[str, Tensor]]


def dequantize(model: nn.Module) -> tuple[nn.Module, list[str]]:
    """Make each dynamically quantized layer a floating-point one, in place.

    Returns:
        The model, and the paths of those layers. The path of the model itself is "".
    """
    paths = []
    for path, module in list(model.named_modules()):
        base: Any = next((cls for cls in type(module).__mro__ if cls in _TWINS), None)
        if base is None:
            continue
        if type(module).forward is not base.forward:
            raise TypeError(
                f"{path or 'the model'} ({type(module).__name__}) is a quantized layer with its "
                "own forward, which cannot be exported. Export the model that was not quantized."
            )
        twin, weights = _TWINS[base](module)
        twin.load_state_dict({k: w.detach().dequantize() for k, w in weights.items()}, assign=True)
        _become(module, twin.train(module.training))
        paths.append(path)
    return model, paths


def _become(module: nn.Module, twin: nn.Module) -> None:
    """Turn the module into its twin, so that it keeps its hooks and every reference to it."""
    hooks = {key: value for key, value in vars(module).items() if "_hook" in key}
    own = {
        key: value
        for key, value in vars(module).items()
        if key not in twin._parameters and not isinstance(value, torch.ScriptObject)
    }
    module.__class__, module.__dict__ = type(twin), own | vars(twin) | hooks


def _layers(layer: Any) -> Twin:
    twin = getattr(nn, layer.mode)(
        layer.input_size,
        layer.hidden_size,
        layer.num_layers,
        batch_first=layer.batch_first,
        dropout=layer.dropout if layer.num_layers > 1 else 0,
        bidirectional=layer.bidirectional,
        device="meta",
    )
    return twin, layer.get_weight() | layer.get_bias()


def _cell(cell: Any) -> Twin:
    options = {"nonlinearity": cell.nonlinearity} if isinstance(cell, dynamic.RNNCell) else {}
    cls = (
        nn.RNNCell if options else nn.GRUCell if isinstance(cell, dynamic.GRUCell) else nn.LSTMCell
    )
    twin = cls(cell.input_size, cell.hidden_size, cell.bias, device="meta", **options)
    # The kernels of a cell add the packed biases, not its attributes of the same names.
    return twin, cell.get_weight() | (cell.get_bias() if cell.bias else {})


class _LinearReLU(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).relu()


def _linear(layer: Any) -> Twin:
    weight, bias = layer.weight(), layer.bias()
    cls = _LinearReLU if isinstance(layer, LinearReLU) else nn.Linear
    twin = cls(layer.in_features, layer.out_features, bias is not None, device="meta")
    return twin, {"weight": weight} | ({} if bias is None else {"bias": bias})


def _embedding(layer: Any) -> Twin:
    twin = nn.Embedding(layer.num_embeddings, layer.embedding_dim, device="meta")
    return twin, {"weight": layer.weight()}


def _embedding_bag(layer: Any) -> Twin:
    # The quantized kernel sums, whatever the layer's `mode` is.
    twin = nn.EmbeddingBag(
        layer.num_embeddings,
        layer.embedding_dim,
        mode="sum",
        include_last_offset=layer.include_last_offset,
        device="meta",
    )
    return twin, {"weight": layer.weight()}


_TWINS: dict[Any, Callable[[Any], Twin]] = {
    dynamic.LSTM: _layers,
    dynamic.GRU: _layers,
    dynamic.LSTMCell: _cell,
    dynamic.GRUCell: _cell,
    dynamic.RNNCell: _cell,
    dynamic.Linear: _linear,
    LinearReLU: _linear,
    quantized.Embedding: _embedding,
    quantized.EmbeddingBag: _embedding_bag,
}
