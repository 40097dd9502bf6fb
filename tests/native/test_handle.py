"""The C interface's handle keeps its plan and its packed weights, and refuses to be misused."""

from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_size_t, c_void_p

import numpy as np
import pytest

from tests.native import handles
from tests.native.handles import HIDDEN, addresses, attributes, call, elman, inputs, pack, plan, run
from trtrnn.native import DType, Executor, abi

RANDOM = np.random.default_rng(0)
WEIGHTS, OTHER_WEIGHTS = RANDOM.normal(size=(2, HIDDEN, HIDDEN)).astype(np.float32)
GATES = RANDOM.normal(size=(9, 5, HIDDEN)).astype(np.float32)


@pytest.fixture
def handle():
    made = handles.create()
    yield made
    handles.destroy(made)


def assert_computes_with(weights, handle, steps, batch, workspace_bytes):
    """Run with WEIGHTS as the input, and expect `weights`, which shows whose values were used."""
    gates, states = GATES[:steps, :batch].copy(), [np.zeros((batch, HIDDEN))]
    for frame in gates:
        states.append(np.tanh(frame + states[-1] @ weights.T))
    np.testing.assert_allclose(run(handle, gates, WEIGHTS, workspace_bytes), states[1:], atol=1e-5)


def test_weights_that_were_packed_once_serve_every_length_and_batch(handle):
    assert_computes_with(WEIGHTS, handle, 4, 2, plan(handle, 4, 2))
    pack(handle, OTHER_WEIGHTS.copy())
    for size in [(4, 2), (2, 1), (9, 5), (9, 5), (3, 4)]:
        assert_computes_with(OTHER_WEIGHTS, handle, *size, plan(handle, *size))


def test_a_clone_keeps_the_plan_and_the_weights_whatever_happens_to_the_original():
    original = handles.create()
    workspace_bytes = plan(original, 4, 2)
    pack(original, OTHER_WEIGHTS)
    clone = handles.clone(original)

    pack(original, -WEIGHTS)
    assert_computes_with(-WEIGHTS, original, 9, 5, plan(original, 9, 5))
    handles.destroy(original)
    assert_computes_with(OTHER_WEIGHTS, clone, 4, 2, workspace_bytes)
    handles.destroy(clone)


def test_threads_run_one_handle_and_plan_their_own_clones(handle):
    def work(steps):
        clone = handles.clone(handle)
        assert_computes_with(WEIGHTS, handle, 9, 5, workspace_bytes)
        assert_computes_with(WEIGHTS, clone, steps, 2, plan(clone, steps, 2))
        handles.destroy(clone)

    workspace_bytes = plan(handle, 9, 5)
    pack(handle, WEIGHTS)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [*range(1, 10)] * 4))


def test_a_handle_without_a_plan_does_nothing(handle):
    def assert_has_no_plan():
        for use in (
            lambda: run(handle, GATES, WEIGHTS, 1 << 16),
            lambda: pack(handle, WEIGHTS),
            lambda: call("handle_schedule", handle, c_char_p()),
        ):
            with pytest.raises(ValueError, match="ElmanRecurrence: the handle has no plan"):
                use()

    assert_has_no_plan()
    plan(handle)
    with pytest.raises(ValueError, match="gates has a negative size"):
        plan(handle, steps=-1)
    assert_has_no_plan()
    assert_computes_with(WEIGHTS, handle, 4, 2, plan(handle, 4, 2))


def test_packed_weights_fix_the_type(handle):
    plan(handle, dtype=DType.FLOAT64)
    plan(handle)
    pack(handle, OTHER_WEIGHTS)
    with pytest.raises(ValueError, match="weight_hh was packed for another type or shape"):
        plan(handle, dtype=DType.FLOAT64)
    assert_computes_with(OTHER_WEIGHTS, handle, 4, 2, plan(handle, 4, 2))


def test_a_short_workspace_is_refused(handle):
    needed = plan(handle, 9, 5)
    with pytest.raises(ValueError, match=f"must have {needed} bytes, got {needed - 1}"):
        run(handle, GATES, WEIGHTS, needed - 1)


