"""Expected values: the fallback functions, run by NumPy in float64. They share no kernel's code."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx.inliner
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from trtrnn.export._runner import Arrays
from trtrnn.export.doctor._cases import Case, as_model


class Scan(OpRun):
    """ONNX's own lacks the reverse direction. Ours scan all their sequences the same way."""

    def need_context(self) -> bool:
        return True

    def _run(self, *arguments: NDArray[Any], **options: Any) -> tuple[NDArray[Any], ...]:
        body, kept = options["body"], len(arguments) - options["num_scan_inputs"]
        order = -1 if options["scan_input_directions"][0] else 1
        states, steps = arguments[:kept], []
        for values in zip(*(sequence[::order] for sequence in arguments[kept:]), strict=True):
            given = dict(zip(body.input_names, (*states, *values), strict=True))
            results = body.run(None, options["context"] | given)
            states = results[:kept]
            steps.append(results[kept:])
        return *states, *(np.stack(each[::order]) for each in zip(*steps, strict=True))


def expected_outputs(cases: Sequence[Case]) -> Arrays:
    evaluator = ReferenceEvaluator(
        onnx.inliner.inline_local_functions(as_model(cases)), new_ops=[Scan]
    )
    inputs = {
        name: array if array.dtype.kind == "i" else array.astype(np.float64)
        for case in cases
        for name, array in case.inputs.items()
    }
    return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))
