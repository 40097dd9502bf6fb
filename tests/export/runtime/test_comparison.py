"""The error of one output against another."""

import numpy as np
import pytest

from trtrnn.export.runtime.comparison import error_of

SCORES = np.array([4.0, -2.0, 1.0, 0.5])


@pytest.mark.parametrize("fill", [-1e3, -1e4, -65504, -1e9, 1e9, -3.4e38, -np.inf])
def test_a_masks_fill_value_hides_no_error(fill):
    expected = np.append(SCORES, fill)
    assert error_of(expected, expected) == 0
    assert error_of(np.append(SCORES + 1, fill), expected) == 1 / 4


def test_fill_values_of_several_sizes_hide_no_error_in_large_scores():
    fills = [-1e9, -2e9, -1e30]
    assert error_of(np.append(SCORES * 500 + 20, fills), np.append(SCORES * 500, fills)) == 0.01


def test_a_fill_value_with_a_score_added_may_be_rounded_otherwise():
    expected = np.append(SCORES, SCORES - 1e4)
    assert error_of(expected.astype(np.float16), expected) < 1e-3
    assert error_of((expected + 1).astype(np.float16), expected) == 1 / 4


def test_a_wrong_fill_value_is_an_error():
    assert error_of(np.append(SCORES, 0), np.append(SCORES, -1e9)) == 1


@pytest.mark.parametrize("values", [[-1e6, 1e5, 3e3, 100, 0], [1e6, 0.1, 0]], ids=["wide", "peak"])
def test_large_results_still_set_the_scale(values):
    expected = np.array(values)
    assert error_of(expected + 1, expected) == 1e-6
