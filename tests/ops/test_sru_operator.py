"""trtrnn.ops.sru as a citizen of PyTorch, and its errors."""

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

each_option = pytest.mark.parametrize("options", SRU_OPTIONS.values(), ids=SRU_OPTIONS)


def as_function(arguments):
    names = [name for name in ("u", "v", "bias", "c0", "x", "v_step", "scale") if name in arguments]

    def function(*tensors):
        return sru(**arguments | dict(zip(names, tensors, strict=True)))

    return function, [arguments[name].requires_grad_() for name in names]


@each_option
def test_gradcheck(device, options):
    arguments = converted(sru_arguments(4, 2, 2, torch.float64, **options), device)
    assert torch.autograd.gradcheck(*as_function(arguments), check_forward_ad=True)


def test_second_derivatives_are_right():
    arguments = sru_arguments(3, 2, 2, torch.float64, **SRU_OPTIONS["padded"])
    assert torch.autograd.gradgradcheck(*as_function(arguments))


def test_create_graph_counts_an_input_that_feeds_another_once():
    arguments = sru_arguments(4, 2, 3, torch.float64)
    x, v = arguments["x"].requires_grad_(), arguments["v"].requires_grad_()
    loss = sru(x.repeat(1, 1, 3), v, v, x=x)[0].square().sum()
    plain = torch.autograd.grad(loss, [x, v], retain_graph=True)
    for found, expected in zip(
        torch.autograd.grad(loss, [x, v], create_graph=True), plain, strict=True
    ):
        assert_close(found, expected)


@pytest.mark.parametrize("name", ["sru_recurrence", "sru_training", "sru_backward"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_opcheck(device, name, dtype):
    a = converted(sru_arguments(5, 3, 4, dtype, **SRU_OPTIONS["padded"]), device)
    for key in ("u", "x", "v", "bias", "c0"):
        a[key].requires_grad_(name == "sru_training")
    leading, attributes = (a["u"], a["x"], a["v"], None, a["bias"]), (4, 2, 1, 1, 0)
    masks = (a["pad"].int(), a["scale"], a["dropout_mask"])
    if name == "sru_backward":
        inputs = (*leading, *masks, torch.randn_like(a["x"]).float(), a["x"] + 1, a["c0"])
    else:
        inputs = (*leading, a["c0"], *masks)
    report = torch.library.opcheck(getattr(torch.ops.trtrnn, name), (*inputs, *attributes))
    assert set(report.values()) == {"SUCCESS"}


def test_compiles_whole_with_dynamic_sizes_and_one_tensor_passed_twice(device):
    def tied(v, bias, **others):
        return sru(v=v, bias=v, **others)

    compiled = torch.compile(tied, fullgraph=True, dynamic=True, backend="aot_eager")
    for steps, batch in [(5, 3), (9, 2)]:
        arguments = converted(sru_arguments(steps, batch, 4, **SRU_OPTIONS["padded"]), device)
        expected = results_and_gradients(tied, arguments)
        for name, found in results_and_gradients(compiled, arguments).items():
            assert_close(found, expected[name], name=name)


def test_autocast_follows_the_projection(device):
    arguments = converted(sru_arguments(6, 2, 8, torch.bfloat16), device)
    with torch.autocast(device, torch.bfloat16):
        h, c = sru(**arguments | {"x": arguments["x"].float()})
    assert (h.dtype, c.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(h, sru(**arguments)[0])


def test_a_device_without_kernels_uses_the_reference():
    found = results_and_gradients(sru, converted(sru_arguments(5, 3, 4, pad=True), "meta"))
    assert found["output 0"].shape == (5, 3, 4)
    assert found["gradient of u"].is_meta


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
def test_a_side_stream_on_the_last_gpu_can_be_captured():
    last = torch.device("cuda", torch.cuda.device_count() - 1)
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
