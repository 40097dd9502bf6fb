"""Which branches count as never having run, and that watching them needs no room on a disk."""

import numpy as np
import onnx
import pytest

from tests.support.branching import BRANCHED, BY_RATE, branch, gru, write
from tests.support.commands import refusal, report
from tests.support.files import files_of_at_most
from trtrnn.export.runtime.coverage import Coverage

BEFORE = BY_RATE + gru("a", "A") + gru("b", "B")
THEN = "the then_branch of the If 'if_y'"


def constant(number):
    return f"y_ = Constant <value = float[1, 1, 1, 4] {{0, 0, 0, {number}}}> ()"


@pytest.mark.parametrize(
    ("then", "otherwise", "never_ran"),
    [
        ("y_ = Identity(a)", "y_ = Identity(b)", [THEN]),
        ("y_ = Identity(a)", "y_ = Relu(b)", [THEN]),
        ("y_ = Gather(a, first)", "y_ = Identity(a)", [THEN]),
        (constant(1), constant(2), [THEN]),
        ("s = Squeeze(a, second)\n y_ = Unsqueeze(s, second)", "y_ = Identity(a)", []),
        ("y_ = Identity(a)", "y_ = Relu(a)", []),
        ("s = Shape(a)\n y_ = ConstantOfShape(s)", "y_ = Identity(a)", []),
    ],
    ids=["choice", "other source", "part", "weights", "reshaping", "same source", "zeros"],
)
def test_a_branch_is_idle_only_if_it_chooses_no_data(tmp_path, then, otherwise, never_ran):
    path = write(tmp_path / "m.onnx", BEFORE + branch("y", "is_wide", then, otherwise))
    coverage = Coverage(path, {}, None)
    coverage.add(coverage.try_out({"x": np.ones((2, 1, 4), "f"), "rate": np.array(8000)}))
    assert (coverage.failure, coverage.never_ran) == ("", never_ran)


def test_a_branch_on_the_remainder_of_a_length_is_compared(tmp_path):
    test = """s = Shape(x)\n steps = Gather(s, zero)\n stride = Constant <value_int = 16> ()
        rest = Mod(steps, stride)\n even = Equal(rest, zero)\n"""
    files = [
        write(tmp_path / f"{w}.onnx", test + branch("y", "even", gru("y_", w), gru("y_", "C")), "")
        for w in "AB"
    ]
    assert not report("verify", *files, code=1)["ok"]


@pytest.mark.parametrize("external", [False, True], ids=["embedded", "external weights"])
def test_commands_that_watch_a_model_write_no_copy_of_it(tmp_path, external):
    model = onnx.load(path := write(tmp_path / "m.onnx", BRANCHED))
    onnx.save(model, path, save_as_external_data=external, size_threshold=100)
    with files_of_at_most(0):
        assert report("verify", path, path)["complete"]
        assert report("bench", path, "--seconds", "0")["inputs"]["x"] == [128, 1, 4]
        assert refusal("build", path).endswith("to shapes).")
