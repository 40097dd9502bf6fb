"""What `to_onnx` does when `torch.export` cannot write the file."""

import warnings

import numpy as np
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
from trtrnn.export import to_onnx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def line_of(function, offset):
    return f"test_routes.py:{function.__code__.co_firstlineno + offset}"


def test_numpy_takes_the_strict_route(path):
    def forward(m, x):
        return m.gru(torch.from_numpy(np.cumsum(x.numpy(), -1)))[0]

    model = module_of(forward, gru=nn.GRU(4, 3))
    with pytest.warns(UserWarning, match=rf"route \(strict torch.export\).*{line_of(forward, 1)}"):
        report = to_onnx(model, torch.randn(5, 2, 4), path)
    assert report == trtrnn.export.ExportReport("strict torch.export", verified=True)
    assert custom_op_types(path) == ["GruLayer"]
    assert_file_matches(path, model, [(torch.randn(9, 3, 4),)])


class OnlyForTorchScript(torch.autograd.Function):
    """Computes outside PyTorch, and tells the older exporter which operator that is."""

    @staticmethod
    def forward(context, x):
        return -torch.frombuffer(bytearray(x.numpy().tobytes()), dtype=x.dtype).view(x.shape)

    @staticmethod
    def symbolic(graph, x):
        return graph.op("Neg", x)


def test_the_older_exporter_is_followed_by_rewrite(path):
    model = module_of(
        lambda m, x, unused: OnlyForTorchScript.apply(m.encoder[0](x)[0]),
        encoder=nn.ModuleList([nn.LSTM(4, 3)]),
    )
    with pytest.warns(UserWarning, match=r"another route \(TorchScript\).*test_routes.py:\d+"):
        report = to_onnx(model, (torch.randn(5, 2, 4), torch.ones(())), path)
    assert (report.route, custom_op_types(path)) == ("TorchScript", ["LstmLayer"])
    assert declared_shapes(path)["x"] == ["time", "batch", 4]
    assert_file_matches(path, model, [(torch.randn(9, 3, 4), torch.ones(()))])


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 3)

    def forward(self, frames):
        return self.gru(frames)[0]


def test_a_torchscript_module_exports(path):
    with pytest.warns(UserWarning, match="does not take TorchScript"):
        to_onnx(torch.jit.script(model := Scriptable()), torch.randn(5, 2, 4), path)
    assert declared_shapes(path)["frames"] == ["time", "batch", 4]
    assert custom_op_types(path) == ["GruLayer"]
    assert_file_matches(path, model, [(torch.randn(9, 3, 4),)])


def test_an_axis_that_cannot_be_traced_is_fixed_and_the_rest_stay(path):
    def forward(m, x, weights):
        return m.gru(x)[0] * (weights.sum() if weights.shape[0] < 4 else weights.prod())

    model = module_of(forward, gru=nn.GRU(4, 3))
    with pytest.warns(UserWarning, match=f"narrower axes.*{line_of(forward, 1)}"):
        to_onnx(model, (torch.randn(5, 2, 4), torch.rand(3)), path)
    assert list(declared_shapes(path).values())[:2] == [["time", "batch", 4], [3]]
    assert_file_matches(path, model, [(torch.randn(9, 3, 4), torch.rand(3))])


def test_a_loop_over_one_step_that_cannot_be_lifted_keeps_that_step(path):
    def forward(m, x, h):
        for frame in x.unbind(1):
            h = m.cell(frame, h).sort().values
        return h

    model = module_of(forward, cell=nn.GRUCell(4, 3))
    with (
        pytest.warns(UserWarning, match=f"time became fixed at 1 .*{line_of(forward, 1)}"),
        pytest.warns(UserWarning, match=f"{line_of(forward, 1)} was not lifted"),
    ):
        to_onnx(model, (torch.randn(1, 1, 4), torch.randn(1, 3)), path)
    assert declared_shapes(path)["x"] == ["batch", 1, 4]
    assert_file_matches(path, model, [(torch.randn(5, 1, 4), torch.randn(5, 3))])


def branching(m, x):
    y = m.gru(x)[0]
    return y if x.sum() > 0 else -y


def counting(m, x):
    y = m.gru(x)[0]
    return y * len(set(x.flatten().round().tolist()))


def nested(m, x):
    y = m.gru(x)[0]
    if x.max() > 98:
        y = -y if x.max() > 99 else y
    return y


def before_the_layer(m, x):
    peak = x.abs().max()
    x = x / peak if peak > 1 else x
    return m.gru(x)[0]


def before_a_script(m, x):
    peak = x.abs().max()
    x = x * 2 if peak.item() > 98 else x
    return m.script(x)


def choosing_a_constant(m, x):
    y = m.gru(x)[0]
    return y * torch.Tensor([2 if x.max() > 98 else 1])


def over_no_rows(m, x):
    y, done = m.gru(x)[0].clone(), x[0, :, 0] > 98
    for row in done.nonzero() if done.any() else ():
        y[:, row] = 0
    return y


BRANCHES = [branching, counting, nested]
BRANCHES += [before_the_layer, before_a_script, choosing_a_constant, over_no_rows]


@pytest.mark.parametrize("forward", BRANCHES)
def test_a_branch_on_values_is_refused_with_its_line(path, forward, capfd):
    message = f"a tensor's values.*{line_of(forward, 2)}.* torch.where or torch.cond"
    model = module_of(forward, gru=nn.GRU(4, 3))
    if forward is before_a_script:
        with warnings.catch_warnings(action="ignore"):
            model.script = torch.jit.script(nn.Tanh())
    with pytest.raises(ValueError, match=message):
        to_onnx(model, torch.randn(5, 2, 4), path)
    assert not path.exists()
    assert capfd.readouterr() == ("", "")


def test_the_larger_of_a_value_and_a_number_is_no_branch(path):
    model = module_of(lambda m, x: m.gru(x / max(x.max().item(), 1.0))[0], gru=nn.GRU(4, 3))
    with pytest.warns(UserWarning, match="strict torch.export"):
        to_onnx(model, torch.rand(5, 2, 4), path)
    assert_file_matches(path, model, [(torch.rand(7, 3, 4) * scale,) for scale in (0.5, 9)])


def test_a_test_of_values_that_only_guards_an_error_or_a_message_is_no_branch(path):
    def forward(m, x):
        if torch.isnan(x).any():
            raise ValueError("NaN")
        if (x > 99).any().item():
            print(f"a large input: {x.max() / 2}")
        y = m.gru(x)[0]
        return torch.distributions.Normal(y, 1.0).log_prob(y * 2) if m.enabled else y

    model = module_of(forward, gru=nn.GRU(4, 3))
    model.enabled = nn.Buffer(torch.tensor(True))
    assert to_onnx(model, torch.randn(5, 2, 4), path).route == "torch.export"
    assert_file_matches(path, model, [(torch.randn(9, 3, 4),)])


def test_an_operator_that_no_route_knows_is_refused_with_its_line(path):
    def forward(m, x):
        return torch.special.zeta(x.abs() + 2, 1)

    with pytest.raises(ValueError, match=f"{line_of(forward, 1)}.*zeta.* other operators"):
        to_onnx(module_of(forward), torch.randn(3), path)
