"""A bad call gets the same error however it runs, and whatever ran before it."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import trtrnn
from tests.support.cases import PADDED, dense_arguments, each
from tests.support.compare import reference_only
from tests.support.exporting import Function
from trtrnn.ops import lstm


def called(function, *tensors):
    return function(*tensors)


def compiled(function, *tensors):
    torch.compiler.reset()
    return torch.compile(function, backend="eager")(*tensors)


def exported(function, *tensors):
    return torch.export.export(Function(function), tensors)


def on_fake_tensors(function, *tensors):
    with FakeTensorMode() as mode:
        return function(*map(mode.from_tensor, tensors))


def without_kernels(function, *tensors):
    with reference_only():
        return function(*tensors)


@pytest.mark.parametrize("run", [called, compiled, exported, on_fake_tensors, without_kernels])
def test_a_bias_that_would_broadcast_is_refused_however_the_op_runs(run):
    with pytest.raises(ValueError, match=r"lstm: bias_ih must be .* = \(16,\), got \(1,\)"):
        run(lstm, torch.zeros(5, 3, 16), torch.zeros(16, 4), torch.zeros(1))


@each(PADDED)
def test_each_tensor_is_checked_after_a_good_call(case):
    arguments = case.arguments(5, 3, 4)
    case.op(**arguments)
    _, *others = (name for name, value in arguments.items() if torch.is_tensor(value))
    for name in others:
        good = arguments[name]
        bad = [(good[None], ValueError), (good.to("meta"), ValueError), ([1.0], TypeError)]
        if good.is_floating_point():
            bad.append((good.double(), TypeError))
        for value, error in bad:
            with pytest.raises(error, match=f"^{case.op.__name__}: {name} must be"):
                case.op(**arguments | {name: value})


def test_a_type_that_autocast_allowed_is_refused_without_it():
    arguments = dense_arguments(5, 3, 4, gates=4)
    arguments["gates"] = arguments["gates"].bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        lstm(**arguments)
    with pytest.raises(TypeError, match=r"weight_hh must be torch\.bfloat16 .*got torch\.float32"):
        lstm(**arguments)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("kind", "parameter"), [("LSTM", "bias_hh_l0"), ("GRUCell", "bias_ih"), ("SRUCell", "bias")]
)
def test_a_layer_names_itself_for_a_parameter_of_the_wrong_size(kind, parameter, device):
    with torch.device(device):
        layer = getattr(trtrnn.nn, kind)(4, 4)
        setattr(layer, parameter, torch.nn.Parameter(torch.zeros(1)))
        with pytest.raises(ValueError, match=rf"^{kind}: bias\w* must be .*got \(1,\)"):
            layer(torch.zeros(3, 4))
