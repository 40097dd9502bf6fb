"""What a graph shows about its inputs' axes: their roles, and the sizes that they can have."""

import numpy as np
import onnx
import pytest

from trtrnn.export import rewrite
from trtrnn.export.graph.input_hints import read_hints
from trtrnn.export.runtime.size_search import sizes_at

X = "float[time, batch, 4] x"
CONSTANTS = {"W": np.ones((1, 12, 4), "f"), "zero": [0], "one": [1], "two": [2], "free": [-1]}


def write(path, inputs, nodes, **constants):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 18]> g ({inputs}) => (float[] y) {{ {nodes} }}'
    )
    for name, value in (CONSTANTS | constants).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    onnx.save(model, path)
    return path


def gru(output, x, state):
    return f'{output} = GRU <hidden_size = 4> ({x}, W, W, "", "", {state})\n'


STACK = gru("a", "x", "h0") + "b = Squeeze(a, one)\n" + gru("y", "b", "h1")


@pytest.mark.parametrize("rewritten", [False, True], ids=["stock", "rewritten"])
@pytest.mark.parametrize(
    ("nodes", "layers"),
    [
        (gru("y", "x", "h"), 1),
        (f"h0 = Slice(h, zero, one, zero)\n h1 = Slice(h, one, two, zero)\n {STACK}", 2),
        (f"h0 = Gather(h, zero)\n h1 = Gather(h, one)\n {STACK}", 2),
        (f"h0, h1 = Split(h, halves)\n {STACK}", 2),
    ],
    ids=["whole", "Slice", "Gather", "Split"],
)
def test_a_state_has_the_size_that_its_layers_need(tmp_path, nodes, layers, rewritten):
    path = write(tmp_path / "m.onnx", f"{X}, float[layers, batch, width] h", nodes, halves=[1, 1])
    if rewritten:
        rewrite(path, path)
    axes = read_hints(path).axes
    assert (axes.time, axes.batch) == (("time",), ("batch",))
    assert axes.sizes == {"layers": layers, "width": 4}


def test_a_sequence_whose_first_step_is_the_state_keeps_its_time(tmp_path):
    nodes = "h = Slice(x, zero, one, zero)\n" + gru("y", "x", "h")
    assert read_hints(write(tmp_path / "m.onnx", X, nodes)).axes.time == ("time",)


@pytest.mark.parametrize(
    ("shape", "time", "batch"),
    [
        ("B, N", ("N",), ("B",)),
        ("N, batch, 4", ("N",), ("batch",)),
        ("N, T", ("T",), ("N",)),
        ("N, 4", (), ("N",)),
        ("B, N, T", ("T",), ("B", "N")),
    ],
)
def test_n_is_time_only_beside_a_batch_and_no_other_time(tmp_path, shape, time, batch):
    axes = read_hints(write(tmp_path / "m.onnx", f"float[{shape}] x", "y = Neg(x)")).axes
    assert (axes.time, axes.batch) == (time, batch)


RESHAPE = "y = Reshape(x, to)"
COMPUTED = "n = Shape <end = 1> (x)\n all = Concat <axis = 0> (n, free, to)\n y = Reshape(x, all)"


@pytest.mark.parametrize(
    ("shape", "nodes", "to", "frame"),
    [
        ("batch, time", RESHAPE, [0, -1, 441], 441),
        ("batch, time", COMPUTED, [441], 441),
        ("batch, time, 80", RESHAPE, [0, -1, 240], 3),
        ("batch, 2, time", RESHAPE, [0, 0, -1, 6], 6),
        ("time, batch, 8", RESHAPE, [-1, 8], 1),
        ("time, batch, 8", RESHAPE, [0, 3, -1], 1),
        ("time, batch, 8", RESHAPE, [5, 3, 8], 1),
    ],
)
def test_a_reshape_shows_the_size_of_a_frame(tmp_path, shape, nodes, to, frame):
    path = write(tmp_path / "m.onnx", f"float[{shape}] x", nodes, to=to)
    assert read_hints(path).axes.frame == frame


def test_lengths_are_whole_frames_unless_a_second_model_takes_others(tmp_path):
    framed, free = (
        read_hints(write(tmp_path / "m.onnx", "float[batch, time] x", nodes, to=[0, -1, 441]))
        for nodes in (RESHAPE, "y = Neg(x)")
    )
    lengths = [sizes_at(framed, {}, steps, 1)["time"] for steps in (1, 128, 200, 441, 1000)]
    assert lengths == [441, 441, 2 * 441, 441, 8 * 441]
    assert sizes_at(framed, {"time": 5}, 5, 1)["time"] == 5
    assert sizes_at(framed.joined(free), {}, 7, 1)["time"] == 7
