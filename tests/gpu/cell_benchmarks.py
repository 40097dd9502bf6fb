"""The GPU benchmarks of `scan`, against the user's own loop. Shapes are (time, batch, hidden)."""

from functools import partial

import torch

from tests.benchmarks.cells import loop
from tests.benchmarks.implementations import checked
from tests.benchmarks.timing import Benchmark
from tests.cell import cells
from trtrnn.ops import record_schedules, scan

# The LSTMs lie on both sides of the size from which products get launches of their own.
CELLS = [
    (cells.Spiking, (128, 32, 512)),
    (cells.NormLstm, (128, 32, 128)),
    (cells.NormLstm, (128, 32, 256)),
    (cells.NormLstm, (128, 32, 1024)),
    (cells.Selective, (128, 32, 128)),
    (cells.Selective, (128, 8, 1536)),
]


def against_the_loop(kind, shape, mode, device):
    cell = kind(shape[2]).to(device)
    x = torch.randn(*shape[:2], cell.input_size, device=device, requires_grad=mode == "training")

    def run(over_time):
        with torch.set_grad_enabled(mode == "training"):
            y = over_time(cell, cell.start(x), x)[1]
        if y.requires_grad:
            torch.autograd.grad(y, [x, *cell.parameters()], y.detach())
        # A normalized cell may be chaotic, so only the first steps can be compared.
        return [y[:8]]

    with record_schedules() as calls:
        run(scan)
    work = f"scan, {kind.__name__}, {mode}, on {calls[0].schedule}"
    peers = {"a loop": partial(run, loop)}
    return checked(Benchmark(work, shape, partial(run, scan), peers, counts_host=True))
