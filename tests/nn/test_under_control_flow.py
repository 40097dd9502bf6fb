"""Layers inside torch.cond, whose branches Dynamo traces."""

import onnx_ir as ir
import torch
from torch import nn

import trtrnn
from tests.support.exporting import assert_file_matches, module_of


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.cell = trtrnn.nn.GRU(4, 4), trtrnn.nn.RNNCell(4, 4)

    def forward(self, x, on):
        def tiled(x):
            return trtrnn.ops.tile(self.cell(x[0])[None], [3, 1, 1])

        return torch.cond(on, lambda x: self.gru(x)[0], tiled, (x,))


def test_a_branch_holds_nodes_only_in_an_onnx_export(tmp_path):
    model, x, path = Branches().eval(), torch.randn(3, 2, 4), tmp_path / "cond.onnx"
    results = {True: model.gru(x)[0], False: model.cell(x[0]).expand(3, 2, 4)}
    on, off = torch.tensor(True), torch.tensor(False)
    torch.onnx.export(model, (x, on), path, verbose=False)
    nodes = {node.op_type for node in ir.load(path).graph.all_nodes() if node.domain}
    assert nodes == {"GruRecurrence", "ElmanRecurrence", "TileCopies"}
    trtrnn.export.finalize(path)
    assert_file_matches(path, lambda x, on: results[bool(on)], [(x, on), (x, off)])
    # Dynamo must not reuse what it traced for the export, whose nodes compute nothing.
    torch.testing.assert_close(torch.export.export(model, (x, on)).module()(x, on), results[True])


def test_a_branch_holds_onnxs_own_node_in_a_standard_export(tmp_path):
    def forward(self, x, on):
        return torch.cond(on, lambda x: self.gru(x)[0].clone(), lambda x: x.clone(), (x,))

    model, path = module_of(forward, gru=nn.GRU(4, 4)), tmp_path / "cond.onnx"
    x, on = torch.randn(3, 2, 4), torch.tensor(True)
    trtrnn.export.to_onnx(model, (x, on), path, standard=True, verify=False)
    assert "GRU" in {node.op_type for node in ir.load(path).graph.all_nodes()}
    assert_file_matches(path, lambda x, on: model.gru(x)[0], [(torch.randn(7, 1, 4), on)])
