"""The models whose files hold programs, and the layers that run on them.

`python -m tests.stored.cells FOLDER` writes a new set. Never change or remove the set in v3.
"""

import copy
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import torch
from torch.utils._pytree import tree_leaves

from tests.cell.loops import eager_loop
from tests.stored.layer_nodes import HIDDEN, SideBySide
from tests.stored.pickles import public_objects
from tests.support.cell_files import CellFile, Scan
from tests.support.plugin import recreated
from tests.support.programs import apply, given, number, product
from trtrnn import nn
from trtrnn.cell.encoding import encode
from trtrnn.cell.program import Matrix, Op, Program, View, instruction
from trtrnn.export import finalize, to_onnx
from trtrnn.native import core

CELLS = {
    "recurrent": lambda: nn.Recurrent(torch.nn.LSTMCell, 3, 4, bidirectional=True),
    "layer_norm_lstm": lambda: nn.LayerNormLSTM(3, 4),
    "ligru": lambda: nn.LiGRU(3, 4, 2),
    "min_gru": lambda: nn.MinGRU(3, 4, batch_first=True),
    "slstm": lambda: nn.SLSTM(3, 4, num_heads=2),
    "lif": lambda: nn.LIF(torch.nn.Parameter(torch.rand(3)), torch.rand(3)),
}


class Masked(nn.MinGRU):
    """Takes its lengths and resets from its one input."""

    def forward(self, x):
        return super().forward(x, lengths=(x[..., 0] > -0.5).sum(0), resets=x[..., 1] > 0.5)


def files():
    """Return the layers of each ONNX file, and the options of its export."""
    return {
        "fp32": ([Masked(3, 4, bidirectional=True), nn.SLSTM(3, 4, num_heads=2), nn.LIF()], {}),
        "int8": (
            [nn.Recurrent(torch.nn.GRUCell, 3, HIDDEN), nn.SLSTM(3, HIDDEN, num_heads=3)],
            {"quantize": "int8"},
        ),
        "split": ([nn.LiGRU(3, 4), nn.MinGRU(3, 4)], {"precision": "fp16"}),
    }


def every_instruction():
    """Return a program that outputs the result of each op, with each kind of view and matrix."""
    x, h, bias = given(3), given(6), given(3)
    matrices = into, blocks = Matrix(1, 3, 6), Matrix(2, 3, 3, transposed=True)
    next_h = apply(Op.TANH, apply(Op.ADD, product(x, into), product(h, blocks)))
    positive = apply(Op.MUL_ADD, x, x, number(0.1))
    # The operands of each op differ, and both choices occur in a comparison and in WHERE.
    first = {Op.LOG: positive, Op.SQRT: positive, Op.WHERE: apply(Op.LESS, x, bias)}
    others = apply(Op.MAXIMUM, x, number(0.5)), bias
    outputs = (
        instruction(Op.JOIN, View(next_h, 5, 1, 6, 0, -1), View(x, 0, 3, 2, 1, 0)),
        *(instruction(op, View(next_h, 0, 3, 2, 1, 3)) for op in (Op.SUM, Op.MAX)),
        *(apply(op, first.get(op, x), *others[: op.arity - 1]) for op in Op if op.is_elementwise),
    )
    return Program((x,), (h,), (bias,), matrices, (next_h,), outputs)


def write_instructions(folder):
    """Write a file without the exporter, and the fields that its node's plugin serializes."""
    file = CellFile(scan := Scan(every_instruction(), reverse=True))
    model = onnx.load(file.save(path := folder / "instructions.onnx"))
    model.graph.input[0].name = model.graph.node[0].input[0] = "x"
    onnx.save(model, path)
    finalize(path)
    np.savez(path.with_suffix(".npz"), *file.inputs(6, 2).values(), *file.expected(6, 2))
    plugin = recreated(core().ops["CellRecurrence"], (encode(scan.program), 1))
    fields = [(f.name, f.type.name, f.data.tolist()) for f in plugin.get_fields_to_serialize()]
    path.with_suffix(".json").write_text(json.dumps(fields) + "\n")


@torch.no_grad()
def write_results(model, x, path):
    """Store the input, and what a Python loop over each step gives in float64."""
    with (
        mock.patch("trtrnn.nn._any_cell.scan", eager_loop),
        mock.patch("trtrnn.nn._spiking.scan", eager_loop),
    ):
        expected = tree_leaves(copy.deepcopy(model).double()(x.double()))
    np.savez(path, x.numpy(), *(tensor.numpy() for tensor in expected))


def write(folder):
    folder.mkdir()
    torch.manual_seed(0)
    for name, (layers, options) in files().items():
        model, x = SideBySide(layers).eval(), torch.randn(6, 2, 3)
        to_onnx(model, x, folder / f"{name}.onnx", input_names=["x"], **options)
        write_results(model, x, folder / f"{name}.npz")
    write_instructions(folder)
    for name, make in CELLS.items():
        model, x = make(), torch.randn(6, 2, 3)
        model(x)  # A call in training fills a norm's statistics, and whatever the layer keeps.
        write_results(model.eval(), x, folder / f"{name}.npz")
        torch.save({"state_dict": model.state_dict(), "module": model}, folder / f"{name}.pt")
    torch.save(public_objects(), folder / "names.pickle")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
