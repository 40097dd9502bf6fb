"""What one thread traces or differentiates has no effect on the layers in another."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import trtrnn
from trtrnn.ops import record_schedules
from trtrnn.ops.onnx_nodes import exporting_to_onnx

X = torch.linspace(-1, 1, 24).view(3, 2, 4)


def export_to_onnx(pause):
    class Paused(nn.Module):
        def forward(self, x):
            pause()
            return x + 1

    torch.onnx.export(Paused().eval(), (X,), verbose=False, optimize=False)


def compile_something(pause):
    def backend(graph, inputs):
        pause()
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(X)


def differentiate_forwards(pause):
    with forward_ad.dual_level():
        pause()


@contextlib.contextmanager
def meanwhile(activity):
    """Hold another thread in the middle of an activity until the block ends."""
    reached, released = threading.Event(), threading.Event()

    def pause():
        reached.set()
        released.wait()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(activity, pause)
        other.add_done_callback(lambda _: reached.set())
        reached.wait()
        try:
            assert not other.done(), other.exception()
            yield
        finally:
            released.set()
        other.result()


def outcome(layer):
    x = X.to(next(layer.parameters(), X).dtype, copy=True).requires_grad_()
    with record_schedules() as calls:
        results = torch.utils._pytree.tree_leaves(layer(x))
        gradient = torch.autograd.grad(results[0].square().sum(), x)
    return [*results, *gradient], calls


@pytest.mark.parametrize("activity", [export_to_onnx, compile_something, differentiate_forwards])
def test_layers_run_and_check_as_ever_beside_another_thread(activity):
    ours = trtrnn.nn
    layers = [ours.LSTM(4, 6), ours.GRU(4, 6).half(), ours.SRU(4, 6), ours.QRNN(4, 6)]
    layers.append(ours.Tile([2, 1, 1]))
    expected = [outcome(layer) for layer in layers]
    with meanwhile(activity):
        with FakeTensorMode():
            assert not exporting_to_onnx()
        for layer, (values, calls) in zip(layers, expected, strict=True):
            found, found_calls = outcome(layer)
            torch.testing.assert_close(found, values, rtol=0, atol=0)
            assert found_calls == calls
        with pytest.raises(ValueError, match=r"lengths\[1\] must be from 0 to 3, got 4"):
            layers[0](X, None, [1, 4])


def test_a_layer_compiles_on_a_thread_that_did_not_make_it():
    layer = trtrnn.nn.GRU(4, 6)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    with ThreadPoolExecutor(1) as pool:
        torch.testing.assert_close(pool.submit(compiled, X).result(), layer(X))
