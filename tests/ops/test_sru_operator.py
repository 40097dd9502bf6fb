"""Tests of the PyTorch binding, with trtrnn.ops.sru as the example, and of that op's errors."""

import multiprocessing

import pytest
import torch

from tests.simt.emulator import Emulator
from tests.support.cases import SRU_OPTIONS, sru_arguments
from tests.support.compare import (
    assert_close,
    assert_matches_float64,
    converted,
    results_and_gradients,
)
from trtrnn.ops import sru


def test_a_learned_scale_gets_its_gradient():
    arguments = sru_arguments(4, 3, 2, torch.float64, **SRU_OPTIONS["padded"])
    arguments["x"].masked_fill_(arguments["pad"][..., None], torch.nan)
    scale = arguments.pop("scale").requires_grad_()
    assert torch.autograd.gradcheck(lambda alpha: sru(**arguments, scale=alpha), scale)


def test_create_graph_counts_an_input_that_feeds_another_once():
    arguments = sru_arguments(4, 2, 3, torch.float64)
    x, v = arguments["x"].requires_grad_(), arguments["v"].requires_grad_()
    loss = sru(x.repeat(1, 1, 3), v, v, x=x)[0].square().sum()
    plain = torch.autograd.grad(loss, [x, v], retain_graph=True)
    for found, expected in zip(
        torch.autograd.grad(loss, [x, v], create_graph=True), plain, strict=True
    ):
        assert_close(found, expected)


def test_inference_keeps_nothing_for_a_backward_pass():
    arguments = sru_arguments(500, 4, 64)
    arguments["u"].requires_grad_()
    with torch.no_grad(), torch.profiler.profile(profile_memory=True) as profile:
        h, c = sru(**arguments)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated == h.nbytes + c.nbytes


def test_launches_use_the_tensors_device_and_its_current_stream(monkeypatch):
    emulator = Emulator().install(monkeypatch, device=1)
    emulator.streams = {0: 111, 1: 2**40 + 222}
    results_and_gradients(sru, sru_arguments(5, 3, 4))
    assert [(at.device, at.stream) for at in emulator.launches()] == [(1, 2**40 + 222)] * 3


@pytest.mark.gpu
def test_a_side_stream_on_the_last_gpu_can_be_captured(gpu):
    last = torch.device(gpu, torch.cuda.device_count() - 1)
    assert_matches_float64(sru, sru_arguments(50, 3, 40), last)
    arguments = converted(sru_arguments(50, 3, 40), last)
    # A launch on any other stream would be missing from the graph.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(last), torch.cuda.graph(graph, stream=torch.cuda.Stream(last)):
        h, _ = sru(**arguments)
    arguments["u"].normal_()
    graph.replay()
    assert torch.equal(h, sru(**arguments)[0])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    arguments = sru_arguments(64, 8, 128)
    sru(**arguments)
    child = multiprocessing.get_context("fork").Process(target=sru, kwargs=arguments, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_the_callers_floating_point_mode_is_left_alone():
    sru(**sru_arguments(5, 3, 4))
    assert torch.tensor(1e-40) * 0.5 > 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"u": torch.zeros(5, 12)}, ValueError, r"u must be \(time, batch, .*got \(5, 12\)"),
        ({"u": torch.zeros(5, 3, 13)}, ValueError, r"last axis of u must be .* 12 .*got 13"),
        ({"u": torch.zeros(5, 3, 16)}, ValueError, r"12 when x is given, got 16"),
        ({"u": torch.zeros(5, 3, 12).long()}, TypeError, r"u must be float32, .*got torch.int64"),
        ({"u": [1.0]}, TypeError, r"u must be a tensor, got list"),
        ({"v": torch.zeros(7)}, ValueError, r"length of v .* multiple of 2 .*got 7"),
        ({"v": torch.zeros(2, 4)}, ValueError, r"v must be \(2 \* width\), got \(2, 4\)"),
        ({"bias": torch.zeros(4)}, ValueError, r"bias must be .* = \(8,\), got \(4,\)"),
        ({"c0": torch.zeros(1, 4)}, ValueError, r"c0 must be .* = \(3, 4\), got \(1, 4\)"),
        ({"c0": torch.zeros(3, 4).double()}, TypeError, r"c0 must be torch.float32 .*float64"),
        ({"c0": torch.zeros(3, 4, device="meta")}, ValueError, r"c0 must be on cpu, .*got meta"),
        ({"x": torch.zeros(5, 3, 4).half()}, TypeError, r"x must be torch.float32 .*float16"),
        ({"pad": torch.zeros(3, 5)}, ValueError, r"pad .* = \(5, 3\), got \(3, 5\). Transpose it"),
        ({"x": None, "scale": 2.0}, ValueError, r"scale multiplies x, but x is None"),
        ({"direction": "up"}, ValueError, r"direction must be one of .*'both'.*got 'up'"),
        ({"activation": "gelu"}, ValueError, r"activation must be one of .*got 'gelu'"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        sru(**sru_arguments(5, 3, 4) | change)


def test_a_dropout_mask_that_wants_a_gradient_is_refused():
    mask = torch.ones(3, 4, requires_grad=True)
    with pytest.raises(RuntimeError, match="dropout_mask has no gradient"):
        sru(**sru_arguments(5, 3, 4), dropout_mask=mask)[0].sum().backward()
