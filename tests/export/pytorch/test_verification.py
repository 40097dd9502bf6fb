"""Which inputs `to_onnx` verifies a file on, and what it leaves alone while it does."""

import warnings

import onnx
import pytest
import torch
from torch import nn

import trtrnn
from tests.support.exporting import (
    assert_file_matches,
    custom_op_types,
    declared_shapes,
    module_of,
)
from trtrnn.export import MismatchError, to_onnx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def wrong_in_the_file(fault):
    """Return a model whose traced graph adds `fault(x)`, and which itself does not."""

    def forward(m, x):
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        return m.gru(x)[0] + (fault(x) if traced else 0)

    return module_of(forward, gru=nn.GRU(4, 4))


def test_a_fault_that_shows_only_on_a_long_sequence_is_caught(path):
    model = wrong_in_the_file(lambda x: (torch.ones_like(x).cumsum(0) > 990).float())
    with pytest.raises(MismatchError, match=r"at x=1000x2x4 .* differs"):
        to_onnx(model, torch.randn(5, 2, 4), path)


def test_the_users_examples_and_tolerance_count(path):
    model, x = wrong_in_the_file(lambda x: (x > 50) / 100), torch.randn(5, 2, 4)
    own = [torch.full((6, 7, 4), 99.0), (torch.randn(5, 2, 9),)]
    with pytest.raises(MismatchError, match=r"at x=6x7x4 .* differs .* limit is 0.001"):
        to_onnx(model, x, path, verify=own)
    with pytest.warns(UserWarning, match=r"refuses example 1 of verify \(x=5x2x9\)"):
        assert to_onnx(model, x, path, verify=own, tolerance=0.1).verified


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": -1}, "tolerance must be a finite number of at least 0, got -1"),
        ({"verify": float("nan")}, "tolerance must be a finite number"),
        ({"verify": (torch.ones(1), torch.ones(1))}, "a tuple of 1 arguments like args, got 2"),
        ({"verify": ["x"]}, "a tensor of torch.float32 with 3 axes for input, got none"),
    ],
)
def test_bad_options_are_refused(path, options, message):
    with pytest.raises(ValueError, match=message):
        to_onnx(nn.GRU(4, 3), torch.randn(5, 2, 4), path, **options)


def test_sizes_that_the_model_refuses_are_skipped(path):
    def forward(m, x):
        assert 20 <= x.shape[2] <= 300
        assert x.shape[2] % 4 == 0
        return m.gru(m.conv(x).permute(2, 0, 1))[0]

    model = module_of(forward, conv=nn.Conv1d(2, 4, 20, 4), gru=nn.GRU(4, 3))
    to_onnx(model, torch.randn(1, 2, 20), path)
    assert declared_shapes(path)["x"] == ["batch", 2, "time"]
    assert_file_matches(path, model, [(torch.randn(3, 2, 64),)])


def test_a_branch_on_a_size_has_its_line_and_bounds_as_a_way_out(path):
    model = module_of(lambda m, x: m.gru(x if x.shape[0] % 50 else -x)[0], gru=nn.GRU(4, 3))
    with pytest.raises(MismatchError, match=r"x=50x2x4 .*test_verification.py:\d+ depends on a"):
        to_onnx(model, torch.randn(5, 2, 4), path)
    shapes = {"x": {0: torch.export.Dim("time", max=49), 1: "batch"}}
    to_onnx(model, torch.randn(5, 2, 4), path, dynamic_shapes=shapes)
    assert_file_matches(path, model, [(torch.randn(49, 3, 4),)])


def test_a_chaotic_model_is_written_with_a_warning(path):
    torch.manual_seed(0)
    model = nn.RNN(2, 64, bias=False)
    nn.init.normal_(model.weight_hh_l0, std=0.25)
    with pytest.warns(UserWarning, match="at input=1000x2x2.* rounding errors change the model's"):
        to_onnx(model, torch.randn(5, 2, 2), path)


def test_other_free_axes_need_no_range_and_joined_features_are_fixed(path):
    def forward(m, a, b, states):
        return m.gru(torch.cat([a, b[..., 0] * b[..., 1]], 2), states[-1:].contiguous())[0]

    def example(steps, batch, layers):
        shapes = (steps, batch, 3), (steps, batch, 1, 2), (layers, batch, 3)
        return tuple(map(torch.randn, shapes))

    to_onnx(model := module_of(forward, gru=nn.GRU(4, 3)), example(5, 2, 2), path)
    assert list(declared_shapes(path).values())[:3] == [
        ["time", "batch", 3],
        ["time", "batch", 1, "b_dim3"],
        ["states_dim0", "batch", 3],
    ]
    assert_file_matches(path, model, [example(7, 3, 4)])
    shapes = {"time": (1, 8, 64), "batch": 2}
    assert trtrnn.export.build_engine(
        path, path.with_suffix(".engine"), shapes=shapes
    ).plugin_layers


