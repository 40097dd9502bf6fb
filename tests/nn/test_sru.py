"""Tests that compare SRU and SRUCell with those of the `sru` package."""

import copy
import inspect
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.support.cases import random_pad
from tests.support.compare import TOLERANCE, assert_close, assert_same_bits
from tests.support.sru_package import IGNORE_ITS_WARNINGS, sru_package
from trtrnn.nn import SRU, SRUCell

pytestmark = pytest.mark.filterwarnings(IGNORE_ITS_WARNINGS)


class WithV(nn.Linear):
    def forward(self, x):
        u, v = super().forward(x).tensor_split([self.out_features * 3 // 5], dim=-1)
        return u, v


CONFIGURATIONS = {
    "default": {},
    "same-size": {"hidden_size": 10, "rescale": True, "highway_bias": -1.0},
    "bidirectional": {"bidirectional": True, "num_layers": 3, "rescale": True},
    "compatible-return": {"bidirectional": True, "nn_rnn_compatible_return": True},
    "no-skip": {"has_skip_term": False, "use_tanh": True},
    "projection": {"projection_size": 3, "weight_c_init": 0.3},
    "pre-norm": {"layer_norm": True, "rescale": True},
    "post-norm": {"layer_norm": True, "normalize_after": True},
    "dropout": {"dropout": 0.3, "rnn_dropout": 0.2, "num_layers": 3, "bidirectional": True},
    "v1": {"v1": True},
    "input-to-hidden": {"proj_input_to_hidden_first": True},
    "custom-u": {"hidden_size": 10, "custom_m": nn.Linear(10, 30)},
    "custom-u-v": {
        "hidden_size": 5,
        "bidirectional": True,
        "custom_m": [WithV(10, 50), WithV(10, 50)],
    },
}
each_configuration = pytest.mark.parametrize("options", CONFIGURATIONS.values(), ids=CONFIGURATIONS)


def build(kind, options):
    torch.manual_seed(1)
    return kind(**{"input_size": 10, "hidden_size": 6} | copy.deepcopy(options))


def example(layer, steps=9, batch=4):
    c0 = torch.randn(layer.num_layers, batch, layer.output_size)
    return torch.randn(steps, batch, layer.input_size), c0, random_pad(steps, batch)


def outcome(layer, x, c0, pad):
    """Return the outputs and all gradients by name, with a fixed seed for dropout."""
    torch.manual_seed(2)
    leaves = {"x": x.detach().requires_grad_(), "c0": c0.detach().requires_grad_()}
    h, c = layer(leaves["x"], leaves["c0"], pad)
    leaves |= {name: p for name, p in layer.named_parameters() if p.requires_grad}
    gradients = torch.autograd.grad(h.sin().sum() + c.sin().sum(), list(leaves.values()))
    return {"h": h, "c": c} | dict(zip(leaves, gradients, strict=True))


def assert_same_outcome(actual, expected, tolerance=1e-4):
    assert list(actual) == list(expected)
    for name in expected:
        assert_close(actual[name], expected[name], tolerance, name)


@pytest.mark.parametrize("name", ["SRU", "SRUCell"])
@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_the_signatures_are_the_packages(name, method):
    def parameters(kind):
        found = inspect.signature(getattr(kind, method)).parameters.values()
        return [(parameter.name, parameter.default) for parameter in found]

    assert parameters({"SRU": SRU, "SRUCell": SRUCell}[name]) == parameters(
        getattr(sru_package(), name)
    )


@each_configuration
def test_one_seed_gives_the_packages_initial_checkpoint(options):
    ours, theirs = (build(kind, options).state_dict() for kind in (SRU, sru_package().SRU))
    assert_same_outcome(ours, theirs, 1e-6)


@each_configuration
@pytest.mark.parametrize("padded", [False, True], ids=["full", "padded"])
def test_results_and_gradients_are_the_packages(options, padded):
    ours, theirs = build(SRU, options), build(sru_package().SRU, options)
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    x, c0, pad = example(ours)
    arguments = (x, c0, pad if padded else None)
    assert_same_outcome(outcome(ours, *arguments), outcome(theirs, *arguments))
    with torch.no_grad():
        h, _ = ours.eval()(*arguments)
    assert_close(h, theirs.eval()(*arguments)[0])


@pytest.mark.parametrize("shape", [(3, 10), (7, 3, 10)], ids=str)
def test_a_cell_is_the_packages(shape):
    ours, theirs = (build(kind, {"hidden_size": 10}) for kind in (SRUCell, sru_package().SRUCell))
    x = torch.randn(shape)
    for actual, expected in zip(ours(x), theirs(x), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("lengths", [[7, 4, 1], [2, 7, 5]], ids=str)
def test_a_packed_sequence_is_the_packages(lengths):
    ours, theirs = (build(kind, {"bidirectional": True}) for kind in (SRU, sru_package().SRU))
    x, c0, _ = example(ours, 7, 3)
    packed = pack_padded_sequence(x, lengths, enforce_sorted=lengths[0] == 7)
    (h, c), (expected_h, expected_c) = ours(packed, c0), theirs(packed, c0)
    assert_close(pad_packed_sequence(h)[0], pad_packed_sequence(expected_h)[0])
    assert_close(c, expected_c)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_every_type_works(device, dtype):
    layer = build(SRU, CONFIGURATIONS["bidirectional"]).to(dtype)
    x, c0, pad = example(layer)
    x, c0 = x.to(dtype), c0.to(dtype)
    expected = outcome(copy.deepcopy(layer).float(), x.float(), c0.float(), pad)
    actual = outcome(layer.to(device), x.to(device), c0.to(device), pad.to(device))
    assert {tensor.dtype for tensor in actual.values()} == {dtype}
    assert_same_outcome(actual, expected, max(8 * TOLERANCE[dtype], 1e-4))


@each_configuration
def test_nan_in_padding_reaches_neither_outputs_nor_weight_gradients(options):
    layer = build(SRU, options)
    x, c0, pad = example(layer)
    dirty = x.masked_fill(pad[..., None], math.nan)
    assert_same_bits(outcome(layer, dirty, c0, pad), outcome(layer, x, c0, pad))
    with torch.no_grad():
        assert torch.equal(layer.eval()(dirty, c0, pad)[0], layer(x, c0, pad)[0])


def test_a_row_of_length_zero_returns_its_initial_state():
    layer = build(SRU, {"bidirectional": True})
    x, c0, pad = example(layer)
    assert torch.equal(layer(x, c0, pad)[1][:, -1], c0[:, -1])


@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_an_empty_input_returns_the_initial_state(steps, batch):
    layer = build(SRU, CONFIGURATIONS["custom-u-v"])
    found = outcome(layer, *(arguments := example(layer, steps, batch)))
    assert found["h"].shape == (steps, batch, 10)
    assert torch.equal(found["c"], arguments[1])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32], ids=str)
def test_any_non_zero_value_pads(dtype):
    layer = build(SRU, {})
    x, c0, pad = example(layer)
    value = {torch.uint8: 2, torch.int64: 2**32, torch.float32: 0.25}[dtype]
    assert torch.equal(layer(x, c0, pad.to(dtype) * value)[0], layer(x, c0, pad)[0])


@pytest.mark.parametrize("configuration", ["bidirectional", "input-to-hidden", "custom-u-v"])
@pytest.mark.parametrize("narrow", [False, True])
def test_autocast_is_close_to_float32(device, configuration, narrow):
    layer = build(SRU, CONFIGURATIONS[configuration] | {"amp_recurrence_fp16": narrow}).to(device)
    arguments = [tensor.to(device) for tensor in example(layer)]
    with torch.autocast(device, torch.bfloat16):
        actual = outcome(layer, *arguments)
    assert actual["h"].dtype == (torch.bfloat16 if narrow else torch.float32)
    assert_same_outcome(actual, outcome(layer, *arguments), 0.06)


def test_inductor_compiles_it_whole(device):
    layer = build(SRU, CONFIGURATIONS["bidirectional"] | {"num_layers": 2}).to(device)
    compiled = copy.deepcopy(layer)
    compiled.compile(fullgraph=True)
    arguments = [tensor.to(device) for tensor in example(layer)]
    assert_same_outcome(outcome(compiled, *arguments), outcome(layer, *arguments))


@each_configuration
def test_every_configuration_traces_whole(options):
    torch.compiler.reset()
    layer = build(SRU, options)
    compiled = copy.deepcopy(layer)
    compiled.compile(fullgraph=True, backend="eager")
    arguments = example(layer)
    assert_same_outcome(outcome(compiled, *arguments), outcome(layer, *arguments))


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), saved_and_loaded]
)
def test_a_copy_is_equal_and_independent(duplicate):
    layer = build(SRU, CONFIGURATIONS["pre-norm"])
    arguments = example(layer)
    expected = outcome(layer, *arguments)
    twin = duplicate(layer)
    layer.reset_parameters()
    assert_same_bits(outcome(twin, *arguments), expected)
    assert not torch.equal(layer(*arguments)[0], expected["h"])


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_pre_hook,
        nn.Module.register_forward_hook,
        nn.Module.register_full_backward_pre_hook,
        nn.Module.register_full_backward_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
    ],
    ids=["forward-pre", "forward", "backward-pre", "backward", "global"],
)
def test_a_hook_on_a_cell_of_the_stack_runs(register):
    layer, seen = build(SRU, {}), []
    with register(layer.rnn_lst[1], lambda module, *_: seen.append(module)):
        outcome(layer, *example(layer))
    assert seen.count(layer.rnn_lst[1]) == 1


