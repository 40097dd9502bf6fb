"""What users do with a model whose loops `convert` has lifted."""

import copy
import io
import re
import runpy
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import trtrnn
from tests.loops import forms
from tests.loops.compare import assert_same, runs_python_at_each_step
from tests.loops.forms import Parts
from tests.loops.left_alone import unseen
from trtrnn import loops_of

X = torch.linspace(-2, 2, 40, dtype=torch.float64).view(2, 5, 4).sin()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.wx, self.wh, self.norm = nn.Linear(4, 6), nn.Linear(6, 6), nn.BatchNorm1d(4)
        self.gain, self.limit, self.calls = 1.0, None, 0

    def forward(self, x):
        self.calls += 1
        return self.states(self.norm(x.transpose(1, 2)).transpose(1, 2))

    @torch.no_grad()
    def last(self, x):
        return self.states(x)[-1]

    def states(self, x):
        h, ys = x.new_zeros(len(x), 6), []
        for t in range(x.shape[1]):
            h = torch.tanh(self.wx(x[:, t]) + self.wh(h) * self.gain)
            if self.limit is not None and h.abs().max() > self.limit:
                h = h / 2
            ys.append(h)
        return ys


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def forward(self, x):
        return torch.stack(self.encoder(x))


@pytest.fixture
def pair():
    model = Outer().double()
    return trtrnn.convert(model, example=X), model


def test_the_original_its_code_and_the_random_generator_are_left_alone():
    model, code = Outer().double(), Encoder.states.__code__
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    converted = trtrnn.convert(model, example=(X,))
    assert torch.equal(generator, torch.get_rng_state())
    for each in (model, converted):
        torch.testing.assert_close(each.state_dict(), before, rtol=0, atol=0)
        assert each.encoder.calls == 0
        assert all(weight.grad is None for weight in each.parameters())
    assert not runs_python_at_each_step(converted)
    assert runs_python_at_each_step(model)
    assert Encoder.states.__code__ is code


def test_without_an_example_no_loop_is_lifted():
    with pytest.warns(UserWarning, match="nothing to convert.*pass an example"):
        converted = trtrnn.convert(Outer())
    assert runs_python_at_each_step(converted)


def test_the_report_names_the_file_and_the_line(pair):
    [loop] = loops_of(pair[0])
    line = Encoder.states.__code__.co_firstlineno + 2
    assert str(loop) == f"the loop at {__file__}:{line} was lifted"


def test_a_wrong_example_is_refused():
    with pytest.raises(ValueError, match="convert: the model refuses the example"):
        trtrnn.convert(Outer(), example=torch.zeros(2, 5, 3))


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda m: trtrnn.convert(m, example=X)]
)
def test_a_copy_is_lifted_too(pair, duplicate):
    other = duplicate(pair[0])
    assert loops_of(other) == loops_of(pair[0])
    assert_same(other, pair[1])
    assert not runs_python_at_each_step(saved_and_loaded(other))


def test_a_part_and_its_other_methods_are_lifted_and_return_plain_lists(pair):
    encoder = pair[0].encoder
    assert type(encoder(torch.cat([X] * 3, 1))) is list
    assert not runs_python_at_each_step(encoder, encoder.last)


def test_training_follows_the_original(pair):
    x = torch.randn(3, 12, 4, dtype=torch.float64)
    for model in pair:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in pair))


def test_a_changed_attribute_takes_effect(pair):
    for model in pair:
        model.encoder.gain = 0.5
    assert_same(*pair)
    for model in pair:
        model.encoder.limit = 0.5
    with pytest.warns(UserWarning, match="in this call.*branches on a tensor's values"):
        assert_same(*pair)


def test_a_number_that_changes_with_each_call_stops_being_compiled(pair):
    x = torch.cat([X] * 2, 1)

    def anneal():
        for i in range(20):
            for model in pair:
                model.encoder.gain = 0.7 + i / 1000
            torch.testing.assert_close(pair[0](x), pair[1](x))

    with torch.no_grad(), pytest.warns(UserWarning, match="number that changes from call to call"):
        anneal()


def test_a_hook_that_is_added_later_sees_every_step(pair):
    seen, x = [], torch.cat([X] * 2, 1)
    pair[0](x)
    pair[0].encoder.wh.register_forward_hook(lambda module, args, y: seen.append(y))
    with pytest.warns(UserWarning, match="side effect"):
        pair[0](x)
    assert len(seen) == 10


def test_an_error_in_a_step_reaches_the_caller_as_it_is(pair):
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(RuntimeError, match="mat1 and mat2"),
    ):
        pair[0].encoder.states(torch.zeros(2, 9, 5, dtype=torch.float64))
    assert not torch.overrides._get_current_function_mode_stack()
    assert_same(*pair)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(pair, reentrant):
    x = torch.randn(3, 9, 4, dtype=torch.float64, requires_grad=True)
    pair[0].encoder.gain = pair[1].encoder.gain = 0.25 + reentrant / 2
    for model in pair:
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close(*([w.grad for w in model.parameters()] for model in pair))


def test_inference_mode_autocast_and_compile(pair):
    converted, model = (each.float().eval() for each in pair)
    x = torch.randn(3, 9, 4)
    with warnings.catch_warnings(action="error"):
        with torch.inference_mode():
            torch.testing.assert_close(converted(x), model(x))
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(converted(x), model(x), atol=0.05, rtol=0)
    torch.testing.assert_close(torch.compile(converted, backend="eager")(x), model(x))


def test_threads_run_the_copy_and_the_original_at_once(pair):
    converted, model = (each.eval() for each in pair)
    x = torch.randn(3, 12, 4, dtype=torch.float64)
    expected, results = model(x), []

    def work(each):
        results.extend(each(x) for _ in range(20))

    threads = [threading.Thread(target=work, args=[m]) for m in (converted, converted, model)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [expected] * 60)


def test_parametrizations_can_be_removed_afterwards():
    model = Parts(forms.a_learned_start).double()
    parametrize.register_parametrization(model, "h0", nn.Tanh())
    nn.utils.parametrizations.weight_norm(model.wh)
    converted = trtrnn.convert(model, example=X)
    assert_same(converted, model)
    parametrize.remove_parametrizations(converted, "h0")
    assert not runs_python_at_each_step(converted)


def test_the_check_leaves_only_the_loop_whose_results_differ():
    model = Parts(forms.index_and_stack, unseen).double()
    with pytest.warns(UserWarning, match="left_alone.py.* made output 2 differ"):
        converted = trtrnn.convert(model, example=X)
    assert [loop.reason is None for loop in loops_of(converted)] == [True, False]
    assert_same(converted, model)


SOURCE = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        h = x[:, 0]
        for frame in x.unbind(1):
            h = (h * 0.5 + frame).tanh()
        return h
"""


def test_a_loop_without_its_source_is_named(tmp_path):
    exec(compile(SOURCE, "<typed>", "exec"), scope := {"__name__": "typed"})
    with pytest.warns(UserWarning, match="<typed>:7 was not lifted.*source cannot be found"):
        trtrnn.convert(scope["Model"](), example=X)

    (file := tmp_path / "model.py").write_text(SOURCE)
    model = runpy.run_path(str(file))["Model"]()
    file.write_text(SOURCE.replace("0.5", "0.7"))
    with pytest.warns(UserWarning, match=re.escape(f"{file}:7") + ".*source has changed"):
        trtrnn.convert(model, example=X)
