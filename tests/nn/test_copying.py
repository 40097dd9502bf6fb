"""The hooks of a model's copy refer to the copy, and the original stays as it was."""

import functools
import sys
import types
import weakref

import pytest
import torch
from torch import nn

import trtrnn
from trtrnn.nn.conversion import copy_of, left_unchanged

pytestmark = pytest.mark.filterwarnings("error:in the copy of the model")

X = torch.linspace(-1, 1, 24).view(3, 2, 4)
MODEL = None


class Tapped(nn.Module):
    """Returns what a hook, which the test adds, has taken from its layer."""

    def __init__(self):
        super().__init__()
        self.rnn, self.tap = nn.GRU(4, 4), None

    def forward(self, x):
        self.rnn(x)
        return self.tap

    def keep(self, module, args, output):
        self.tap = output[0]


def keep(model, log, module, args, output):
    model.tap = output[0]
    log.append(output[0])


class Keeper:
    def __init__(self, model, log):
        self.model, self.log = model, log

    def __call__(self, *call):
        keep(self.model, self.log, *call)


def recursive(model, log):
    def hook(*call, again=True):
        return hook(*call, again=False) if again else keep(model, log, *call)

    return hook


def through(wrap, unwrap):
    def make(model, log):
        wrapped = wrap(model)
        return lambda *call: keep(unwrap(wrapped), log, *call)

    return make


