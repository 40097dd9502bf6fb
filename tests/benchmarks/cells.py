"""The benchmarks of users' own cells. Shapes are (time, batch, hidden)."""

import tempfile
from functools import partial
from pathlib import Path

import torch

import trtrnn
from tests.benchmarks.implementations import checked, session, training
from tests.benchmarks.timing import Benchmark
from tests.cell.cells import Lstm, NormLstm, Selective, Spiking, TwoProducts

CELLS = Lstm, NormLstm, TwoProducts, Spiking, Selective
SHAPES = (256, 1, 64), (256, 1, 256), (128, 16, 256)
LOOP, COMPILED, JAX = "the Python loop", "torch.compile of the step", "JAX's scan"
FALLBACK, OWN_LSTM = "the Scan fallback", "trtrnn.nn.LSTM"

# A layer-norm LSTM amplifies rounding and a spike may flip, so results are compared this far.
CHECKED_STEPS = 12


def loop(step, state, xs):
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, torch.stack(ys)


class Scanned(torch.nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        return trtrnn.ops.scan(self.cell, self.cell.start(x), x)[1]


def checked_briefly(make, x):
    checked(make(x[:CHECKED_STEPS].clone()))
    return make(x)


def in_training(kind, shape, *, with_compilers=True):
    cell = kind(shape[2])
    torch.compiler.reset()
    ways = {LOOP: partial(loop, cell)}
    if with_compilers:
        ways[COMPILED] = partial(loop, torch.compile(cell, fullgraph=True, dynamic=False))

    def benchmark(x):
        leaves, d_y = [x.requires_grad_(), *cell.parameters()], torch.randn(len(x), *shape[1:])

        def passes(run):
            y = run(cell.start(x), x)[1]
            return y, *torch.autograd.grad(y, leaves, d_y)

        peers = {name: partial(passes, run) for name, run in ways.items()}
        if with_compilers:
            from tests.benchmarks import jax_cells

            peers[JAX] = jax_cells.training(cell, x, d_y)
        ours = partial(passes, partial(trtrnn.ops.scan, cell))
        return Benchmark(f"{kind.__name__}, scan in training", shape, ours, peers)

    return checked_briefly(benchmark, torch.randn(*shape[:2], cell.input_size))


def exported(model, x):
    """Return the model's ONNX file as bytes."""
    with tempfile.TemporaryDirectory() as folder:
        trtrnn.export.to_onnx(model.eval(), x[:CHECKED_STEPS], path := Path(folder, "model.onnx"))
        return path.read_bytes()


def in_onnxruntime(kind, shape):
    cell = kind(shape[2])
    file = exported(Scanned(cell), x := torch.randn(*shape[:2], cell.input_size))

    def benchmark(x):
        ours, theirs = (session(file, x, native=native, threads=1) for native in (True, False))
        work = f"{kind.__name__}, scan in ONNX Runtime"
        return Benchmark(work, shape, ours, {FALLBACK: theirs}, threads=1)

    return checked_briefly(benchmark, x)


def against_our_lstm(shape, *, trains):
    """Compare a layer of torch.nn.LSTMCell with the tuned layer. Both have an input product."""
    size, x = shape[2], torch.randn(shape)
    ours, tuned = trtrnn.nn.Recurrent(torch.nn.LSTMCell(size, size)), trtrnn.nn.LSTM(size, size)
    ours.cells[0].load_state_dict({k[:-3]: v for k, v in tuned.state_dict().items()})
    if trains:
        return training("LSTMCell as a step", shape, ours, {OWN_LSTM: tuned}, x, limit=None)
    step, peer = (session(exported(m, x), x, native=True, threads=1) for m in (ours, tuned))
    work = "LSTMCell as a step, inference"
    return checked(Benchmark(work, shape, step, {OWN_LSTM: peer}, threads=1))


BENCHMARKS = [
    *(partial(f, kind, s) for f in (in_training, in_onnxruntime) for kind in CELLS for s in SHAPES),
    *(partial(against_our_lstm, s, trains=trains) for trains in (True, False) for s in SHAPES),
]
