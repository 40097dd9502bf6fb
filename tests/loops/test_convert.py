"""What users do with a model whose loops `convert` has lifted."""

import copy
import dataclasses
import gc
import io
import random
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
from trtrnn.cell.pytorch import cache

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


def overwriting(self, x):
    y = x.new_zeros(x.shape[1] + 1, len(x), 6)
    for t in range(x.shape[1]):
        y[t + 1] = self.step(x[:, t], y[t])
    return y


def test_a_model_that_has_no_gradients_is_checked_by_its_outputs():
    model, x = Parts(overwriting).double(), X.repeat(1, 3, 1)
    converted = trtrnn.convert(model, example=X)
    assert [loop.reason for loop in loops_of(converted)] == [None]
    torch.testing.assert_close(converted(x), model(x))


@dataclasses.dataclass(slots=True)
class Result:
    h: torch.Tensor


def test_a_result_in_a_dataclass_with_slots_is_checked():
    model = Parts(lambda self, x: Result(unseen(self, x))).double()
    with pytest.warns(UserWarning, match="made output 0 differ"):
        trtrnn.convert(model, example=X)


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


@pytest.mark.parametrize("form", [forms.assigning_steps, forms.no_state_at_first, forms.lstm_cell])
def test_a_call_keeps_no_tensor_until_the_next_collection(form):
    converted, x = trtrnn.convert(Parts(form).double(), example=X), X.repeat(1, 3, 1)
    converted(x)
    gc.collect()
    gc.disable()
    try:
        before = sum(type(each) is torch.Tensor for each in gc.get_objects())
        converted(x)
        assert sum(type(each) is torch.Tensor for each in gc.get_objects()) == before
    finally:
        gc.enable()


def test_a_changed_attribute_takes_effect(pair):
    for model in pair:
        model.encoder.gain = 0.5
    assert_same(*pair)
    for model in pair:
        model.encoder.limit = 0.5
    with pytest.warns(UserWarning, match="in this call.*branches on a tensor's values"):
        assert_same(*pair)


@pytest.fixture
def compilations(monkeypatch):
    steps, compile_step = [], cache.compile_step
    monkeypatch.setattr(cache, "compile_step", lambda *a: steps.append(a) or compile_step(*a))
    return steps


def averaging(self, x):
    (batch, steps, _), h = x.shape, self.zeros(x)
    for t in range(steps):
        h = h + self.step(x[:, t], h.view(batch, 2, 3).flip(1).reshape(batch, 6)) / steps
    return h


def test_a_length_or_a_batch_as_a_number_needs_no_program_of_its_own(compilations):
    model = Parts(averaging).double()
    converted = trtrnn.convert(model, example=X)
    assert_same(converted, model, [(4, 9)])
    compilations.clear()
    assert_same(converted, model, [(batch, 5 + batch) for batch in range(7, 20)])
    assert not compilations


def attending(self, x):
    h, keys = self.zeros(x), self.wx(x)
    for t in range(x.shape[1]):
        weights = (keys * h[:, None]).sum(2, keepdim=True).softmax(1)
        h = self.step(x[:, t], (weights * keys).sum(1))
    return h


def test_a_step_whose_sizes_keep_changing_is_compiled_only_for_those_that_recur(compilations):
    model = Parts(attending).double()
    converted = trtrnn.convert(model, example=X)
    compilations.clear()
    with torch.no_grad(), pytest.warns(UserWarning, match="another program for almost every call"):
        results = [
            (converted(x), model(x))
            for steps in (*range(8, 24), *[30] * 20)
            for x in [torch.randn(2, steps, 4, dtype=torch.float64)]
        ]
    torch.testing.assert_close(*zip(*results, strict=True))
    assert len(compilations) == 8 + 1


def chunked(self, x):
    h = self.zeros(x)
    for chunk in x.split(2, 1):
        h = self.step(chunk.sum(1), h)
    return h


def test_frames_that_turn_out_to_differ_run_in_python():
    model = Parts(chunked).double()
    converted = trtrnn.convert(model, example=X.repeat(1, 2, 1))
    with pytest.warns(UserWarning, match="tensors differ in shape"):
        assert_same(converted, model, [(2, 21)])


NOISE = {"rate": 0.0}


def sometimes(self, x):
    h = self.zeros(x)
    for frame in x.unbind(1):
        h = self.step(frame, h * 0 if NOISE["rate"] and random.random() < NOISE["rate"] else h)
    return h


def test_a_changed_global_takes_effect(monkeypatch):
    model = Parts(sometimes).double()
    converted = trtrnn.convert(model, example=X)
    monkeypatch.setitem(NOISE, "rate", 0.1)
    with pytest.warns(UserWarning, match="draws random numbers in Python"):
        assert_same(converted, model, [(2, 30)])


def with_gaps(self, x):
    gaps = x.diff(dim=1, prepend=torch.full_like(x[:, :1], torch.nan)).detach()
    for t, gap in enumerate(gaps.unbind(1)):
        h = x[:, t] if t == 0 else x[:, t] + gap.sigmoid() * h  # noqa: F821
    return h


def test_an_input_that_the_first_step_ignores_may_be_nan():
    model = Parts(with_gaps).double()
    converted = trtrnn.convert(model, example=X)
    assert [loop.reason for loop in loops_of(converted)] == [None]
    assert_same(converted, model)


def test_a_hook_that_is_added_later_sees_every_step(pair):
    seen, x = [], torch.cat([X] * 2, 1)
    pair[0](x)
    pair[0].encoder.wh.register_forward_hook(lambda module, args, y: seen.append(y))
    with pytest.warns(UserWarning, match="side effect"):
        pair[0](x)
    assert len(seen) == 10


def test_so_does_a_hook_for_all_modules(pair):
    seen, x = [], torch.cat([X] * 2, 1)
    pair[0](x)
    with (
        nn.modules.module.register_module_forward_hook(lambda m, args, y: seen.append(m)),
        pytest.warns(UserWarning, match="side effect"),
    ):
        pair[0](x)
    assert seen.count(pair[0].encoder.wh) == 10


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


@pytest.mark.filterwarnings("error")
def test_threads_run_the_copy_and_the_original_at_once(pair):
    converted, model = (each.encoder.states for each in pair)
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
