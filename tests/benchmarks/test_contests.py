"""The contests still run, and their contenders agree. No time is asserted."""

import pytest
import torch

from tests.benchmarks import dense, qrnn, sru
from tests.support.compare import assert_close
from tests.support.sru_package import IGNORE_ITS_WARNINGS

SHAPE = (6, 2, 8)


@pytest.mark.filterwarnings(IGNORE_ITS_WARNINGS)
def test_the_sru_contenders_do_the_same_work():
    contest = sru.in_training(SHAPE)
    for ours, theirs in zip(contest.ours(), contest.peer(), strict=True):
        assert_close(ours, theirs)
    contest = sru.in_onnxruntime(SHAPE)
    assert_close(contest.ours()["y"], contest.peer()["y"])


def test_the_gpu_contests_copy_as_much_as_the_kernel_moves():
    for backward, tensors in ((False, 5), (True, 10)):
        contest = sru.kernel(SHAPE, backward, device="cpu")
        assert contest.ours()[0].shape[:2] == SHAPE[:2]
        assert 2 * contest.peer().numel() == tensors * 6 * 2 * 8


def test_the_qrnn_and_tile_contenders_do_the_same_work():
    contest = qrnn.in_onnxruntime(SHAPE)
    assert_close(contest.ours()["y"], contest.peer()["y"])
    contest = qrnn.tile((3, 4), (2, 5), against_sum=True)
    assert_close(contest.ours()[0].sum(), contest.peer(), 1e-4)
    contest = qrnn.forget_mult(SHAPE, backward=True)
    assert [gradient.shape for gradient in contest.ours()] == [contest.peer().shape] * 2


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_the_dense_contenders_do_the_same_work(name):
    contest = dense.in_onnxruntime(name, SHAPE)
    assert_close(contest.ours()["y"], contest.peer()["y"])
    contest = dense.against_cudnn(SHAPE, torch.float32, "training", "cpu", **dense.TWO_LAYERS)
    assert_close(contest.ours(), contest.peer())
