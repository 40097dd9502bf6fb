"""Tests that compare trtrnn's tile with torch.tile."""

import pytest
import torch

import trtrnn
from tests.support.compare import DTYPES, assert_matches_float64, misaligned, transposed
from trtrnn.native import Device, DType, Plan, TensorType, core
from trtrnn.ops import tile

SHAPES = [
    ((1, 5, 16), (7, 1, 1)),
    ((6, 1, 40), (1, 9, 1)),
    ((9, 35), (3, 5)),
    ((2, 3, 4, 8), (2, 2, 3, 4)),
    ((3, 4), (1, 1)),
    ((5, 1), (2, 77)),  # The rows are shorter than a vector.
    ((3,), (50_001,)),  # The gradient has too few elements to give each thread one.
    ((2, 8), (150, 41)),
    ((5000,), (3,)),  # One row is much longer than a vector.
    ((3, 4), (2, 1, 3)),  # There are more repeats than axes.
    ((2, 3, 4), (2,)),  # There are fewer repeats than axes.
    ((2, 3), ()),
    ((), ()),
    ((), (2, 3)),
    ((3, 4), (0, 2)),
    ((3, 4), (2, 0)),
    ((3, 0), (2, 2)),
    ((2,) * 8, (2,) * 8),
    # These ten axes fit the kernels once adjacent ones are merged.
    ((2, 1, 2, 2, 1, 2, 2, 2, 1, 2), (2, 3, 2, 1, 1, 2, 1, 2, 2, 1)),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "reps"), SHAPES, ids=str)
def test_each_size_matches_float64(backend, shape, reps, dtype):
    x = torch.randn(shape).to(dtype)
    assert torch.equal(tile(x.to(backend), reps).cpu(), torch.tile(x, reps))
    assert_matches_float64(tile, {"x": x, "reps": reps}, backend)


@pytest.mark.parametrize("layout", [misaligned, transposed])
def test_any_layout_and_alignment_matches_float64(backend, layout):
    def with_odd_tensors(x):
        y = tile(layout(x), (3, 2))
        if y.requires_grad:
            y.register_hook(layout)
        return y

    assert_matches_float64(with_odd_tensors, {"x": torch.randn(5, 16)}, backend)


@pytest.mark.parametrize(("shape", "reps"), [((7, 3000), (3, 5)), ((5,), (99_999,))], ids=str)
def test_any_thread_count_matches_float64(shape, reps, any_thread_count, poisoned_memory):
    assert_matches_float64(tile, {"x": torch.randn(shape), "reps": reps}, "cpu")


@pytest.mark.parametrize("device_kind", Device)
def test_a_workspace_is_needed_only_when_sums_are_few(device_kind):
    def workspace(size, times):
        inputs = [TensorType(DType.FLOAT32, (n,)) for n in (size, size * times)]
        return Plan(core().ops["TileBackward"], ((times,),), inputs, device_kind).workspace_bytes

    assert workspace(2**17, 128) == 0
    assert 0 < workspace(16, 2**20) <= 2**18


def test_all_ones_is_a_copy():
    x = torch.zeros(2, 3)
    tile(x, (1, 1)).add_(1)
    assert not x.any()


def test_the_input_may_change_before_the_backward_pass():
    leaf = torch.ones(3, requires_grad=True)
    y = tile(x := leaf * 1, (4,))
    x.zero_()
    assert torch.autograd.grad(y.sum(), leaf)[0].tolist() == [4, 4, 4]


def test_integers_are_tiled_too():
    assert tile(torch.tensor([1, 2]), (2,)).tolist() == [1, 2, 1, 2]


def test_repeats_that_follow_the_batch_compile_once():
    torch.compiler.reset()
    compiled = torch.compile(
        lambda state, x: tile(state, (1, x.shape[0], 1)),
        fullgraph=True,
        dynamic=True,
        backend="aot_eager",
    )
    state = torch.randn(2, 1, 3, requires_grad=True)
    for stance, batch in [("default", 5), ("fail_on_recompile", 9)]:
        with torch.compiler.set_stance(stance):
            [gradient] = torch.autograd.grad(compiled(state, torch.zeros(batch)).sum(), state)
        assert (gradient == batch).all()


def test_the_layer_tiles():
    x = torch.randn(2, 3)
    assert torch.equal(trtrnn.nn.Tile([3, 1, 2])(x), torch.tile(x, (3, 1, 2)))
    with pytest.raises(ValueError, match="Tile: reps must not be negative"):
        trtrnn.nn.Tile([-1])


@pytest.mark.parametrize(
    ("shape", "reps", "error", "message"),
    [
        ((2, 3), (2, -1), ValueError, r"reps must not be negative, got \(2, -1\)"),
        ((2, 3), (1.5,), TypeError, r"reps must be a sequence of integers, got \(1.5,\)"),
        ((2, 3), 2, TypeError, r"reps must be a sequence of integers, got 2"),
        ((2, 3), (2**40, 2**40), ValueError, "too large to index"),
        ((2, 3), (2**62, 1), ValueError, "too large to index"),
        ((2, 3), (2**64 + 2,), ValueError, "too large to index"),
        ((0, 0), (2**40, 2**40), ValueError, "too large to index"),
        ((2,) * 9, (2,) * 9, ValueError, "at most 8 axes may remain .*got 9"),
    ],
)
def test_bad_repeats_are_named(shape, reps, error, message):
    with pytest.raises(error, match=message):
        tile(torch.zeros(shape), reps)