@pytest.mark.parametrize("kind", [torch.Tensor, nn.Buffer])
def test_a_state_may_be_passed_in_and_also_cached(path, kind):
    def forward(m, x, h=None):
        y, m.h = m.gru(x, m.h if h is None else h)
        return y, m.h

    model = module_of(forward, gru=nn.GRU(4, 3))
    model.h = before = kind(torch.zeros(1, 2, 3))
    to_onnx(model, (torch.randn(5, 2, 4), torch.randn(1, 2, 3)), path)
    assert model.h is before
    assert_file_matches(path, model, [(torch.randn(7, 3, 4), torch.randn(1, 3, 3))])


def test_a_hook_that_closes_over_the_model_serves_the_copy(path):
    model = module_of(lambda m, x: m.gru(x)[0] + m.last, gru=nn.GRU(4, 3))
    model.gru.register_forward_hook(lambda _, x, y: setattr(model, "last", y[1]))
    model.last = "mine"
    to_onnx(model, torch.randn(5, 2, 4), path)
    assert model.last == "mine"
    assert_file_matches(path, model, [(torch.randn(7, 3, 4),)])


def test_the_callers_modes_do_not_reach_the_file_and_nodes_have_their_modules_paths(tmp_path):
    block = nn.ModuleDict({"rnn": nn.GRU(4, 3), "head": nn.Linear(3, 2)})
    model = module_of(lambda m, x: m.block.head(m.block.rnn(x)[0]), block=block)
    to_onnx(model, torch.randn(5, 2, 4), tmp_path / "plain.onnx", verify=False)
    with torch.autocast("cpu"), torch.inference_mode():
        to_onnx(model, torch.randn(5, 2, 4), tmp_path / "inside.onnx")
    assert (tmp_path / "plain.onnx").read_bytes() == (tmp_path / "inside.onnx").read_bytes()
    names = {node.name for node in onnx.load(tmp_path / "plain.onnx").graph.node}
    assert {"block.rnn/GruLayer", "block.head/MatMul"} <= names


def test_quantized_layers_export_with_their_rounded_weights(path):
    model = module_of(lambda m, x: m.head(m.gru(x)[0]), gru=nn.GRU(8, 8), head=nn.Linear(8, 2))
    with warnings.catch_warnings(action="ignore"):
        model = torch.ao.quantization.quantize_dynamic(model)
    with pytest.warns(UserWarning, match="quantized weights of gru, head as floats"):
        to_onnx(model, torch.randn(5, 2, 8), path)
    assert custom_op_types(path) == ["GruLayer"]
    assert_file_matches(path, model, [(torch.randn(7, 3, 8),)], 5e-2)


def test_statically_quantized_layers_may_differ_by_a_step(path):
    quantization = torch.ao.quantization
    with warnings.catch_warnings(action="ignore"):
        front = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 8), quantization.DeQuantStub())
        front.qconfig = quantization.default_qconfig
        front = quantization.prepare(front.eval())
        front(torch.randn(99, 8))
        front = quantization.convert(front)
    model = module_of(lambda m, x: m.gru(m.front(x))[0], front=front, gru=nn.GRU(8, 8))
    with pytest.warns(UserWarning, match="TorchScript"):
        to_onnx(model, torch.randn(5, 2, 8), path)
    assert_file_matches(path, model, [(torch.randn(7, 3, 8),)], 5e-2)


def test_an_example_that_gives_nan_hides_no_fault(path):
    def forward(m, x):
        y = m.gru(x.log())[0]
        return y if len(x) < 9 else -y

    with pytest.raises(trtrnn.export.MismatchError, match="differs"):
        to_onnx(module_of(forward, gru=nn.GRU(4, 3)), -torch.rand(5, 2, 4), path)


def test_an_output_that_is_always_nan_is_reported_as_unverified(path):
    with pytest.warns(UserWarning, match="output 'output_1' was not verified"):
        to_onnx(module_of(lambda m, x: (x.exp(), (-1 - x * x).log())), torch.rand(5), path)