HOOKS = {
    "closure": lambda model, log: lambda *call: keep(model, log, *call),
    "default": lambda model, log: lambda m, a, y, own=model, to=log: keep(own, to, m, a, y),
    "keyword default": lambda model, log: lambda *call, own=model: keep(own, log, *call),
    "partial": lambda model, log: functools.partial(keep, model, log),
    "object": Keeper,
    "method": lambda model, log: Keeper(model, log).__call__,
    "decorated": lambda model, log: torch.no_grad()(lambda *call: keep(model, log, *call)),
    "recursive": recursive,
    "dict": through(lambda model: {"it": [model]}, lambda table: table["it"][0]),
    "own method": through(lambda model: model.keep, lambda method: method.__self__),
    "weak reference": through(weakref.ref, lambda reference: reference()),
    "weak proxy": through(weakref.proxy, lambda proxy: proxy),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_writes_to_the_copy_and_to_the_users_log(kind):
    model, log = Tapped(), []
    model.rnn.register_forward_hook(HOOKS[kind](model, log))
    expected, stale = model(X), model(-X)
    twice = trtrnn.convert(trtrnn.convert(model))
    torch.testing.assert_close(twice(X), expected)
    assert model.tap is stale
    assert len(log) == 3
    assert log[-1] is twice.tap


def test_functions_among_the_attributes_use_the_copys_layers_and_tensors():
    model, calls = nn.ModuleDict({"rnn": nn.GRU(4, 4)}), 0
    model.register_buffer("scale", scale := torch.ones(()))
    rnn, bias = model.rnn, model.rnn.bias_ih_l0

    def forward(self, x):
        nonlocal calls
        calls += 1
        return self.steps[0][0](rnn(x)[0]) + bias[0]

    model.steps, model.forward = [(lambda y: y * scale,)], types.MethodType(forward, model)
    expected, converted = model(X), trtrnn.convert(model)
    for tensor in model.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(converted(X), expected)
    assert calls == 2


def test_an_object_whose_hook_does_not_use_the_model_is_shared():
    class Trainer:
        def note(self, module, args, output):
            self.last = module

    trainer = Trainer()
    trainer.model = nn.GRU(4, 4)
    trainer.model.register_forward_hook(trainer.note)
    converted = trtrnn.convert(trainer.model)
    converted(X)
    assert trainer.last is converted


def test_a_handle_that_the_model_keeps_removes_the_copys_hook():
    layer = nn.GRU(4, 4)
    layer.handle = layer.register_forward_hook(lambda *call: "hooked")
    converted = trtrnn.convert(layer)
    assert converted(X) == "hooked"
    converted.handle.remove()
    assert (layer(X), type(converted(X))) == ("hooked", tuple)


def test_parameters_keep_their_hooks_attributes_and_gradients():
    layer, stepped = nn.GRU(4, 4), []
    weight = layer.weight_hh_l0
    weight._optim, weight.grad = {"lr": 0.1}, torch.ones_like(weight)
    weight.register_hook(lambda grad: weight.detach().clone())
    weight.register_post_accumulate_grad_hook(stepped.append)
    copied = (converted := trtrnn.convert(layer)).weight_hh_l0
    nn.init.constant_(copied, 2)
    converted(X)[0].sum().backward()
    assert copied._optim == {"lr": 0.1}
    assert (copied.grad.unique().tolist(), weight.grad.unique().tolist()) == ([3], [1])
    assert list(map(id, stepped)) == [id(copied)]


@pytest.fixture
def global_model(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "MODEL", Tapped())
    MODEL.rnn.register_forward_hook(lambda *call: MODEL.keep(*call))
    return MODEL


def test_convert_names_a_hook_that_reaches_the_original_as_a_global(global_model):
    with pytest.warns(UserWarning, match="the hook <lambda> of rnn can still read") as caught:
        trtrnn.convert(global_model)
    assert caught[0].filename == __file__


def test_the_exporters_copy_serves_even_that_hook(global_model):
    with left_unchanged(global_model):
        torch.testing.assert_close(copy_of(global_model)(X), global_model.rnn.forward(X)[0])
        assert global_model.tap is None
        global_model.from_another_thread = 1
    assert global_model.from_another_thread == 1


def test_what_a_hook_writes_through_another_object_is_undone():
    model = Tapped()
    model.register_buffer("count", torch.zeros(()))
    model.seen, holder = [], types.SimpleNamespace(model=model)

    def hook(module, args, output):
        holder.model.tap = holder.model.added = output[0]
        holder.model.count += 1
        holder.model.seen.append(module)

    model.rnn.register_forward_hook(hook)
    with left_unchanged(model), pytest.warns(UserWarning, match="the hook hook of rnn"):
        copy_of(model)(X)
    assert (model.tap, model.count, model.seen, hasattr(model, "added")) == (None, 0, [], False)


def test_what_a_hook_writes_through_a_view_is_undone():
    model = Tapped()
    model.register_buffer("counts", torch.zeros(2))
    first = model.counts[:1]

    def hook(*call):
        first.add_(1)

    model.rnn.register_forward_hook(hook)
    with left_unchanged(model), pytest.warns(UserWarning, match="the hook hook of rnn"):
        copy_of(model)(X)
    assert model.counts.tolist() == [0, 0]


class Counted(nn.Module):
    cache = {}  # noqa: RUF012

    def forward(self, x):
        self.cache["x"] = x
        MODEL.history["shapes"].add(x.shape)
        MODEL.rnn.weight_hh_l0.data.zero_()


def test_what_a_method_writes_through_a_global_or_its_class_is_undone(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "MODEL", Counted())
    MODEL.rnn, MODEL.history = nn.GRU(4, 4), {"shapes": {1}}
    weight = MODEL.rnn.weight_hh_l0.clone()
    with left_unchanged(MODEL):
        copy_of(MODEL)(X)
    assert (MODEL.cache, MODEL.history) == ({}, {"shapes": {1}})
    assert torch.equal(MODEL.rnn.weight_hh_l0, weight)


def test_the_exporters_calls_stay_out_of_a_hook_objects_records():
    model, log = Tapped(), []
    model.rnn.register_forward_hook(Keeper(model, log))
    stale = model(-X)
    torch.testing.assert_close(copy_of(model)(X), model.rnn.forward(X)[0])
    assert model.tap is stale
    assert len(log) == 1


def test_an_attribute_named_like_a_global_model_is_no_way_to_it(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "MODEL", nn.GRU(4, 4))
    MODEL.MODEL = "hooked"
    MODEL.register_forward_hook(lambda module, *call: module.MODEL)
    assert trtrnn.convert(MODEL)(X) == "hooked"


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")
def test_a_scripted_submodule_is_copied():
    model = nn.Sequential(torch.jit.script(nn.Linear(4, 4)), nn.GRU(4, 4))
    with left_unchanged(model):
        expected, copied = model(X), copy_of(model)
    model[0].weight.data.zero_()
    torch.testing.assert_close(copied(X), expected)
