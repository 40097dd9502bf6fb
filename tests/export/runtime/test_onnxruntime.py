"""Tests of the custom-op library for ONNX Runtime, and of the runner that `load` returns."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import trtrnn
from tests.support.cases import sru_arguments
from tests.support.compare import assert_close
from tests.support.exporting import Function, edited, operators_run, run, set_attribute
from trtrnn.export import load, register_ops

BAD_ATTRIBUTES = [
    (set_attribute("direction", 7), "attribute direction must be from 0 to 2, got 7"),
    (set_attribute("hidden_size", -1), "attribute hidden_size must be from 1 to .*got -1"),
    (set_attribute("hidden_size", 2**62), "attribute hidden_size must be from 1 to "),
    (set_attribute("activation", None), "attribute activation is missing"),
    (set_attribute("skip", "yes"), "attribute skip is missing, or is not an integer"),
]


def own_session(path):
    options = onnxruntime.SessionOptions()
    register_ops(options)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def test_the_kernel_runs_when_registered_and_the_function_otherwise(exported):
    inputs = exported.inputs(4, 2)
    kinds = {"SruLayer", "Scan"}
    assert operators_run(exported.path, inputs, native=True) & kinds == {"SruLayer"}
    assert operators_run(exported.path, inputs, native=False) & kinds == {"Scan"}


def test_the_fallback_opens_without_a_warning(exported, capfd):
    onnxruntime.InferenceSession(exported.path, providers=["CPUExecutionProvider"])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_any_pool_matches_pytorch(exported, threads):
    example = exported.example(300, 40)
    runner = load(exported.path, threads=threads)
    assert runner.output_names == ("h", "c")
    for actual, expected in zip(run(runner, *example), exported.model(*example), strict=True):
        assert_close(actual, expected)


def test_threads_can_share_a_runner(exported):
    runner, examples = load(exported.path), [exported.example(100 + i, 20) for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda example: run(runner, *example)[0], examples))
    for result, example in zip(results, examples, strict=True):
        assert_close(result, exported.model(*example)[0])


def test_the_kernel_takes_bfloat16(tmp_path):
    def through_bfloat16(u, v):
        return trtrnn.ops.sru(u.bfloat16(), v, v)[0].float()

    arguments = sru_arguments(9, 2, 5)
    example = (arguments["u"], arguments["v"])
    trtrnn.export.to_onnx(Function(through_bfloat16), example, tmp_path / "model.onnx")
    assert_close(run(load(tmp_path / "model.onnx"), *example)[0], through_bfloat16(*example), 0)


def test_array_order_does_not_matter(exported):
    runner, inputs = load(exported.path), exported.inputs(6, 3)
    fortran = {name: np.asfortranarray(array) for name, array in inputs.items()}
    np.testing.assert_array_equal(runner.run(fortran)["h"], runner.run(inputs)["h"])


def test_a_runner_that_has_run_still_names_each_wrong_input(exported):
    runner, inputs = load(exported.path), exported.inputs(6, 3)
    first, again = runner.run(inputs), runner.run(inputs)
    assert list(again) == ["h", "c"]
    np.testing.assert_array_equal(again["h"], first["h"])
    for wrong, error in [
        ({"x": inputs["x"].astype(float)}, TypeError),
        ({"x": inputs["x"][:, :2]}, ValueError),
        ({"x": "text"}, TypeError),
        ({"y": inputs["x"]}, ValueError),
    ]:
        with pytest.raises(error) as fresh:
            load(exported.path).run(inputs | wrong)
        with pytest.raises(error, match=re.escape(str(fresh.value))):
            runner.run(inputs | wrong)


@pytest.mark.parametrize(("edit", "message"), BAD_ATTRIBUTES)
def test_a_bad_attribute_is_named_on_every_route(exported, tmp_path, edit, message):
    path = edited(exported.path, tmp_path / "bad.onnx", edit)
    for native in (True, False):
        with pytest.raises(ValueError, match=message):
            load(path, native=native)
    with pytest.raises(Exception, match=message):
        own_session(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (set_attribute("hidden_size", 70), r"u must be .* = \(4, 2, 560\), got \(4, 2, 56\)"),
        (set_attribute("skip", 1), r"u must be .* = \(4, 2, 42\), got \(4, 2, 56\)"),
        (set_attribute("per_step_v", 1), r"v_step must be .* = \(4, 2, 28\), got \(1, 1, 28\)"),
    ],
)
def test_an_attribute_that_contradicts_the_tensors_is_named(exported, tmp_path, edit, message):
    session = own_session(edited(exported.split, tmp_path / "bad.onnx", edit))
    with pytest.raises(Exception, match=message):
        session.run(None, exported.inputs(4, 2))


def test_a_wrong_hidden_size_is_named_before_the_fallback_runs(exported, tmp_path):
    for source, message in [
        (exported.path, r"weight_ih must be \(560, 5\), got \(56, 5\)"),
        (exported.split, r"u must be \(time, batch, 560\), got \(time, batch, 56\)"),
    ]:
        path = edited(source, tmp_path / "bad.onnx", set_attribute("hidden_size", 70))
        with pytest.raises(ValueError, match=message):
            load(path, native=False)


def test_a_wrong_type_in_the_file_is_named(exported, tmp_path):
    path = edited(
        exported.path, tmp_path / "bad.onnx", lambda node: node.input.__setitem__(7, "pad")
    )
    with pytest.raises(ValueError, match="SruLayer: padding must be INT32, got BOOL"):
        load(path)


def test_a_node_that_lacks_an_input_is_named(exported, tmp_path):
    with pytest.raises(ValueError, match=r"SruLayer needs the inputs \['input', "):
        load(edited(exported.path, tmp_path / "bad.onnx", lambda node: node.input.pop()))


def test_a_newer_domain_version_is_named(exported, tmp_path):
    model = onnx.load(exported.path)
    next(opset for opset in model.opset_import if opset.domain == "ai.trtrnn").version = 2
    onnx.save(model, tmp_path / "new.onnx")
    with pytest.raises(ValueError, match=r"version 2 of ai.trtrnn.*Upgrade"):
        load(tmp_path / "new.onnx")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"y": 1}, ValueError, r"must be \['x', 'c0', 'pad'\], got \['x', 'c0', 'pad', 'y'\]"),
        ({"x": np.zeros((4, 2, 5))}, TypeError, "input 'x' must be float32, got float64"),
        ({"x": torch.zeros(4, 5)}, ValueError, r"'x' must be \(time, batch, 5\), got \(4, 5\)"),
        ({"pad": np.zeros((2, 4), bool)}, ValueError, r"pad.* must be .*\(4, 2\), got \(2, 4\)"),
        ({"c0": torch.zeros(2, 3, 14)}, ValueError, r"c0.* must be .*2, 14\), got .*3, 14\)"),
    ],
)
@pytest.mark.parametrize("native", [True, False])
def test_a_bad_input_is_named(exported, native, change, error, message):
    with pytest.raises(error, match=message):
        load(exported.path, native=native).run(exported.inputs(4, 2) | change)


@pytest.mark.parametrize("kept", [0, 3, 2000])
def test_a_truncated_file_is_named(exported, tmp_path, kept):
    (tmp_path / "cut.onnx").write_bytes(exported.path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut\.onnx is not an ONNX file"):
        load(tmp_path / "cut.onnx")


def test_bad_options_are_named(exported, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nothing\.onnx does not exist"):
        load(tmp_path / "nothing.onnx")
    with pytest.raises(ValueError, match="threads must be a positive integer or None, got 0"):
        load(exported.path, threads=0)
    with pytest.raises(TypeError, match=r"must be an onnxruntime\.SessionOptions, got dict"):
        register_ops({})
