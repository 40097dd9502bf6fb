"""Dequantized layers give the results of torch's quantized kernels."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.intrinsic import LinearReLU
from torch.ao.nn.quantized import dynamic

from trtrnn.export.pytorch.dequantize import dequantize
from trtrnn.nn.conversion import copy_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|quantize_per_tensor)")

LAYERS = {
    "LSTM": lambda: nn.LSTM(4, 5, 2, bidirectional=True, dropout=0.5),
    "GRU": lambda: nn.GRU(4, 5, 2, batch_first=True),
    "LSTMCell": lambda: nn.LSTMCell(4, 5),
    "GRUCell": lambda: nn.GRUCell(4, 5),
    "RNNCell": lambda: nn.RNNCell(4, 5, nonlinearity="relu"),
    "Linear": lambda: nn.Linear(4, 5),
    "Linear without bias": lambda: nn.Linear(4, 5, bias=False),
    "LinearReLU": lambda: LinearReLU(nn.Linear(4, 5), nn.ReLU()),
}
# An int8 kernel rounds its input too, and a float16 one only the weights.
CONFIGS = {
    "int8": (quantization.default_dynamic_qconfig, 2e-2),
    "per channel": (quantization.per_channel_dynamic_qconfig, 2e-2),
    "float16": (quantization.float16_dynamic_qconfig, 1e-5),
}


def quantized(layer, config):
    return quantization.quantize_dynamic(nn.Sequential(layer), {"0": config})


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_its_results(name, config):
    torch.manual_seed(0)
    config, tolerance = CONFIGS[config]
    model = quantized(LAYERS[name](), config)
    x = torch.randn(3, 4) if name.endswith("Cell") else torch.randn(6, 3, 4)
    floating, paths = dequantize(copy_of(model).cpu().eval())
    assert paths == ["0"]
    assert {p.dtype for p in floating.parameters()} == {torch.float32}
    torch.testing.assert_close(floating(x), model(x), rtol=0, atol=tolerance)


@pytest.mark.parametrize("cls", [nn.Embedding, nn.EmbeddingBag])
def test_an_embedding_keeps_its_results(cls):
    layer = quantized(cls(9, 4), quantization.float_qparams_weight_only_qconfig)[0]
    inputs = (torch.tensor([8, 0, 3, 3]), torch.tensor([0, 1]))[: 1 if cls is nn.Embedding else 2]
    floating, paths = dequantize(copy_of(layer))
    assert (type(floating), paths) == (cls, [""])
    torch.testing.assert_close(floating(*inputs), layer(*inputs))


def test_hooks_and_sharing_are_kept_and_other_layers_are_left():
    layer = quantized(nn.GRU(4, 4), quantization.float16_dynamic_qconfig)[0]
    layer.register_forward_hook(lambda module, args, output: -output[0])
    model, x = nn.Sequential(layer, nn.Linear(4, 4), layer), torch.randn(6, 3, 4)
    floating, paths = dequantize(copy_of(model))
    assert (paths, type(floating[2])) == (["0"], nn.GRU)
    torch.testing.assert_close(floating(x), model(x))


def test_a_subclass_with_its_own_forward_is_named():
    class Doubled(dynamic.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.raises(TypeError, match=r"head \(Doubled\) is a quantized layer with its own"):
        dequantize(nn.ModuleDict({"head": Doubled(2, 2)}))
