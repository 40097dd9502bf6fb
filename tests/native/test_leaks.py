"""A process that serves or trains for ever does not grow."""

import contextlib
import ctypes
import gc
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from tests.native import handles
from tests.support.cases import ONE_OF_EACH
from tests.support.compare import results_and_gradients
from tests.support.nodes import node_of, open_node
from trtrnn.native import Device, DType, Plan, TensorType, core

# This is half the size of the smallest block that malloc or Python's allocator gives out.
LEAK_BYTES = 8


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("allocated", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


LIBC = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")


def bytes_in_use():
    """Return the bytes in use from malloc, plus a lower bound on those from Python's allocator."""
    sys._clear_type_cache()
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    info = LIBC.mallinfo2()
    return info.allocated + info.mapped + 16 * sys.getallocatedblocks()


def on_a_new_thread(work):
    """Run `work` on a thread that then ends, since malloc counts a live thread's cache as used."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def leaks(works, calls):
    """Return whether memory keeps growing while the functions are called in turn.

    A cache grows only until it is full, so only growth in every round counts as a leak.
    """
    rounds = math.ceil(calls / 2 / len(works))

    def half_of_the_calls():
        for work in works * rounds:
            work()

    def grows():
        before = bytes_in_use()
        on_a_new_thread(half_of_the_calls)
        return bytes_in_use() - before >= LEAK_BYTES * rounds

    grows()
    return all(grows() for _ in range(5))


def examples():
    return [(case.op, case.arguments(2, 2, 3)) for case in ONE_OF_EACH.values()]


def served(op, attributes, arrays):
    """Return a session whose weights are constants, and the other inputs to feed it."""
    constants = [name for name in arrays if name.startswith("weight")]
    feed = {name: array for name, array in arrays.items() if name not in constants}
    return open_node(op, attributes, arrays, constants), feed


def test_the_measure_sees_the_smallest_leaks():
    kept = [None]

    def keep_an_object():
        kept[0] = (kept[0],)

    assert not leaks([int] * 9, 1_000)
    assert leaks([partial(LIBC.malloc, 1), *[int] * 8], 1_000)
    assert leaks([keep_an_object, *[int] * 8], 1_000)


def test_100_000_calls_from_pytorch_leak_nothing():
    calls = [partial(op, **arguments) for op, arguments in examples()]
    assert not leaks(calls, 100_000)


def test_handles_leak_nothing():
    gates, weights = (np.zeros(shape, np.float32) for shape in [(4, 2, 3), (3, 3)])

    def use_a_handle_and_its_clone():
        original = handles.create()
        workspace_bytes = handles.plan(original)
        handles.pack(original, weights)
        clone = handles.clone(original)
        handles.pack(original, weights)
        handles.destroy(original)
        handles.run(clone, gates, weights, workspace_bytes)
        handles.destroy(clone)

    def plan_from_python(reps, shape):
        with contextlib.suppress(ValueError):
            Plan(core().ops["TileCopies"], (reps,), [TensorType(DType.FLOAT32, shape)], Device.CPU)

    # The second has a bad attribute, and the third a bad shape.
    plans = [partial(plan_from_python, *case) for case in [(2, (3,)), (-1, (3,)), (2, ())]]
    assert not leaks([use_a_handle_and_its_clone, *plans], 2_000)


def test_training_leaks_nothing():
    steps = [partial(results_and_gradients, *example) for example in examples()]
    assert not leaks(steps, 1_000)


def test_100_000_runs_of_sessions_leak_nothing():
    def refused(session, feed):
        with contextlib.suppress(InvalidArgument):
            session.run(None, feed | {"bias": feed["bias"][1:]})
            pytest.fail("a short bias was accepted")

    sessions = [served(*node_of(*example)) for example in examples()]
    runs = [partial(session.run, None, feed) for session, feed in sessions]
    runs.append(partial(refused, *sessions[0]))
    assert not leaks(runs, 100_000)


def test_1_000_sessions_leak_nothing():
    def open_and_run(node):
        session, feed = served(*node)
        session.run(None, feed)

    sessions = [partial(open_and_run, node_of(*example)) for example in examples()]
    assert not leaks(sessions, 1_000)
