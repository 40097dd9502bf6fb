"""Distributed training, checkpointing and accumulation give the gradients of plain training."""

import copy
import re
import subprocess
import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support.compare import assert_close
from trtrnn import nn

SIZE, PROCESSES = 6, 2
LAYERS = {
    "SRU": partial(nn.SRU, SIZE, SIZE // 2, bidirectional=True, layer_norm=True, rescale=True),
    "SRU-projected": partial(nn.SRU, SIZE, 9, projection_size=4),
    "QRNN": partial(nn.QRNN, SIZE, 5, 2, window=2, bidirectional=True),
    "LSTM": partial(nn.LSTM, SIZE, 5, 2, bidirectional=True),
    "LSTM-projected": partial(nn.LSTM, SIZE, 5, proj_size=3),
    "GRU": partial(nn.GRU, SIZE, 5, 2),
    "RNN": partial(nn.RNN, SIZE, 5),
    "LayerNormLSTM": partial(nn.LayerNormLSTM, SIZE, 5, 2, bidirectional=True),
}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


class Model(torch.nn.Module):
    def __init__(self, make):
        super().__init__()
        self.scale, self.tile = torch.nn.Parameter(torch.randn(2)), nn.Tile([SIZE // 2])
        self.layer = make()

    def forward(self, x):
        return self.layer(x * self.tile(self.scale))[0].square().mean()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def plain_gradients(model, x):
    model = copy.deepcopy(model)
    model(x).backward()
    return gradients(model)


def assert_all_close(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_close(found[name], expected[name], name=name)


def replicated(model, parts):
    wrapped = DistributedDataParallel(model)
    with wrapped.no_sync():
        (wrapped(parts[0]) / 2).backward()
    (wrapped(parts[1]) / 2).backward()
    return gradients(model)


def sharded(model, parts):
    # Sharded apart from the root, the layer's parameters are freed and gathered again for backward.
    for module in (model.layer, model):
        fully_shard(module, mesh=distributed.init_device_mesh("cpu", (PROCESSES,)))
    for part in parts:
        (model(part) / 2).backward()
    return {name: gradient.full_tensor() for name, gradient in gradients(model).items()}


def train_one_share(rank, folder):
    store, patience = f"file://{folder}/store", timedelta(minutes=2)
    distributed.init_process_group("gloo", store, patience, PROCESSES, rank)
    found = {}
    for name, make in LAYERS.items():
        torch.manual_seed(0)
        model, x = Model(make), torch.randn(7, 4 * PROCESSES, SIZE)
        found[name, "alone"] = plain_gradients(model, x)
        for way in (replicated, sharded):
            found[name, way.__name__] = way(
                copy.deepcopy(model), x.chunk(PROCESSES, 1)[rank].chunk(2, 1)
            )
    torch.save(found, folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_give_the_gradients_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_one_share, (tmp_path,), PROCESSES)
    for rank in range(PROCESSES):
        found = torch.load(tmp_path / f"{rank}.pt")
        for name in LAYERS:
            assert_all_close(found[name, "replicated"], found[name, "alone"])
            assert_all_close(found[name, "sharded"], found[name, "alone"])


def test_the_sample_learns_under_torchrun(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sample = Path(__file__).parents[2] / "samples" / "distributed_training.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
    ]  # Port 0 is any free one.
    command += ["--local-addr", "127.0.0.1", sample, "--steps", "60"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    # Guessing would get 1 in 8 right.
    assert float(re.search(r"on 2 processes: accuracy (\S+)", result.stdout)[1]) > 0.4


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        *LAYERS.values(),
        partial(nn.SRU, SIZE, 5, dropout=0.3, rnn_dropout=0.3),
        partial(nn.QRNN, SIZE, 5, 2, dropout=0.3, zoneout=0.3),
        partial(nn.GRU, SIZE, 5, 2, dropout=0.3),
    ],
    ids=[*LAYERS, "SRU-dropout", "QRNN-zoneout", "GRU-dropout"],
)
def test_checkpointing_changes_no_gradient(make, reentrant):
    model, x = Model(make), torch.randn(7, 3, SIZE, requires_grad=True)
    with torch.random.fork_rng():
        expected = plain_gradients(model, x)
    checkpoint(model, x, use_reentrant=reentrant).backward()
    assert_all_close(gradients(model), expected)


@each_layer
def test_accumulated_gradients_are_those_of_the_whole_batch(make):
    model, x = Model(make), torch.randn(7, 6, SIZE)
    expected = plain_gradients(model, x)
    for part in x.chunk(3, 1):
        (model(part) / 3).backward()
    assert_all_close(gradients(model), expected)


@each_layer
def test_training_goes_on_after_inference_mode(make):
    # A layer must not keep a tensor from inference mode, since autograd refuses to save it.
    model, x = Model(make), torch.randn(7, 3, SIZE)
    untouched = copy.deepcopy(model)
    with torch.inference_mode():
        inferred = model(x.clone())
    (loss := model(x)).backward()
    assert_close(inferred, loss)
    assert_all_close(gradients(model), plain_gradients(untouched, x))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_loader_workers_run_the_layers_after_their_parent():
    layers = [make(16, 128) for make in (nn.SRU, nn.QRNN, nn.LSTM, nn.GRU, nn.RNN, nn.SLSTM)]

    @torch.no_grad()
    def features(x):
        return torch.stack([layer(x)[0] for layer in layers])

    # These are large enough for the parent to start its threads, which a fork does not copy.
    sequences = list(torch.randn(4, 32, 8, 16))
    expected = [features(x) for x in sequences]
    loader = DataLoader(
        sequences,
        batch_size=None,
        collate_fn=features,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    for found, wanted in zip(loader, expected, strict=True):
        assert_close(found, wanted)
