"""Tests that apply only to the LSTM, GRU and Elman ops."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper

from tests.support.cases import DENSE, PADDED_DENSE, dense_arguments, each
from tests.support.compare import assert_close, assert_matches_float64, converted
from trtrnn.ops import gru, lstm, record_schedules


# On a GPU these sizes reach the one-block and polling schedules. On the CPU they reach the product
# with unpacked weights, and the packed product for each number of rows.
@pytest.mark.parametrize(
    "shape", [(1, 1, 2), (2, 1, 37), (1, 2, 70), (3, 5, 64), (2, 19, 33), (2, 9, 67)], ids=str
)
@each(PADDED_DENSE)
def test_each_size_matches_float64(backend, case, shape):
    assert_matches_float64(case.op, case.arguments(*shape), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(40, 9, 128), (30, 70, 250), (9, 17, 500), (5, 3, 760), (4, 19, 1000), (4, 9, 1030)],
    ids=str,
)
@each(DENSE)
def test_large_sizes_match_float64_on_a_gpu(gpu, emulated, case, shape, dtype):
    shape = [1 + size // 20 for size in shape] if emulated else shape
    assert_matches_float64(case.op, case.arguments(*shape, dtype), gpu)


# These are short enough for the sanitizer, and for the emulator at their real sizes.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "hidden"),
    [(torch.float32, hidden) for hidden in (70, 130, 260, 520)]
    + [(torch.float16, hidden) for hidden in (130, 260, 520, 770)]
    + [(torch.bfloat16, 770)],
    ids=str,
)
def test_each_depth_of_polling_matches_float64(gpu, dtype, hidden):
    with record_schedules() as calls:
        assert_matches_float64(lstm, dense_arguments(2, 3, hidden, dtype, gates=4, pad=True), gpu)
    if "stepwise" in (schedules := {call.schedule for call in calls}):
        pytest.skip("this GPU does not poll at this size and type")
    assert schedules == {"polling"}


@pytest.mark.parametrize(
    "shape", [(40, 1, 200), (9, 5, 300), (6, 40, 200), (20, 7, 30), (1, 1, 400)], ids=str
)
@each(PADDED_DENSE | {name: DENSE[name] for name in ("lstm-usual", "gru-bare")})
def test_any_thread_count_matches_float64(case, shape, any_thread_count, poisoned_memory):
    assert_matches_float64(case.op, case.arguments(*shape), "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_nan_with_all_bits_set_stays_in_its_row(backend, dtype):
    # The polling schedule uses these bits to mark an h that has not been written yet.
    arguments = converted(dense_arguments(3, 2, 130, dtype, gates=4), backend)
    arguments["h0"][0, 1].view(torch.int32).fill_(-1)
    arguments["gates"][0, 1].view(torch.int8).fill_(-1)
    y = lstm(**arguments)[0]
    assert y[:, 1].isnan().all()
    assert y[:, 0].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("hidden", "projected", "schedule"),
    [(32, False, "one_block"), (80, False, "polling"), (48, True, "stepwise")],
)
def test_each_schedule_can_be_captured_in_a_graph(gpu, hidden, projected, schedule):
    arguments = converted(dense_arguments(5, 3, hidden, gates=4, projected=projected), gpu)
    with record_schedules() as calls:
        lstm(**arguments)
    assert calls == [("LstmRecurrence", schedule)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = lstm(**arguments)[0]
    for _ in range(2):
        arguments["gates"].normal_()
        graph.replay()
        assert torch.equal(y, lstm(**arguments)[0])


def test_saturated_gates_give_finite_results(backend):
    arguments = converted(dense_arguments(5, 2, 9, gates=4), backend)
    arguments["gates"] = 1e4 * arguments["gates"].sign()
    assert all(output.isfinite().all() for output in lstm(**arguments))


@pytest.mark.parametrize("linear_before_reset", [False, True])
def test_both_forms_of_gru_are_onnx_runtimes(linear_before_reset):
    arguments = dense_arguments(6, 3, 5, gates=3, direction="both")
    x, weight_ih = torch.randn(6, 3, 4), torch.randn(30, 4)

    def as_onnx(tensor):
        """Reorder the gates from r, z, n to ONNX's z, r, n."""
        return tensor.unflatten(0, (2, 3, 5))[:, [1, 0, 2]].flatten(1, 2).numpy()

    biases = np.concatenate([as_onnx(arguments[name]) for name in ("bias_ih", "bias_hh")], 1)
    feed = {
        "x": x.numpy(),
        "w": as_onnx(weight_ih),
        "r": as_onnx(arguments["weight_hh"]),
        "b": biases,
        "h0": arguments["h0"].numpy(),
    }
    node = helper.make_node(
        "GRU",
        ["x", "w", "r", "b", "", "h0"],
        ["y", "h"],
        hidden_size=5,
        direction="bidirectional",
        linear_before_reset=int(linear_before_reset),
    )
    ports = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in side]
        for side in (feed, "yh")
    )
    model = helper.make_model(
        helper.make_graph([node], "gru", *ports),
        ir_version=9,
        opset_imports=[helper.make_opsetid("", 20)],
    )
    expected_y, expected_h = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    ).run(None, feed)

    y, h = gru(**arguments | {"gates": x @ weight_ih.T}, linear_before_reset=linear_before_reset)
    assert_close(y.unflatten(2, (2, 5)).transpose(1, 2), expected_y)
    assert_close(h, expected_h)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"gates": torch.zeros(5, 3, 18)},
            ValueError,
            r"last axis of gates .*multiple of 4 .*got 18",
        ),
        (
            {"weight_hh": torch.zeros(4, 16)},
            ValueError,
            r"weight_hh must be .* = \(16, 4\), got \(4, 16\)\. Transpose",
        ),
        (
            {"weight_hh": torch.zeros(16, 4).half()},
            TypeError,
            r"weight_hh must be torch.float32 .*float16",
        ),
        ({"h0": torch.zeros(3, 4)}, ValueError, r"h0 must be .* = \(1, 3, 4\), got \(3, 4\)"),
        ({"c0": torch.zeros(1, 3, 4, device="meta")}, ValueError, r"c0 must be on cpu, .*got meta"),
        ({"weight_hr": torch.zeros(4, 4)}, ValueError, r"from 1 to hidden - 1 = 3, got 4"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        lstm(**dense_arguments(5, 3, 4, gates=4) | change)
