"""Probing finds the axes that may change size. The expected ones are from torch.nn's docs."""

import pytest
import torch
from torch import nn

from tests.support.exporting import module_of
from trtrnn.export.pytorch.axis_probing import find_free_axes
from trtrnn.export.pytorch.eager import EagerModel
from trtrnn.export.pytorch.example import Example
from trtrnn.export.pytorch.observation import Observation


def free_axes(forward, *shapes, fixed=()):
    """Return each free axis as its kind and its (input, axis) pairs."""
    model = module_of(forward, gru=nn.GRU(4, 6), cell=nn.GRUCell(4, 6))
    tensors = [torch.randn(shape) for shape in shapes]
    eager = EagerModel(model, Example(model, tensors, {}))
    eager.call(tensors, seen := Observation())
    return [(free.kind, *free.rates) for free in find_free_axes(eager, tensors, seen, fixed)]


@pytest.mark.parametrize(("steps", "batch"), [(1, 1), (5, 2), (4, 4), (6, 1), (300, 2)])
def test_time_and_batch_are_free_and_the_number_of_layers_is_not(steps, batch):
    found = free_axes(lambda m, x, h: m.gru(x, h), (steps, batch, 4), (1, batch, 6))
    assert found == [("time", (0, 0)), ("batch", (0, 1), (1, 1))]


def test_fixing_the_batch_of_one_input_fixes_it_in_all():
    found = free_axes(lambda m, x, h: m.gru(x, h), (1, 1, 4), (1, 1, 6), fixed={(1, 1)})
    assert found == [("time", (0, 0))]


def test_features_that_must_add_up_are_not_free():
    found = free_axes(lambda m, a, b: m.gru(torch.cat([a, b], 2)), (5, 2, 3), (5, 2, 1))
    assert found == [("time", (0, 0), (1, 0)), ("batch", (0, 1), (1, 1))]


def test_an_axis_that_no_recurrence_sees_is_neither_time_nor_batch():
    found = free_axes(lambda m, x: m.gru(x.sum(3)), (5, 2, 4, 3))
    assert found == [("time", (0, 0)), ("batch", (0, 1)), (None, (0, 3))]


def test_samples_grow_with_their_frames():
    def forward(m, frames, samples):
        return m.gru(frames.repeat_interleave(3, 0) + samples)

    assert free_axes(forward, (5, 2, 4), (15, 2, 4))[0] == ("time", (0, 0), (1, 0))


def test_the_axis_of_a_python_loop_is_time():
    found = free_axes(lambda m, x: [m.cell(frame) for frame in x.transpose(0, 1)], (2, 5, 4))
    assert sorted(found) == [("batch", (0, 0)), ("time", (0, 1))]
