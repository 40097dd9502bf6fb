"""Exporting models as people write them, with torch.nn's layers, which are also the reference."""

import collections
import copy
import dataclasses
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
from tests.support.sru_package import IGNORE_ITS_WARNINGS, sru_package
from trtrnn.export import finalize, to_onnx

pytestmark = pytest.mark.filterwarnings("error::UserWarning", IGNORE_ITS_WARNINGS)


def test_any_length_works_and_the_callers_model_is_unchanged(path):
    model = module_of(
        lambda m, x: m.gru(m.lstm(x)[0])[0],
        lstm=nn.LSTM(4, 6, 2, proj_size=3, dropout=0.5),
        gru=nn.GRU(3, 5, bidirectional=True),
    )
    before = copy.deepcopy(model.state_dict())
    to_onnx(model, torch.randn(5, 2, 4), path)
    assert (type(model.lstm), type(model.gru), model.training) == (nn.LSTM, nn.GRU, True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert custom_op_types(path) == ["LstmLayer"] * 2 + ["GruLayer"]
    assert_file_matches(path, model.eval(), [(torch.randn(n, 3, 4),) for n in (1, 10)])


def test_the_sru_packages_layers_give_one_file_whatever_the_examples_length(tmp_path):
    model = sru_package().SRU(4, 4, num_layers=2).eval()
    for steps in (10, 2000):
        to_onnx(model, torch.randn(steps, 2, 4), tmp_path / f"{steps}.onnx", verify=False)
    assert (tmp_path / "10.onnx").read_bytes() == (tmp_path / "2000.onnx").read_bytes()
    assert custom_op_types(tmp_path / "10.onnx") == ["SruLayer"] * 2
    reference = torch.enable_grad()(model)
    assert_file_matches(tmp_path / "10.onnx", reference, [(torch.randn(33, 3, 4),)])


def test_nested_states_and_keywords_become_named_ports(path):
    State = collections.namedtuple("State", "lstm gru")

    def forward(m, x, state, *, gain=None, flip=False):
        y, lstm = m.lstm(x * gain, state.lstm)
        y, gru = m.gru(-y if flip else y, state.gru)
        return {"y": y, "state": State(lstm, gru)}

    def example(batch, steps):
        h, c, g = (torch.randn(1, batch, 3) for _ in range(3))
        return torch.randn(batch, steps, 4), State((h, c), g), torch.rand(4)

    model = module_of(
        forward, lstm=nn.LSTM(4, 3, batch_first=True), gru=nn.GRU(3, 3, batch_first=True)
    )
    *args, gain = example(1, 1)
    to_onnx(model, tuple(args), path, kwargs={"gain": gain, "flip": True})
    state = [1, "batch", 3]
    assert declared_shapes(path) == {
        "x": ["batch", "time", 4],
        **{f"state_{part}": state for part in ("lstm_0", "lstm_1", "gru")},
        "gain": [4],
        "y": ["batch", "time", 3],
        **{f"state_{part}_out": state for part in ("lstm_0", "lstm_1", "gru")},
    }
    assert_file_matches(
        path, lambda x, state, gain: model(x, state, gain=gain, flip=True), [example(5, 7)]
    )


def test_names_may_be_nested_and_arguments_may_be_dataclasses(path):
    Batch = dataclasses.make_dataclass("Batch", ["x", "h"])
    model = module_of(lambda m, batch: m.gru(batch.x, batch.h), gru=nn.GRU(4, 3))
    batch = Batch(torch.randn(5, 2, 4), torch.zeros(1, 2, 3))
    to_onnx(model, (batch,), path, output_names=["y", ["h"]])
    assert list(declared_shapes(path)) == ["batch_x", "batch_h", "y", "h"]


@pytest.mark.parametrize(
    ("dynamic_shapes", "expected"),
    [
        ({"input": {0: "frames"}}, ["frames", 2, 4]),
        (({1: torch.export.Dim("rows")},), [5, "rows", 4]),
    ],
)
def test_dynamic_shapes_overrides_the_guess(path, dynamic_shapes, expected):
    to_onnx(nn.GRU(4, 3), torch.randn(5, 2, 4), path, dynamic_shapes=dynamic_shapes)
    assert declared_shapes(path)["input"] == expected


@pytest.mark.parametrize("name", ["time", torch.export.Dim("time")], ids=["str", "Dim"])
def test_unrelated_axes_with_one_name_vary_together(path, name):
    model = module_of(lambda m, x, y: (x * 2, m.gru(y)[0]), gru=nn.GRU(4, 3))
    example = torch.randn(5, 6), torch.randn(5, 2, 4)
    to_onnx(model, example, path, dynamic_shapes=({0: name}, {0: name}))
    shapes = declared_shapes(path)
    assert (shapes["x"], shapes["y"]) == (["time", 6], ["time", 2, 4])
    assert_file_matches(path, model, [(torch.randn(9, 6), torch.randn(9, 2, 4))])
    with pytest.raises(ValueError, match="'time' is 7 in axis 0 of 'x' and 5 in axis 0 of 'y'"):
        to_onnx(model, (torch.randn(7, 6), example[1]), path, dynamic_shapes=({0: name}, {0: name}))


def test_time_keeps_its_name_behind_a_strided_convolution(path):
    model = module_of(
        lambda m, audio: m.gru(m.conv(audio).permute(2, 0, 1))[0],
        conv=nn.Conv1d(1, 4, 9, stride=4),
        gru=nn.GRU(4, 3),
    )
    to_onnx(model, torch.randn(2, 1, 50), path)
    assert declared_shapes(path)["audio"] == ["batch", 1, "time"]
    assert_file_matches(path, model, [(torch.randn(1, 1, 9),), (torch.randn(3, 1, 200),)])


def loop(m, x):
    state = None
    for frame in x:
        state = m.cell(frame.sort().values, state)
    return state[0]


def test_a_loop_that_is_not_lifted_fixes_the_length_and_is_reported_with_its_line(path):
    model, x = module_of(loop, cell=nn.LSTMCell(4, 3)), torch.randn(5, 2, 4)
    with (
        pytest.warns(UserWarning, match=r"time became fixed at 5 .*test_models.py:\d+.* loop"),
        pytest.warns(UserWarning, match=r"test_models.py:\d+ was not lifted.*aten.sort"),
    ):
        to_onnx(model, x, path)
    assert declared_shapes(path)["x"] == [5, "batch", 4]
    with pytest.raises(ValueError, match="dynamic_shapes cannot be met: time became fixed"):
        to_onnx(model, x, path, dynamic_shapes={"x": {0: "time"}})


def assign(m, x):
    y, m.h = m.gru(x, m.h)
    return y


def overwrite(m, x):
    y, h = m.gru(x, m.h)
    m.h.copy_(h)
    return y


@pytest.mark.parametrize(
    ("forward", "kind"), [(assign, "buffer"), (overwrite, "buffer"), (assign, "attribute")]
)
def test_state_kept_between_calls_is_refused(path, forward, kind):
    model = module_of(forward, gru=nn.GRU(4, 3))
    model.h = nn.Buffer(torch.zeros(1, 2, 3)) if kind == "buffer" else None
    with pytest.raises(ValueError, match=f"the {kind} 'h'.* Pass the state in"):
        to_onnx(model, torch.randn(5, 2, 4), path)
    assert not path.exists()
    assert model.h is None or not model.h.any()


def test_a_file_that_is_right_only_for_the_example_is_not_written(path):
    model = module_of(lambda m, x: m.gru(x)[0] * (2 if x.shape[0] > 10 else 1), gru=nn.GRU(4, 3))
    path.write_bytes(b"old")
    with pytest.raises(trtrnn.export.MismatchError, match=r"x=14x3x4 .*'output' differs"):
        to_onnx(model, torch.randn(5, 2, 4), path)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
    to_onnx(model, torch.randn(5, 2, 4), path, verify=False)
    assert custom_op_types(path) == ["GruLayer"]


def test_weights_beyond_the_limit_of_one_file_go_beside_it(path, monkeypatch):
    monkeypatch.setattr("trtrnn.export.graph.storage.EMBEDDED_BYTES", 10_000)
    model = nn.LSTM(32, 32)
    to_onnx(model, torch.randn(5, 2, 32), path)
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert path.with_name("model.onnx.data").stat().st_size >= 2 * 4 * 32 * 32 * 4
    assert_file_matches(path, model, [(torch.randn(7, 3, 32),)])


def test_finalize_completes_a_file_from_plain_torch_onnx_export(path):
    original = nn.LSTM(4, 3).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            trtrnn.convert(original),
            (torch.randn(5, 2, 4),),
            path,
            dynamic_shapes=({0: "time", 1: "batch"},),
        )
    assert custom_op_types(path) == ["LstmRecurrence"]
    assert not onnx.load(path).functions
    for _ in range(2):
        finalize(path)
        assert [function.name for function in onnx.load(path).functions] == ["LstmRecurrence"]
    assert_file_matches(path, original, [(torch.randn(9, 3, 4),)])
    trtrnn.export.rewrite(path, path)
    assert custom_op_types(path) == ["LstmLayer"]
    assert_file_matches(path, original, [(torch.randn(9, 3, 4),)])


@pytest.mark.parametrize(
    ("forward", "steps"),
    [
        (lambda self, x: self.gru(x[-100:] if x.size(0) > 100 else x)[0], 7),
        (lambda self, x: self.gru(x if x.size(0) == 1 else x - x.mean(0))[0], 1),
    ],
    ids=["a long input", "a single frame"],
)
def test_a_branch_on_a_size_is_caught(tmp_path, forward, steps):
    model = module_of(forward, gru=nn.GRU(4, 4))
    with pytest.raises(trtrnn.export.MismatchError, match="depends on a size"):
        trtrnn.export.to_onnx(model, torch.randn(steps, 2, 4), tmp_path / "model.onnx")
