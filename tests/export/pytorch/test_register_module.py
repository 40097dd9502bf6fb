"""Exporting the user's own modules as single nodes, with `register_module`."""

import ctypes

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import trtrnn
from samples import custom_module, delay_plugin
from tests.support.exporting import assert_file_matches, module_of
from trtrnn.export import register_module, to_onnx
from trtrnn.export.runtime.tensorrt.backend import tensorrt


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("trtrnn.export.pytorch.registration._REGISTRY", {})
    return tmp_path / "model.onnx"


class Gate(nn.Module):
    def __init__(self, size, power):
        super().__init__()
        self.linear, self.power = nn.Linear(size, size), power
        self.offset = nn.Buffer(torch.randn(size))

    def forward(self, x, *, shift):
        gate = self.linear(x).sigmoid() ** self.power
        return x * gate + self.offset, {"mean": gate.mean(0) + shift}


def own_nodes(path):
    return [node for node in onnx.load(path).graph.node if node.domain == "com.example"]


def test_each_call_is_a_node_with_the_parameters_as_inputs(path):
    def forward(m, x):
        y, first = m.first(m.gru(x)[0], shift=x[0, :, :1])
        y, second = m.second(y, shift=first["mean"][:, :1])
        return y, second

    register_module(Gate, "Gate", domain="com.example", attributes=["power"])
    model = module_of(forward, gru=nn.GRU(4, 3), first=Gate(3, 2), second=Gate(3, 3))
    to_onnx(model, torch.randn(1, 1, 4), path)
    first, second = own_nodes(path)
    assert first.input[2:] == [
        f"model.first.{n}" for n in ("linear.weight", "linear.bias", "offset")
    ]
    assert [onnx.helper.get_node_attr_value(node, "power") for node in (first, second)] == [2, 3]
    assert [f.name for f in onnx.load(path).functions if f.domain == "com.example"] == ["Gate"]
    assert_file_matches(path, model, [(torch.randn(9, 5, 4),)])
    assert "forward" not in vars(model.first)

    shapes = {"time": (1, 8, 64), "batch": (1, 2, 4)}
    summary = trtrnn.export.build_engine(path, path.with_suffix(".engine"), shapes=shapes)
    assert (len(summary.plugin_layers), len(summary.function_layers)) == (1, 2)


def test_a_registered_module_may_hold_recurrent_layers(path):
    model = module_of(lambda m, x: x + m.lstm(x)[0], lstm=nn.LSTM(4, 4))
    register_module(type(model), "Residual", domain="com.example", attributes={"tag": "a"})
    to_onnx(model, torch.randn(5, 2, 4), path)
    assert [node.op_type for node in own_nodes(path)] == ["Residual"]
    assert_file_matches(path, model, [(torch.randn(9, 3, 4),)])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cls": nn.ReLU()}, TypeError, "cls must be a subclass of torch.nn.Module"),
        ({"op_type": "a b"}, ValueError, "op_type must be an identifier"),
        ({"domain": "ai.trtrnn"}, ValueError, "domain must be one of your own"),
        ({"attributes": "power"}, TypeError, "attributes must be a list"),
    ],
)
def test_a_bad_registration_is_refused(path, change, error, message):
    with pytest.raises(error, match=message):
        register_module(**{"cls": Gate, "op_type": "Gate", "domain": "com.example"} | change)


@pytest.mark.parametrize("time", [1, 5])
def test_the_samples_plugin_computes_its_module(monkeypatch, time):
    monkeypatch.setattr(delay_plugin, "copy", lambda *args: ctypes.memmove(*args[:3]))
    module, x = custom_module.Delay(4, steps=2), torch.randn(time, 3, 4)
    y = torch.full_like(x, torch.nan)
    delay_plugin.delay(x.shape, 2, x.data_ptr(), module.fill.data_ptr(), y.data_ptr(), 0)
    assert torch.equal(y, module(x))


def test_the_sample_plugins_fields_outlive_later_allocations():
    trt = tensorrt()
    [creator] = delay_plugin.get_creators(trt)
    given = [trt.PluginField("steps", np.array([7], np.int64), trt.PluginFieldType.INT64)]
    plugin = creator.create_plugin("layer", trt.PluginFieldCollection(given), None)
    reusing_freed_memory = [np.array([-1], np.int64) for _ in range(100)]
    assert [field.data.tolist() for field in plugin.get_fields_to_serialize()] == [[7]]
    del reusing_freed_memory
