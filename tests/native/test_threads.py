"""Threads that share one module, or one session, get the right results."""

import copy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.cases import ONE_OF_EACH, each
from tests.support.compare import as_list, assert_close, converted, reference_only
from tests.support.nodes import node_of, open_node
from trtrnn import nn

THREADS, CALLS = 8, 5
# This is large enough that each call uses the host's thread pool too.
HIDDEN = 128
SIZES = [(20 + 3 * i, 1 + i % 4) for i in range(THREADS)]

# This needs a process in which PyTorch has not yet started its pool.
SHARES_THREADS = """
import os, torch, trtrnn

torch.set_num_threads(5)
count, x = lambda: len(os.listdir("/proc/self/task")), torch.empty(64, 64, 1024)
trtrnn.ops.tile(x[:1, :1, :1], (1, 1, 2))
before = count()
trtrnn.ops.tile(x, (2, 1, 1))
assert count() == before + 4, "the kernel ran on one thread"
x.zero_().exp_()
assert count() == before + 4, "PyTorch has a pool of its own"
"""


def test_the_kernels_run_on_pytorchs_threads():
    subprocess.run([sys.executable, "-c", SHARES_THREADS], check=True)


def all_at_once(work, inputs):
    """Call `work` repeatedly on each input, in threads that start together. Return the results."""
    start = threading.Barrier(len(inputs))

    def repeat(given):
        start.wait()
        return [work(given) for _ in range(CALLS)]

    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(repeat, inputs))


def assert_all_match(found, expected):
    for calls, wanted in zip(found, expected, strict=True):
        for results in calls:
            for pair in zip(results, wanted, strict=True):
                assert_close(*pair)


@pytest.mark.parametrize("layer", [nn.SRU, nn.QRNN, nn.LSTM, nn.GRU, nn.RNN])
def test_eight_threads_share_a_module(layer):
    def infer_and_train(module, x):
        with torch.no_grad():
            y = module(x)[0]
        return y, *torch.autograd.grad(module(x)[0].square().sum(), list(module.parameters()))

    module, inputs = layer(16, HIDDEN, 1), [torch.randn(*size, 16) for size in SIZES]
    with reference_only():
        exact = copy.deepcopy(module).double()
        expected = [infer_and_train(exact, x.double()) for x in inputs]
    assert_all_match(all_at_once(lambda x: infer_and_train(module, x), inputs), expected)


@each(ONE_OF_EACH)
def test_eight_threads_share_a_session(case):
    """The weights are constants, which the first run packs for all the others."""
    calls = [case.arguments(*size, HIDDEN) for size in SIZES]
    weights = {name: value for name, value in calls[0].items() if name.startswith("weight")}
    calls = [arguments | weights for arguments in calls]
    with reference_only():
        expected = [as_list(case.op(**converted(arguments, torch.float64))) for arguments in calls]

    nodes = [node_of(case.op, arguments) for arguments in calls]
    constants = [name for name in nodes[0][2] if name.startswith("weight")]
    session = open_node(*nodes[0], constants, threads=2)
    feeds = [{k: v for k, v in arrays.items() if k not in constants} for *_, arrays in nodes]
    assert_all_match(
        all_at_once(lambda feed: session.run(None, feed)[: len(expected[0])], feeds), expected
    )
