"""QRNN and Tile in exported models."""

import onnx
import pytest
import torch
from torch.utils._pytree import tree_map

import trtrnn
from tests.support.exporting import SIZES, Function, assert_file_matches, custom_op_types
from trtrnn.export import to_onnx
from trtrnn.nn import QRNN


@pytest.mark.parametrize(
    "options",
    [{"zoneout": 0.2}, {"window": 2}, {"window": 2, "bidirectional": True, "batch_first": True}],
    ids=str,
)
def test_a_qrnn_takes_its_state_and_lengths_at_run_time(tmp_path, options):
    model, path = QRNN(5, 4, 2, **options).eval(), tmp_path / "qrnn.onnx"

    def example(steps, batch):
        x = torch.randn((batch, steps, 5) if model.batch_first else (steps, batch, 5))
        return x, tree_map(torch.randn_like, model(x)[1]), torch.randint(steps + 1, (batch,))

    to_onnx(model, example(1, 1), path)
    assert custom_op_types(path) == ["QrnnRecurrence"] * 2
    assert_file_matches(path, model, [example(*size) for size in SIZES])

    x, state, _ = example(3, 2)
    clamped = [(x, state, torch.tensor([-4, 9]))]
    assert_file_matches(path, lambda *_: model(x, state, [0, 3]), clamped)


def test_constant_repeats_are_the_custom_node(tmp_path):
    model, path = trtrnn.nn.Tile((2, 1, 3)), tmp_path / "tile.onnx"
    to_onnx(model, torch.randn(4, 5), path)
    assert custom_op_types(path) == ["TileCopies"]
    assert_file_matches(path, model, [(torch.randn(7, 2),)])


def test_repeats_that_follow_a_dynamic_size_are_the_standard_node(tmp_path):
    model = Function(lambda summary, x: x + trtrnn.ops.tile(summary, (x.shape[0], 1, 1)))
    path = tmp_path / "tile.onnx"
    to_onnx(model, (torch.randn(2, 3), torch.randn(4, 2, 3)), path)
    assert custom_op_types(path) == []
    assert "Tile" in [node.op_type for node in onnx.load(path).graph.node]
    assert_file_matches(path, model, [(torch.randn(2, 3), torch.randn(9, 2, 3))])