def test_a_failure_writes_a_null_handle():
    created, cloned = c_void_p(1), c_void_p(1)
    with pytest.raises(ValueError, match="hidden_size must be from 1"):
        call("handle_create", elman(), attributes(0, 0, 0), 3, 0, created)
    with pytest.raises(ValueError, match="trtrnn: the handle is null"):
        call("handle_clone", None, byref(cloned))
    assert (created.value, cloned.value) == (None, None)
    handles.destroy(created)


def good_arguments(handle):
    outputs = np.empty_like(GATES), np.empty_like(GATES[0])
    data = addresses(GATES, WEIGHTS, None, None, None, None, *outputs)
    workspace = np.empty(plan(handle, 9, 5), np.uint8)
    data.keep_alive = outputs, workspace
    return {
        "attribute_default": [elman(), 0, abi.AttributeView()],
        "handle_create": [elman(), attributes(HIDDEN, 0, 0), 3, 0, c_void_p()],
        "handle_clone": [handle, byref(c_void_p())],
        "handle_rules": [handle, (abi.Rule * 8)(), 8],
        "handle_plan": [handle, inputs(), 6, (abi.Tensor * 2)(), 2, c_size_t()],
        "handle_pack": [handle, data, 6],
        "handle_run": [handle, data, 8, workspace.ctypes.data, len(workspace), Executor()],
        "handle_schedule": [handle, c_char_p()],
    }


@pytest.mark.parametrize(
    ("function", "position", "value", "message"),
    [
        ("attribute_default", 0, None, "trtrnn: op must come from trtrnn_op_at"),
        ("attribute_default", 1, 3, "index must be from 0 to 2, got 3"),
        ("attribute_default", 1, -1, "index must be from 0 to 2, got -1"),
        ("attribute_default", 2, None, "value is null"),
        ("handle_create", 0, None, "trtrnn: op must come from trtrnn_op_at"),
        ("handle_create", 0, abi.Op(), "trtrnn: op must come from trtrnn_op_at"),
        ("handle_create", 1, None, "attributes is null"),
        ("handle_create", 1, abi.AttributeView(1), "values of attribute hidden_size are null"),
        ("handle_create", 1, abi.AttributeView(-1), "must have at most 1 values, got -1"),
        ("handle_create", 2, 4, "ElmanRecurrence: expected 3 attributes, got 4"),
        ("handle_create", 3, 2, "device must be TRTRNN_CPU or TRTRNN_CUDA, got 2"),
        ("handle_create", 4, None, "handle is null"),
        ("handle_clone", 1, None, "clone is null"),
        ("handle_rules", 0, None, "the handle is null"),
        ("handle_rules", 1, None, "rules must have room for 8, got 0"),
        ("handle_rules", 2, 7, "rules must have room for 8, got 7"),
        ("handle_plan", 0, None, "the handle is null"),
        ("handle_plan", 1, None, "inputs is null"),
        ("handle_plan", 2, 5, "expected 6 inputs, got 5"),
        ("handle_plan", 3, None, "outputs or workspace_bytes is null"),
        ("handle_plan", 4, 1, "expected 2 outputs, got 1"),
        ("handle_plan", 5, None, "outputs or workspace_bytes is null"),
        ("handle_pack", 0, None, "the handle is null"),
        ("handle_pack", 1, None, "data is null"),
        ("handle_pack", 1, addresses(*[None] * 6), "the address of weight_hh is null"),
        ("handle_pack", 2, 1, "expected the addresses of 6 inputs, got 1"),
        ("handle_run", 0, None, "the handle is null"),
        ("handle_run", 1, None, "data is null"),
        ("handle_run", 2, 6, "expected the addresses of 8 inputs and outputs, got 6"),
        ("handle_run", 3, None, r"the workspace must have \d+ bytes, got 0"),
        ("handle_run", 5, None, "executor is null"),
        ("handle_run", 5, Executor(prepared=64), "executor->prepared must be null"),
        ("handle_schedule", 0, None, "the handle is null"),
        ("handle_schedule", 1, None, "name is null"),
    ],
    ids=lambda value: None if isinstance(value, str | int) else type(value).__name__,
)
def test_a_bad_argument_is_refused(handle, function, position, value, message):
    arguments = good_arguments(handle)[function]
    arguments[position] = value
    with pytest.raises(ValueError, match=message):
        call(function, *arguments)