@pytest.mark.parametrize("subclass", [False, True])
def test_a_cell_of_the_stack_keeps_its_own_forward(subclass):
    def forward(cell, x, c0, mask_pad):
        return x + 1, c0

    layer = build(SRU, {"hidden_size": 10, "num_layers": 1})
    if subclass:
        layer.rnn_lst[0].__class__ = type("Own", (SRUCell,), {"forward": forward})
    else:
        layer.rnn_lst[0].forward = forward.__get__(layer.rnn_lst[0])
    x, c0, _ = example(layer)
    assert torch.equal(layer(x, c0)[0], x + 1)


def test_a_replaced_cell_of_another_size_is_named():
    layer = build(SRU, {})
    layer.rnn_lst[1] = SRUCell(7, 6)
    with pytest.raises(ValueError, match=r"SRUCell: input must be .*7\), got \(5, 3, 6\)"):
        layer(torch.zeros(5, 3, 10))


def test_the_meta_device_gives_shapes():
    with torch.device("meta"):
        h, c = SRU(10, 6, bidirectional=True)(torch.empty(5, 3, 10))
    assert (h.shape, c.shape, h.is_meta) == ((5, 3, 12), (2, 3, 12), True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"mask_pad": torch.zeros(8, 35)},
            ValueError,
            r"SRU: mask_pad must be \(time, batch\) = \(35, 8\), got \(8, 35\)\. Transpose it\.",
        ),
        ({"input": torch.zeros(35, 10)}, ValueError, r"input must be \(time, .*got \(35, 10\)"),
        ({"input": torch.zeros(35, 8, 9)}, ValueError, r"= \(35, 8, 10\), got \(35, 8, 9\)"),
        ({"input": torch.zeros(35, 8, 10).double()}, TypeError, r"input must be torch.float32.*64"),
        ({"input": torch.zeros(35, 8, 10).long()}, TypeError, r"input must be float32, .*int64"),
        ({"input": torch.zeros(35, 8, 10, device="meta")}, ValueError, r"on meta, .*got cpu"),
        ({"c0": torch.zeros(1, 8, 6)}, ValueError, r"c0 must be .* = \(2, 8, 6\), got \(1, 8, 6\)"),
        ({"c0": (torch.zeros(2, 8, 6),) * 2}, TypeError, r"c0 must be a tensor, got tuple"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        SRU(10, 6)(**{"input": torch.zeros(35, 8, 10)} | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_size": 0}, "hidden_size must be a positive integer, got 0"),
        ({"num_layers": 1.5}, "num_layers must be a positive integer, got 1.5"),
        ({"dropout": 1.0}, "dropout must be at least 0 and below 1, got 1.0"),
        ({"custom_m": [nn.Linear(10, 24)]}, "custom_m must have 2 modules, got 1"),
        ({"custom_m": nn.Linear(10, 18)}, r"the U of custom_m must be .*24\), got \(5, 3, 18\)"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        build(SRU, options)(torch.zeros(5, 3, 10))


def test_a_cell_is_checked_against_what_an_earlier_cells_hook_returns():
    model, x = SRU(4, 4, 2), torch.randn(3, 2, 4)
    expected, _ = model(x)
    model.rnn_lst[0].register_forward_hook(lambda cell, inputs, out: (out[0].double(), out[1]))
    with pytest.raises(TypeError, match=r"SRUCell: input must be torch\.float32"):
        model(x)
    model.rnn_lst[1].double()
    torch.testing.assert_close(model(x)[0].float(), expected)


def test_the_stack_calls_a_forward_that_was_patched_on_the_class(monkeypatch):
    forward, called = SRUCell.forward, []

    def recording(cell, *arguments, **options):
        called.append(cell)
        return forward(cell, *arguments, **options)

    monkeypatch.setattr(SRUCell, "forward", recording)
    (model := SRU(4, 4, 2))(torch.randn(3, 2, 4))
    assert called == list(model.rnn_lst)
