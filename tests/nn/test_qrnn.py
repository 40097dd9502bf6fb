"""Tests that compare QRNN with a plain loop, and with two libraries' recorded results."""

import copy
import json
import math
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves

from tests.support.compare import assert_close
from trtrnn.nn import QRNN

# Each file holds a random checkpoint, inputs, and what the QRNN of salesforce/pytorch-qrnn or of
# fastai 2.2.7 returned for them in eval mode.
CHECKPOINTS = sorted(Path(__file__).with_name("qrnn_checkpoints").glob("*.npz"))

CONFIGURATIONS = {
    "default": {},
    "window-2": {"num_layers": 2, "window": 2, "zoneout": 0.2},
    "bidirectional": {"num_layers": 2, "bidirectional": True, "output_gate": False},
    "everything": {"num_layers": 3, "window": 2, "bidirectional": True, "batch_first": True},
}
each_configuration = pytest.mark.parametrize("options", CONFIGURATIONS.values(), ids=CONFIGURATIONS)


def build(options):
    return QRNN(5, 4, **options).double().eval()


def sequence(layer, steps, batch):
    return torch.randn(*((batch, steps) if layer.batch_first else (steps, batch)), 5).double()


def one_row(layer, x, state, row):
    """Compute the outputs and final state of one unpadded (time, size) row from the equations."""
    c0, *previous = tree_leaves(state)
    stacks = [stack for stack in (layer.layers, layer.layers_bwd) if stack is not None]
    cells, last_inputs = [], []
    for i in range(layer.num_layers):
        outputs, last = [], []
        for d, stack in enumerate(stacks):
            c, before = c0[i * len(stacks) + d, row], previous[i][d, row] if previous else None
            hs = x.new_zeros(len(x), layer.hidden_size)
            for t in reversed(range(len(x))) if d else range(len(x)):
                window = torch.cat([x[t], before]) if previous else x[t]
                z, f, *o = stack[i].linear(window).split(layer.hidden_size)
                f = f.sigmoid() * (1 - layer.zoneout)
                c, before = f * z.tanh() + (1 - f) * c, x[t]
                hs[t] = o[0].sigmoid() * c if o else c
            outputs.append(hs)
            cells.append(c)
            last.append(before)
        x = torch.cat(outputs, 1)
        last_inputs += [torch.stack(last)] if previous else []
    return x, [torch.stack(cells), *last_inputs]


@each_configuration
@pytest.mark.parametrize(
    ("steps", "lengths"), [(6, None), (1, None), (0, None), (6, [3, 0, 6, 1])], ids=str
)
def test_results_and_gradients_follow_the_equations(options, steps, lengths):
    layer = build(options)
    with torch.no_grad():
        _, state = layer(sequence(layer, 2, 4))
    x = sequence(layer, steps, 4)
    rows = x if layer.batch_first else x.transpose(0, 1)
    for row, length in enumerate(lengths or ()):
        rows[row, length:] = math.nan
    leaves = [tensor.requires_grad_() for tensor in (x, *tree_leaves(state), *layer.parameters())]

    y, final = layer(x, state, lengths)
    loss = sum(tensor.sin().sum() for tensor in (y, *tree_leaves(final)))
    expected_loss = 0
    for row, length in enumerate(lengths or [steps] * 4):
        axis = int(not layer.batch_first)
        expected, expected_final = one_row(layer, x.select(axis, row)[:length], state, row)
        assert_close(y.select(axis, row)[:length], expected)
        assert not y.select(axis, row)[length:].any()
        for found, wanted in zip(tree_leaves(final), expected_final, strict=True):
            assert_close(found[:, row], wanted)
        expected_loss += sum(tensor.sin().sum() for tensor in (expected, *expected_final))
    gradients = (
        torch.autograd.grad(v, leaves, materialize_grads=True) for v in (loss, expected_loss)
    )
    for found, wanted in zip(*gradients, strict=True):
        assert_close(found, wanted, 1e-11)


@pytest.mark.parametrize("batch_first", [False, True])
def test_chunks_equal_the_whole_with_window_2(device, batch_first):
    layer = build({"num_layers": 2, "window": 2, "batch_first": batch_first}).to(device)
    x, state, pieces = sequence(layer, 12, 3).to(device), None, []
    for chunk in x.split([1, 1, 0, 7, 3], int(batch_first)):
        y, state = layer(chunk, state)
        pieces.append(y)
    for pair in zip(
        [torch.cat(pieces, int(batch_first)), *state], tree_leaves(layer(x)), strict=True
    ):
        assert_close(*pair)


def test_c_alone_starts_the_window_at_zero():
    layer = build({"window": 2})
    x, c = sequence(layer, 4, 3), torch.randn(1, 3, 4).double()
    assert torch.equal(layer(x, c)[0], layer(x, (c, torch.zeros(1, 3, 5).double()))[0])


def recorded(path):
    with np.load(path) as file:
        tensors = {key: torch.from_numpy(file[key]) for key in file if key != "options"}
        options = json.loads(file["options"].item())
    return {key: tensors.pop(key) for key in list(tensors) if "linear" in key}, options, tensors


