"""`to_onnx` writes each Python loop over time as one node, which gives the loop's results."""

import onnx_ir as ir
import pytest
import torch
from torch import nn

from tests.loops import forms, left_alone
from tests.loops.forms import LIFTED, Parts
from tests.support.exporting import assert_file_matches, custom_op_types, declared_shapes, module_of
from trtrnn import convert
from trtrnn.export import build_engine, register_module, to_onnx

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# Forms share a file, since each export has a fixed cost. This one has no batch to name.
GROUPS = [[form for form in LIFTED if form is not forms.no_batch_at_all][i::6] for i in range(6)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def examples():
    return [(torch.randn(batch, steps, 4),) for batch, steps in [(1, 1), (3, 2), (2, 37)]]


def assert_dynamic_and_right(path, model):
    assert declared_shapes(path)["x"] == ["batch", "time", 4]
    assert_file_matches(path, model.eval(), examples())


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group[0].__name__)
def test_each_form_becomes_one_node_with_a_dynamic_length(group, path):
    model = Parts(*group)
    report = to_onnx(model, torch.randn(2, 5, 4), path)
    assert [loop.reason for loop in report.loops] == [None] * sum(map(LIFTED.get, group))
    # Two forms have a second loop with no state, and one loop runs for each of two layers.
    nodes = sum(map(LIFTED.get, group)) - len(
        {forms.in_a_helper, forms.a_head_on_each_output} & {*group}
    )
    assert len(custom_op_types(path)) == nodes + (forms.a_loop_for_each_layer in group)
    assert_dynamic_and_right(path, model)


def test_the_file_does_not_depend_on_the_example_and_builds_an_engine(path):
    model, sizes = Parts(forms.lstm_cell, forms.gru_cell_in_reverse, forms.no_state_at_first), []
    for batch, steps in (1, 1), (2, 40):
        to_onnx(model, torch.randn(batch, steps, 4), path)
        assert custom_op_types(path) == ["LstmLayer", "GruLayer", "CellLayer"]
        assert_dynamic_and_right(path, model)
        sizes.append(path.stat().st_size)
    assert sizes[0] == pytest.approx(sizes[1], abs=100)
    shapes = {"time": (1, 5, 100), "batch": (1, 2, 4)}
    build_engine(path, path.with_suffix(".engine"), shapes=shapes, backend="rtx")


def test_a_converted_model_in_standard_operators(path):
    model = Parts(forms.lstm_cell, forms.gru_cell_in_reverse, forms.assigning_steps)
    x = torch.randn(2, 5, 4)
    to_onnx(convert(model, example=x), x, path, standard=True)
    kinds = [node.op_type for node in ir.load(path).graph.all_nodes()]
    assert [*map(kinds.count, ["LSTM", "GRU", "Scan"]), custom_op_types(path)] == [1, 1, 1, []]
    assert_dynamic_and_right(path, model)


def forecast(self, x, like):
    h, frame, ys = self.cell(x), x, []
    for _ in range(like.shape[1]):
        h = self.cell(frame, h)
        ys.append(frame := self.head(h))
    return torch.stack(ys, 1)


def test_a_forecast_takes_its_length_from_another_input(path):
    model = module_of(forecast, cell=nn.GRUCell(4, 6), head=nn.Linear(6, 4))
    to_onnx(model, (torch.randn(2, 4), torch.zeros(1, 5)), path)
    assert_file_matches(path, model, [(torch.randn(3, 4), torch.zeros(1, n)) for n in (1, 30)])


class Parked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("h", torch.zeros(2, 4))
        self.batch, self.scale = 2, Doubled()

    def forward(self, x):
        if self.batch != x.shape[0]:
            self.batch = x.shape[0]
        self.h = self.h.new_zeros(x.shape[0], 4)
        for frame in x.unbind(1):
            dict(self.named_buffers())["h"].mul_(0.5).add_(self.scale(frame))
        return self.h


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def test_a_buffer_that_is_reset_a_remembered_batch_and_a_registered_module(path):
    register_module(Doubled, "Doubled", domain="test.loops")
    to_onnx(model := Parked(), torch.randn(2, 5, 4), path)
    assert_dynamic_and_right(path, model)


def carrying(self, x):
    for frame in x.unbind(1):
        self.memory = self.step(frame, self.zeros(x) if self.memory is None else self.memory)
    return self.memory


def test_a_state_that_is_not_reset_is_still_refused(path):
    with pytest.raises(ValueError, match=r"keeps state between calls in .* 'memory'"):
        to_onnx(Parts(carrying), torch.randn(2, 5, 4), path)


def test_a_loop_that_is_left_is_named_and_unrolled_beside_a_lifted_one(path):
    model = Parts(forms.index_and_stack, left_alone.branches_periodically)
    with (
        pytest.warns(UserWarning, match=r"left_alone.py:\d+ was not lifted.*step's number"),
        pytest.warns(UserWarning, match="time became fixed at 9"),
    ):
        report = to_onnx(model, torch.randn(2, 9, 4), path)
    assert [loop.reason is None for loop in report.loops] == [True, False]
    assert_file_matches(path, model.eval(), [(torch.randn(3, 9, 4),)])


def test_a_loop_whose_file_fails_verification_is_left(path):
    model = Parts(left_alone.unseen)
    with (
        pytest.warns(UserWarning, match="was not lifted, since it could then not be exported"),
        pytest.warns(UserWarning, match="time became fixed at 5"),
    ):
        to_onnx(model, torch.randn(2, 5, 4), path)
    assert_file_matches(path, model.eval(), [(torch.randn(3, 5, 4),)])


def test_loops_over_layers_are_not_mentioned(path):
    report = to_onnx(Parts(left_alone.over_layers), torch.randn(2, 5, 4), path)
    assert report.loops == ()
