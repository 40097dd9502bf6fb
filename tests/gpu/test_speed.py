"""Each GPU benchmark checks its results, and then records its times. None asserts a time."""

import dataclasses

import pytest
import torch

from tests.benchmarks import columns, dense, timing
from tests.gpu import cell_benchmarks
from tests.support.sru_package import gpu_recurrence

pytestmark = pytest.mark.gpu

ROUNDS = 5
TYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture
def timed(gpu, emulated, record_property):
    def run(benchmark):
        result = timing.run(benchmark, 1 if emulated else ROUNDS, gpu)
        record_property("timing", dataclasses.asdict(result))

    return run


@pytest.fixture
def sized(emulated):
    """Return a function that shrinks a shape for the emulator, and keeps it for a real GPU."""
    return lambda shape: (2, min(shape[1], 2), 4 + shape[2] // 256) if emulated else shape


def layers(*modes):
    return [
        pytest.param(name, form, shape, dtype, mode, id=f"{name}-{form}-{shape}-{dtype}-{mode}")
        for name, form, shape in dense.GPU_LAYERS
        for dtype in TYPES
        for mode in modes
    ]


@pytest.mark.parametrize(("name", "form", "shape", "dtype", "mode"), layers("graph", "eager"))
def test_inference(gpu, timed, sized, name, form, shape, dtype, mode):
    timed(dense.against_cudnn(name, form, sized(shape), dtype, mode, gpu))


@pytest.mark.parametrize(("name", "form", "shape", "dtype", "mode"), layers("training"))
def test_training(gpu, timed, sized, name, form, shape, dtype, mode):
    timed(dense.against_cudnn(name, form, sized(shape), dtype, mode, gpu))


@pytest.mark.parametrize("mode", ["forward", "backward"])
@pytest.mark.parametrize(
    ("op", "size"),
    [(op, shape) for op in ("sru", "forget_mult") for shape in columns.GPU_SHAPES]
    + [("tile", tiling) for tiling in columns.TILINGS],
    ids=str,
)
def test_columns(gpu, emulated, timed, sized, op, size, mode):
    if op == "tile":
        shape, reps = ([min(n, 2) for n in part] if emulated else part for part in size)
        timed(columns.tile(tuple(shape), tuple(reps), mode, gpu))
    elif op == "sru":
        timed(columns.sru_kernel(sized(size), mode, gpu))
    else:
        timed(columns.forget_mult(sized(size), mode, gpu, with_loops=False))


@pytest.mark.parametrize("mode", ["forward", "backward"])
@pytest.mark.parametrize("shape", columns.GPU_SHAPES, ids=str)
def test_sru(gpu, emulated, timed, sized, shape, mode):
    peer = gpu_recurrence(compiled=not emulated)
    timed(columns.sru_kernel(sized(shape), mode, gpu, peer))


@pytest.mark.parametrize("mode", ["inference", "training"])
@pytest.mark.parametrize(
    ("kind", "shape"), cell_benchmarks.CELLS, ids=lambda x: getattr(x, "__name__", str(x))
)
def test_scan(gpu, timed, sized, kind, shape, mode):
    timed(cell_benchmarks.against_the_loop(kind, sized(shape), mode, gpu))
