"""When TensorRT fails, the message starts with the node and what the user can do."""

import pytest

from tests.support.branching import BY_RATE, RANGES, branch, gru, write
from tests.support.commands import refusal

INNER = branch("y_", "is_wide", "y__ = Abs(p)", "y__ = Neg(p)")
SHAPED = "to = Constant <value_ints = [7, 3]> ()\n"


@pytest.mark.parametrize(
    ("nodes", "start"),
    [
        (
            SHAPED + '["/a/Reshape_1"] y = Reshape(n, to)\n ["/a/Reshape"] n = Neg(x)',
            "node '/a/Reshape_1' (Reshape) gets shapes that do not fit it. Check that",
        ),
        (
            SHAPED + "y = Reshape(x, to)",
            "the Reshape node that computes 'y' gets shapes that do not fit it.",
        ),
        (
            "[sine] y = Sin(rate)",
            "node 'sine' (Sin) is refused. Export the model with other operators, types",
        ),
        (
            BY_RATE + branch("y", "is_wide", gru("y_", "A"), "n = Neg(x)\n y_ = Det(n)"),
            "the Det node that computes 'y_' inside node 'if_y' (If) is an operator that this "
            "TensorRT does not support. Give --constant rate=16000",
        ),
        (
            BY_RATE + branch("y", "is_wide", "y_ = Unsqueeze(x, second)", "y_ = Neg(x)"),
            "the branches of node 'if_y' (If) give different shapes. Give --constant rate=16000",
        ),
        (
            BY_RATE
            + "positive = Greater(rate, zero)\n p = Unsqueeze(x, second)\n"
            + branch("y", "positive", INNER, "y_ = Tanh(p)"),
            "it names no node, but the likely one is node 'if_y' (If). Give --constant rate=16000 "
            "or another value, so that only one branch is built. TensorRT says: IBuilder",
        ),
    ],
)
def test_the_node_and_the_remedy_come_first(tmp_path, nodes, start):
    path = write(tmp_path / "m.onnx", nodes)
    assert refusal("build", path, *RANGES).startswith(
        f"error: TensorRT cannot build {path}: {start}"
    )


def test_a_squeeze_without_axes_is_explained(tmp_path):
    last = "n = Shape <end = 1> (x)\n start = Sub(n, second)\n last = Slice(x, start, n, first)\n"
    path = write(tmp_path / "m.onnx", last + "[drop] y = Squeeze(last)")
    line = refusal("build", path, "--shape", "time=2:5:9", "--shape", "batch=2")
    assert "node 'drop' (Squeeze) has no axes, and a dynamic axis of its input may be 1" in line


def test_rewriting_is_suggested_for_a_stock_node_unless_it_was_tried(tmp_path):
    node = """[r] y = RNN <hidden_size = 4, direction = "bidirectional",
        activations = ["Tanh", "Relu"], clip = 0.0>"""
    weights = "float[2, 4, 4] W"
    path = write(tmp_path / "m.onnx", f"{node} (x, W, W)", weights)
    assert "node 'r' (RNN) is refused. Try --rewrite" in refusal("build", path, *RANGES)
    assert "(RNN) is refused. Export the model" in refusal("build", path, *RANGES, "--rewrite")


def test_a_failure_with_rewriting_names_the_users_file_and_node(tmp_path):
    path = write(tmp_path / "m.onnx", gru("p", "A") + "[determinant] y = Det(p)")
    line = refusal("build", path, *RANGES, "--rewrite", "--constant", "rate=1")
    assert line.startswith(f"error: TensorRT cannot build {path}: node 'determinant' (Det)")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Neg(x)\n y = Abs(x)", "is not a valid ONNX model: Output 'y' is"),
        (BY_RATE + branch("y", "is_wide", "n = Neg(x)", "y_ = Abs(x)"), "'then' returns 'y_'"),
    ],
)
def test_a_graph_that_is_not_valid_is_called_so(tmp_path, nodes, message):
    path = write(tmp_path / "m.onnx", nodes)
    assert message in refusal("build", path, *RANGES, "--constant", "rate=1")