@pytest.mark.parametrize("path", CHECKPOINTS, ids=lambda path: path.stem)
def test_a_checkpoint_gives_its_librarys_results(path):
    state, options, record = recorded(path)
    layer = pickle.loads(pickle.dumps(QRNN.from_state_dict(state, **options))).eval()
    y, final = layer(record["x"], record["c0"])
    assert_close(y, record["y"])
    assert_close(tree_leaves(final)[0], record["c"])
    assert layer.state_dict().keys() == state.keys()
    assert all(parameter.requires_grad for parameter in layer.parameters())


@pytest.mark.parametrize(("flavor", "survivor"), [("salesforce", 0.5), ("fastai", 0.5 / 0.75)])
def test_zoneout_holds_a_share_of_the_units_in_training(flavor, survivor):
    # z = 1 and f = 1/2, so from c = 0 the output is the gate that was applied.
    state = {
        "layers.0.linear.weight": torch.zeros(2, 1),
        "layers.0.linear.bias": torch.tensor([20.0, 0]),
    }
    layer = QRNN.from_state_dict(
        state, flavor=flavor, window=1, output_gate=False, zoneout=0.25, batch_first=False
    )
    y, _ = layer(torch.zeros(1, 20_000, 1))
    assert y.unique().tolist() == pytest.approx([0, survivor])
    assert (y == 0).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    "reparametrize",
    [torch.nn.utils.spectral_norm, partial(prune.l1_unstructured, name="weight", amount=0.5)],
)
def test_a_linear_layers_hooks_run(reparametrize):
    layer, plain = (build({"bidirectional": True}) for _ in range(2))
    x, linear = sequence(layer, 4, 3), reparametrize(layer.layers[0].linear)
    for _ in range(2):
        y, _ = layer(x)
        y.sum().backward()
    assert linear.weight_orig.grad.any()
    plain.load_state_dict(
        layer.state_dict() | {"layers.0.linear.weight": linear.weight}, strict=False
    )
    assert_close(y, plain(x)[0])


def test_dropout_acts_between_layers_in_training_only():
    x = torch.randn(4, 3, 5)
    single, double = QRNN(5, 4, dropout=0.5), QRNN(5, 4, 2, dropout=0.5)
    assert torch.equal(single(x)[0], single(x)[0])
    assert not torch.equal(double(x)[0], double(x)[0])
    assert torch.equal(double.eval()(x)[0], double(x)[0])


@each_configuration
def test_it_compiles_whole_and_runs_under_autocast(device, options):
    torch.compiler.reset()
    layer = build(options).float().to(device)
    x, lengths = sequence(layer, 6, 3).float().to(device), torch.tensor([6, 2, 4])
    expected, state = layer(x, None, lengths)
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, state, lengths)[0], layer(x, state, lengths)[0])
    with torch.autocast(device, torch.bfloat16):
        y, state = layer(x, None, lengths)
        layer(x, state)[0].sum().backward()
    assert (y.dtype, tree_leaves(state)[0].dtype) == (torch.bfloat16, torch.float32)
    assert_close(y, expected, 0.05)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(6, 3, 7)}, ValueError, r"x must be .* = \(6, 3, 5\), got \(6, 3, 7\)"),
        ({"x": torch.zeros(6, 3, 5).half()}, TypeError, "x must be torch.float32, .*float16"),
        ({"state": torch.zeros(3, 4)}, ValueError, r"state must be .* = \(1, 3, 4\), got \(3, 4\)"),
        ({"state": (torch.zeros(1, 3, 4),) * 2}, ValueError, r"state\[1\] must be .*\(1, 3, 5\)"),
        ({"state": (torch.zeros(1, 3, 4),) * 3}, ValueError, "c and 1 previous inputs, got 2"),
        ({"lengths": [6, 2]}, ValueError, r"lengths must be \(batch\) = \(3,\), got \(2,\)"),
        ({"lengths": [6, 7, 1]}, ValueError, r"lengths\[1\] must be from 0 to 6, got 7"),
        ({"lengths": [6, 1, -1]}, ValueError, r"lengths\[2\] must be from 0 to 6, got -1"),
        ({"lengths": [6, 1.5, 1]}, TypeError, "lengths must be integers"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        QRNN(5, 4, window=2)(**{"x": torch.zeros(6, 3, 5)} | change)


@pytest.mark.parametrize(
    ("edit", "change", "message"),
    [
        (dict, {"flavor": "keras"}, "flavor must be one of .*got 'keras'"),
        (dict, {"flavor": "salesforce"}, "not a whole salesforce checkpoint(.|\n)*layers_bwd"),
        (dict, {"output_gate": False}, "Pass the output_gate and window"),
        (dict, {"window": 3}, "window must be 1 or 2, got 3"),
        (lambda s: {f"rnn.{k}": v for k, v in s.items()}, {}, "with any prefix removed"),
        (lambda s: {k: v for k, v in s.items() if "bias" not in k}, {}, "Missing key"),
    ],
)
def test_a_bad_checkpoint_is_named(edit, change, message):
    state, options, _ = recorded(next(path for path in CHECKPOINTS if "bidirectional" in path.stem))
    with pytest.raises(ValueError, match=message):
        QRNN.from_state_dict(edit(state), **options | change)
