"""On a GPU the dense layers hand some calls to PyTorch, and multiply inputs as cuDNN does."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map_only

import trtrnn
from tests.simt.cublas import INVALID_VALUE
from tests.simt.emulator import Emulator
from tests.support.compare import assert_close
from trtrnn.ops import cublas, record_schedules
from trtrnn.ops.input_product import input_product

STEPS, BATCH, INPUT, HIDDEN = 5, 3, 4, 6
# In this type every GPU has only the stepwise schedule.
F64 = torch.float64
HANDED = "runs on PyTorch's own kernels"


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_gpu(request, emulated, monkeypatch):
    if request.param == "cuda" and not emulated:
        return "cuda"
    Emulator().install(monkeypatch)
    return "cpu"


def outcome(layer, *arguments, call=lambda layer, *arguments: layer(*arguments)):
    device = next(layer.parameters()).device
    arguments = tree_map_only(
        torch.Tensor, lambda t: t.to(device, copy=True).requires_grad_(), arguments
    )
    outputs = tree_leaves(call(layer, *arguments))
    leaves = [t for t in tree_leaves(arguments) if t is not None]
    loss = sum(y.sin().sum() for y in outputs)
    return [*outputs, *torch.autograd.grad(loss, [*leaves, *layer.parameters()])]


def assert_all_close(found, expected, tolerance=1e-10):
    for mine, theirs in zip(found, expected, strict=True):
        assert mine.shape == theirs.shape
        assert_close(mine, theirs, tolerance)


@pytest.mark.parametrize("lengths", [None, [2, 4, 3]], ids=str)
@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"proj_size": 2, "bidirectional": True}),
        (nn.LSTM, {"bias": False}),
        (nn.GRU, {"bidirectional": True, "dropout": 0.5}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_a_stepwise_layer_runs_on_torch_also_in_eval_mode(on_gpu, kind, options, stateful, lengths):
    theirs = kind(INPUT, HIDDEN, 2, batch_first=True, dtype=F64, **options).eval()
    ours = trtrnn.convert(copy.deepcopy(theirs).to(on_gpu))
    x = torch.randn(BATCH, STEPS, INPUT, dtype=F64)
    state = tree_map_only(torch.Tensor, torch.randn_like, theirs(x)[1]) if stateful else None

    def packed(layer, x, state):
        sequence = pack_padded_sequence(x, lengths or [STEPS] * BATCH, True, enforce_sorted=False)
        y, final = layer(sequence, state)
        return pad_packed_sequence(y, True, total_length=STEPS)[0], final

    expected = outcome(theirs, x, state, call=packed)
    for call in (packed, lambda layer, x, state: layer(x, state, lengths)):
        with record_schedules() as calls, pytest.warns(UserWarning, match=HANDED):
            assert_all_close(outcome(ours, x, state, call=call), expected)
        assert [schedule for _, schedule in calls] == ["torch"]


def test_a_packed_sequence_goes_to_torch_as_it_is(on_gpu, monkeypatch):
    theirs = nn.LSTM(INPUT, HIDDEN, dtype=F64)
    ours, x = trtrnn.convert(theirs).to(on_gpu), torch.randn(STEPS, BATCH, INPUT, dtype=F64)
    packed = pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)
    expected, packed = theirs(packed)[0].data, packed.to(on_gpu)
    monkeypatch.setattr(torch, "lstm", spy := mock.Mock(wraps=torch.lstm))
    with pytest.warns(UserWarning, match=HANDED):
        assert_close(ours(packed)[0].data, expected, 1e-10)
    assert spy.call_args.args[0] is packed.data


@pytest.mark.parametrize("shape", [(INPUT,), (BATCH, INPUT)], ids=str)
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_stepwise_cell_runs_on_torch(on_gpu, kind, shape):
    theirs, x = kind(INPUT, HIDDEN, dtype=F64), torch.randn(shape, dtype=F64)
    ours = trtrnn.convert(theirs).to(on_gpu)
    for state in (None, tree_map_only(torch.Tensor, torch.randn_like, theirs(x))):
        with record_schedules() as calls, pytest.warns(UserWarning, match=HANDED):
            assert_all_close(outcome(ours, x, state), outcome(theirs, x, state))
        assert [schedule for _, schedule in calls] == ["torch"]


@pytest.mark.parametrize(
    ("kind", "options", "lengths", "cudnn", "reason"),
    [
        ("GRU", {"linear_before_reset": False}, None, True, "they lack linear_before_reset"),
        ("RNN", {"nonlinearity": "identity"}, None, True, "they lack the nonlinearity 'identity'"),
        ("LSTM", {}, [2, 0, 3], True, "they refuse a length of 0"),
        ("LSTM", {}, None, False, "cuDNN is disabled"),
    ],
)
def test_what_torch_cannot_express_stays_stepwise_and_says_so(
    on_gpu, kind, options, lengths, cudnn, reason
):
    layer = getattr(trtrnn.nn, kind)(INPUT, HIDDEN, dtype=F64, **options).to(on_gpu)
    with (
        torch.backends.cudnn.flags(enabled=cudnn),
        record_schedules() as calls,
        pytest.warns(UserWarning, match=f"stepwise schedule.*since {reason}"),
    ):
        layer(torch.randn(STEPS, BATCH, INPUT).to(on_gpu, F64), None, lengths)[0].sum().backward()
    assert [schedule for _, schedule in calls] == ["stepwise", "stepwise"]


@pytest.mark.filterwarnings("error")
def test_a_layer_with_a_fast_schedule_keeps_it_without_a_warning(on_gpu):
    layer = trtrnn.nn.GRU(INPUT, HIDDEN).to(on_gpu, torch.float16)
    with record_schedules() as calls:
        layer(torch.randn(STEPS, BATCH, INPUT).to(on_gpu, torch.float16))[0].sum().backward()
    assert calls == [("GruTraining", "one_block"), ("GruBackward", "one_block")]


def test_the_type_that_autocast_gives_decides(monkeypatch):
    # Compute capability 7.5 has tensor cores for float16, but not for bfloat16.
    Emulator(target=75).install(monkeypatch)
    layer, x = trtrnn.nn.GRU(INPUT, HIDDEN), torch.randn(STEPS, BATCH, INPUT)
    with record_schedules() as calls, pytest.warns(UserWarning, match=HANDED):
        found = [torch.autocast("cpu", t)(layer)(x) for t in (torch.float16, torch.bfloat16)]
    assert [schedule for _, schedule in calls] == ["one_block", "torch"]
    # These are the types of torch's GRU on the CPU, where the emulator's tensors are.
    assert {t.dtype for results in found for t in results} == {torch.float32}


def test_the_steps_of_a_cell_share_one_cast_of_its_weight_under_autocast(on_gpu):
    theirs, xs = nn.GRUCell(INPUT, HIDDEN), torch.randn(STEPS, BATCH, INPUT)
    ours, casts = trtrnn.convert(theirs).to(on_gpu), set()

    def loop(cell, xs):
        return functools.reduce(lambda h, x: cell(x, h), xs, None)

    def note(tensor):
        if tensor.shape == theirs.weight_hh.shape:
            casts.add(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        found = outcome(ours, xs, call=torch.autocast(on_gpu, torch.float16)(loop))
    assert_all_close(found, outcome(theirs, xs, call=loop), 1e-2)
    # Autocast does not cover einsum on the CPU, where the emulator's tensors are.
    assert len(casts) == (1 if on_gpu == "cuda" else STEPS)


def relative_error(found, expected):
    return ((found.cpu() - expected).norm() / expected.norm()).item()


@pytest.fixture(params=[False, True], ids="matmul {}".format)
def matmul_tf32(request):
    torch.backends.cuda.matmul.allow_tf32 = request.param
    yield request.param
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize("cudnn_tf32", [False, True], ids="cudnn {}".format)
def test_the_input_product_and_its_gradients_follow_cudnn(on_gpu, cudnn_tf32, matmul_tf32):
    x, weight, d_y = torch.randn(32, 8, 128), torch.randn(192, 128), torch.randn(32, 8, 192)

    def passes(product, *to):
        leaves = [t.detach().to(*to).requires_grad_() for t in (x, weight)]
        y = product(*leaves)
        return y, *torch.autograd.grad(y, leaves, d_y.to(*to))

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=cudnn_tf32):
        found = passes(input_product, on_gpu)
    # If both settings allow TF32, PyTorch multiplies, and it has no TF32 for emulated tensors.
    has_tf32 = torch.cuda.get_device_capability() >= (8, 0) if on_gpu == "cuda" else not matmul_tf32
    for error in map(relative_error, found, passes(nn.functional.linear, F64)):
        assert 5e-5 < error < 2e-3 if cudnn_tf32 and has_tf32 else error < 2e-6
    assert torch.backends.cuda.matmul.allow_tf32 == matmul_tf32


@pytest.mark.parametrize("sizes", [(1, 1, 1), (1, 5, 3), (5, 1, 3), (5, 3, 1), (4, 5, 6)], ids=str)
def test_cublas_gets_every_layout_right(on_gpu, sizes):
    rows, inner, columns = sizes

    def layouts(*shape):
        matrix = torch.randint(-8, 9, shape, device=on_gpu).float()
        gapped = torch.stack([matrix, matrix], 2)[..., 0]
        return matrix, matrix.t().contiguous().t(), gapped, matrix[:1].expand(shape)

    for a in layouts(rows, inner):
        for b in layouts(inner, columns):
            assert torch.equal(cublas.multiply(a, b, tf32=True).cpu(), a.cpu() @ b.cpu())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("kind", "products"), [("LSTM", 3), ("LSTMCell", 0)])
def test_layers_use_tf32_by_default_and_cells_do_not(on_gpu, monkeypatch, kind, products, compiled):
    asked, multiply = [], cublas.multiply
    monkeypatch.setattr(
        cublas, "multiply", lambda a, b, tf32: asked.append(tf32) or multiply(a, b, tf32=tf32)
    )
    theirs, x = getattr(nn, kind)(INPUT, HIDDEN), torch.randn(STEPS, INPUT)
    ours = trtrnn.convert(theirs).to(on_gpu)
    if compiled:
        ours.compile(fullgraph=True, backend="aot_eager")
    found = outcome(ours, x)
    assert asked == [True] * products
    assert_all_close(found, outcome(theirs, x), 5e-3)


def test_the_input_product_has_second_derivatives(on_gpu):
    x, weight = torch.randn(STEPS, INPUT), torch.randn(HIDDEN, INPUT)

    def penalty_gradient(product, device):
        own_x, own_weight = (t.detach().to(device).requires_grad_() for t in (x, weight))
        (slope,) = torch.autograd.grad(
            product(own_x, own_weight).tanh().sum(), own_x, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), own_weight)[0]

    assert_close(
        penalty_gradient(input_product, on_gpu), penalty_gradient(nn.functional.linear, "cpu"), 1e-2
    )


def test_a_failure_of_cublas_names_the_way_out(monkeypatch):
    Emulator().install(monkeypatch)
    monkeypatch.setattr(cublas, "_DEFAULT_ALGORITHM", 1234)
    with pytest.raises(RuntimeError, match=f"status {INVALID_VALUE}.*the same setting"):
        trtrnn.nn.GRU(INPUT, HIDDEN)(torch.randn(STEPS, INPUT))
