"""`convert` lifts each form of loop, and leaves alone what it must."""

import inspect
import warnings
from copy import deepcopy

import pytest
import torch

import trtrnn
from tests.loops import forms
from tests.loops.compare import assert_same, runs_python_at_each_step
from tests.loops.forms import LIFTED, Parts
from tests.loops.left_alone import IGNORED, LEFT
from trtrnn.loops.scope import sites_of
from trtrnn.nn._lifted import lift_loops_of


def named(functions):
    return pytest.mark.parametrize("form", functions, ids=lambda form: form.__name__)


def converted(model, batch=2, steps=5):
    return trtrnn.convert(model, example=torch.randn(batch, steps, 4, dtype=torch.float64))


@named(LIFTED)
@pytest.mark.filterwarnings("error")
def test_a_lifted_loop_has_the_results_and_gradients_of_the_original(form):
    model = Parts(form).double()
    copy = converted(model)
    assert [loop.reason for loop in trtrnn.loops_of(copy)] == [None] * LIFTED[form]
    assert_same(copy, model)
    assert_same(copy.eval(), model.eval(), [(2, 11)])
    assert not runs_python_at_each_step(copy)


@named(LEFT)
def test_a_loop_that_cannot_be_lifted_is_named_and_stays_right(form):
    model, (lines, first) = Parts(form).double(), inspect.getsourcelines(form)
    line = first + next(
        i for i, text in enumerate(lines) if text.startswith(("    for", "    while"))
    )
    with pytest.warns(UserWarning, match=f"left_alone.py:{line} was not lifted.*{LEFT[form]}"):
        copy = converted(model)
    assert type(copy) is Parts
    assert_same(copy, model)


@named([form for form in LEFT if form.__name__ != "runs_while"])
def test_a_loop_that_is_given_up_in_a_later_call_goes_on_as_written(form):
    model = Parts(form).double()
    copy = deepcopy(model)
    lift_loops_of(copy, ["forward"], frozenset((form, site) for site in sites_of(form)))
    with pytest.warns(UserWarning, match=f"in this call.*{LEFT[form]}"):
        assert_same(copy, model, [(3, 12)])


@named(IGNORED)
def test_a_loop_over_something_else_is_not_mentioned(form):
    model = Parts(form).double()
    with warnings.catch_warnings(action="error"):
        copy = converted(model)
    assert (trtrnn.loops_of(copy), type(copy)) == ((), Parts)


@pytest.mark.parametrize(("batch", "steps"), [(1, 2), (2, 2), (6, 6), (4, 3)])
def test_sizes_that_coincide_in_the_example_do_not_matter(batch, steps):
    model = Parts(
        forms.layers_in_one_loop, forms.one_frame_of_a_layer, forms.counting_down
    ).double()
    copy = converted(model, batch, steps)
    assert [loop.reason for loop in trtrnn.loops_of(copy)] == [None] * 3
    assert_same(copy, model, [(batch, 9), (3, 8)])


@pytest.mark.parametrize(
    ("form", "nodes"),
    [
        (forms.lstm_cell, ["LstmRecurrence"]),
        (forms.gru_cell_in_reverse, ["GruRecurrence"]),
        (forms.a_loop_for_each_layer, ["GruRecurrence"] * 2),
    ],
)
def test_a_loop_over_torchs_cell_runs_as_the_built_in_layer(form, nodes):
    copy, x = converted(Parts(form).double()), torch.randn(2, 30, 4, dtype=torch.float64)
    with torch.no_grad(), trtrnn.ops.record_schedules() as ran:
        copy(x)
    assert [node for node, _ in ran] == nodes
