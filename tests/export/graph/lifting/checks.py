"""Comparing a rewritten file with its source, which stock ONNX Runtime runs."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from trtrnn.export import load, rewrite

SIZES = ({"time": 6, "batch": 3}, {"time": 1, "batch": 1})


def inputs_for(path, sizes):
    random = np.random.default_rng(0)
    return {
        spec.name: random.standard_normal([sizes.get(n, n) for n in spec.shape]).astype(spec.dtype)
        for spec in load(path, native=False).inputs
    }


def op_types(path):
    return [node.op_type for node in ir.load(path).graph.all_nodes()]


def assert_lifts(source, *, sizes=SIZES, given=None, cells=1, loops=0, tolerance=1e-5):
    """Check the results on the kernels and the fallback, and that nothing more can be rewritten."""
    report = rewrite(source, target := source.with_suffix(".lifted"))
    kinds = op_types(target)
    assert sum(kind.startswith("Cell") for kind in kinds) == cells, report
    assert (len(report.replaced), kinds.count("Loop") + kinds.count("Scan")) == (cells, loops)
    onnx.checker.check_model(target)
    original = onnxruntime.InferenceSession(source)
    examples = [inputs_for(source, each) | (given or {}) for each in sizes]
    for runner in (load(target), load(target, native=False)):
        for inputs in examples:
            results = zip(runner.run(inputs).items(), original.run(None, inputs), strict=True)
            for (name, actual), expected in results:
                np.testing.assert_allclose(
                    actual, expected, tolerance, tolerance, err_msg=name, strict=True
                )
    assert rewrite(target, again := source.with_suffix(".again")).replaced == ()
    assert op_types(again) == kinds
    return target


def assert_stays(source, reason):
    report = rewrite(source, target := source.with_suffix(".same"))
    [given] = report.other_recurrences.values()
    assert (report.replaced, reason in given) == ((), True), given
    assert op_types(target) == op_types(source)
