"""The kinds of pickle that the sets of `models.py` lack, each with its expected results.

`python -m tests.stored.pickles FOLDER` writes a new set. The set in pickles_v1 was written by
version 0.1.0. Never change or remove a set, or rename the classes below, which the files name.
"""

import functools
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves

import trtrnn
from tests.support.compare import reference_only
from tests.support.sru_package import sru_package


class TorchSubclass(nn.LSTM):
    pass


class TorchCellSubclass(nn.GRUCell):
    pass


class OurSubclass(trtrnn.nn.GRU):
    pass


def parametrized():
    return parametrizations.weight_norm(nn.LSTM(3, 4), "weight_hh_l0")


def ours_and_theirs():
    """Yield a name, a callable to pickle, an input, and a callable that gives the same results."""
    sequence, frame = torch.randn(6, 2, 3), torch.randn(2, 3)
    for name, (layer, x) in {
        "lstm_cell": (nn.LSTMCell(3, 4), frame),
        "gru_cell": (nn.GRUCell(3, 4), frame),
        "elman_cell": (nn.RNNCell(3, 4), frame),
        "converted_gru": (nn.GRU(3, 4), sequence),
        "converted_subclass": (TorchSubclass(3, 4), sequence),
        "converted_cell_subclass": (TorchCellSubclass(3, 4), frame),
        "converted_pruned": (prune.l1_unstructured(nn.RNN(3, 4), "weight_hh_l0", 0.5), sequence),
        "converted_sru": (sru_package().SRU(3, 4), sequence),
        "converted_sru_cell": (sru_package().SRUCell(3, 3), sequence),
    }.items():
        yield name, trtrnn.convert(layer), x, layer

    ours, theirs = OurSubclass(3, 4), nn.GRU(3, 4)
    ours.load_state_dict(theirs.state_dict())
    yield "our_subclass", ours, sequence, theirs
    theirs = nn.LSTM(3, 4)
    yield "bound_method", trtrnn.convert(theirs).forward, sequence, theirs

    op = functools.partial(trtrnn.ops.forget_mult, f=torch.rand(6, 2, 3))
    yield "partial_op", op, sequence, reference_only()(op)


def public_objects():
    """Return the functions and classes that a pickle can name, private base classes included."""
    layers = [getattr(trtrnn.nn, name) for name in trtrnn.nn.__all__]
    return {
        "functions": [trtrnn.convert, *(getattr(trtrnn.ops, n) for n in trtrnn.ops.__all__)],
        "classes": [base for layer in layers for base in layer.__mro__],
    }


def write(folder):
    folder.mkdir()
    torch.manual_seed(0)
    for name, ours, x, theirs in ours_and_theirs():
        expected = [y.detach() for y in tree_leaves(theirs(x))]
        torch.save({"callable": ours, "x": x, "expected": expected}, folder / f"{name}.pt")
    torch.save(public_objects(), folder / "names.pickle")

    # PyTorch refuses to pickle a parametrized module, so only its checkpoint can be stored.
    layer, x = parametrized(), torch.randn(6, 2, 3)
    saved = {"state_dict": trtrnn.convert(layer).state_dict(), "x": x, "y": layer(x)[0].detach()}
    torch.save(saved, folder / "parametrized.checkpoint")


if __name__ == "__main__":
    # Run as __main__, this module would give its classes a name that no test can import.
    from tests.stored import pickles

    pickles.write(Path(sys.argv[1]))
