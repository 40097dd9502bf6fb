"""Tests that compare the result of trtrnn.convert with the original model."""

import copy
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import trtrnn
from tests.support.sru_package import IGNORE_ITS_WARNINGS, sru_package
from trtrnn.nn.conversion import conversions

pytestmark = pytest.mark.filterwarnings(IGNORE_ITS_WARNINGS)

LAYERS = {
    "LSTM": lambda: nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3),
    "GRU": lambda: nn.GRU(4, 5, batch_first=True),
    "RNN": lambda: nn.RNN(4, 5, nonlinearity="relu", bias=False),
    "LSTMCell": lambda: nn.LSTMCell(4, 5),
    "GRUCell": lambda: nn.GRUCell(4, 5),
    "RNNCell": lambda: nn.RNNCell(4, 5),
    "SRU": lambda: sru_package().SRU(4, 5, bidirectional=True, layer_norm=True, rescale=True),
    "SRUCell": lambda: sru_package().SRUCell(4, 4, use_tanh=True, n_proj=2),
}


class Initialized(nn.LSTM):
    def size(self):
        return self.hidden_size


class Doubled(nn.GRU):
    def forward(self, x):
        return 2 * super().forward(x)[0]


def assert_same_results(converted, original, x):
    torch.testing.assert_close(converted(x), original(x))


@pytest.mark.parametrize("name", LAYERS)
def test_a_nested_layer_becomes_ours_with_the_same_checkpoint_and_results(name):
    layer = LAYERS[name]()
    model = nn.ModuleDict({"outer": nn.Sequential(layer)})
    converted = trtrnn.convert(model)
    assert type(converted["outer"][0]) is getattr(trtrnn.nn, name)
    assert type(layer) is not getattr(trtrnn.nn, name)
    assert list(converted.state_dict()) == list(model.state_dict())
    x = torch.randn(3, 4) if name.endswith("Cell") and name != "SRUCell" else torch.randn(6, 3, 4)
    assert_same_results(converted["outer"], model["outer"], x)


def test_sharing_types_modes_and_frozen_weights_are_kept():
    first, second = nn.GRU(4, 4, dtype=torch.float64), nn.GRU(4, 4, dtype=torch.float64).eval()
    second.weight_hh_l0 = first.weight_hh_l0
    first.bias_ih_l0.requires_grad_(False)
    model = nn.ModuleList([first, second, first, nn.RNN(2, 2, device="meta")])
    a, b, again, meta = trtrnn.convert(model)
    assert again is a
    assert a.weight_hh_l0 is b.weight_hh_l0
    assert a.weight_hh_l0.data_ptr() != first.weight_hh_l0.data_ptr()
    assert (a.training, b.training) == (True, False)
    assert [p.requires_grad for p in a.parameters()] == [True, True, False, True]
    assert (a.weight_ih_l0.dtype, meta.weight_ih_l0.device.type) == (torch.float64, "meta")


def test_a_subclass_with_its_own_forward_is_left_and_named():
    model = nn.ModuleDict({"encoder": Doubled(4, 4)})
    with pytest.warns(UserWarning, match=r"encoder \(Doubled\) has its own forward") as caught:
        assert type(trtrnn.convert(model)["encoder"]) is Doubled
    assert caught[0].filename == __file__


def test_another_subclass_keeps_its_methods_and_pickles():
    layer = Initialized(4, 5)
    converted = trtrnn.convert(layer)
    for model in (converted, copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert isinstance(model, trtrnn.nn.LSTM)
        assert model.size() == 5
        assert_same_results(model, layer, torch.randn(6, 3, 4))


def test_reparametrized_weights_survive_and_can_be_removed():
    layer = parametrizations.weight_norm(nn.LSTM(4, 5), "weight_hh_l0")
    prune.l1_unstructured(layer, "weight_ih_l0", 0.5)
    converted, x = trtrnn.convert(layer), torch.randn(6, 3, 4)
    assert_same_results(converted, layer, x)
    parametrize.remove_parametrizations(converted, "weight_hh_l0")
    assert type(converted) is trtrnn.nn.LSTM
    assert_same_results(converted, layer, x)


def test_what_cannot_be_copied_is_shared():
    layer = nn.GRU(4, 4)
    layer.lock = threading.Lock()
    assert trtrnn.convert(layer).lock is layer.lock


def test_only_a_module_is_taken():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got OrderedDict"):
        trtrnn.convert(nn.GRU(2, 2).state_dict())


def test_converting_nothing_says_what_was_looked_for():
    with pytest.warns(UserWarning, match="nothing to convert in Linear.*LSTM, GRU, RNN") as caught:
        trtrnn.convert(nn.Linear(2, 2))
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_our_own_layers_and_the_exporters_search_need_no_warning():
    for layer in (trtrnn.nn.GRU(2, 2), trtrnn.nn.QRNN(2, 2)):
        trtrnn.convert(nn.Sequential(layer))
    assert conversions(nn.Linear(2, 2)) == {}


@pytest.mark.filterwarnings("ignore:.*(deprecated|quantize_per_tensor)")
def test_a_quantized_layer_is_left_and_named():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.GRU(2, 2)))
    with pytest.warns(UserWarning, match="convert left 0 on PyTorch's quantized kernels"):
        assert_same_results(trtrnn.convert(model), model, torch.randn(3, 1, 2))


@pytest.mark.parametrize("name", [*LAYERS, "subclass", "QRNN"])
def test_fx_records_a_layer_as_one_node_whose_hooks_run_once(name):
    others = {"subclass": lambda: Initialized(4, 5), "QRNN": lambda: trtrnn.nn.QRNN(4, 5)}
    model, calls = nn.Sequential(nn.Tanh(), (LAYERS | others)[name]()), []
    model[1].register_forward_hook(lambda *call: calls.append(call))
    traced = torch.fx.symbolic_trace(trtrnn.convert(model))
    assert [node.target for node in traced.graph.find_nodes(op="call_module")] == ["0", "1"]
    x = torch.randn(3, 4) if name.endswith("Cell") else torch.randn(6, 3, 4)
    assert_same_results(traced, model, x)
    assert len(calls) == 2


def test_a_model_that_fx_has_traced_is_converted():
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.GRU(4, 5)))
    converted = trtrnn.convert(traced)
    assert type(converted.get_submodule("0")) is trtrnn.nn.GRU
    assert_same_results(converted, traced, torch.randn(6, 3, 4))
