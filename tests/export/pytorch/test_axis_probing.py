"""Probing finds the axes that may change size. The expected ones are from torch.nn.GRU's docs."""

import pytest
import torch

from trtrnn.export.pytorch.axis_probing import (
    Axis,
    all_axes,
    growable_axes,
    lengthened,
    shortened,
    wrongly_fixed_axes,
)
from trtrnn.export.pytorch.eager import EagerModel
from trtrnn.export.pytorch.example import Example

TIME, BATCH_OF_X, BATCH_OF_H = Axis(0, 0), Axis(0, 1), Axis(1, 1)


def gru_example(steps, batch):
    model = torch.nn.GRU(40, 128)
    tensors = [torch.randn(steps, batch, 40), torch.randn(1, batch, 128)]
    return EagerModel(model, Example(model, tensors, {})).accepts, tensors


def test_time_and_batch_grow_and_the_number_of_layers_does_not():
    accepts, tensors = gru_example(1, 1)
    axes = growable_axes(accepts, tensors, fixed=())
    assert axes == [TIME, BATCH_OF_X, BATCH_OF_H]
    assert [t.shape for t in lengthened(tensors, axes, by=2)] == [(3, 3, 40), (1, 3, 128)]


def test_fixing_the_batch_of_one_input_fixes_it_in_all():
    assert growable_axes(*gru_example(1, 1), fixed={BATCH_OF_H}) == [TIME]


def test_a_search_that_finds_nothing_asks_for_a_larger_example():
    with pytest.raises(ValueError, match=r"2 axes of size 1 .* Give an example with a length"):
        growable_axes(lambda tensors: False, [torch.ones(1, 1, 4)], fixed=())


def test_one_axis_stands_for_each_quantity_that_can_be_resized():
    accepts, tensors = gru_example(5, 2)
    assert list(wrongly_fixed_axes(accepts, tensors, all_axes(tensors))) == [TIME, BATCH_OF_X]


def test_a_long_sequence_is_cut_and_a_wide_state_is_not():
    assert [t.shape for t in shortened(*gru_example(300, 2))] == [(64, 2, 40), (1, 2, 128)]
