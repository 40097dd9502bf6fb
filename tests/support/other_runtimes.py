"""Running a file of standard operators in OpenVINO, and in ONNX Runtime's .ort format."""

import sys

import onnxruntime


def compiled_by_openvino(path, threads=1):
    """Compile the file for the CPU in float32, where OpenVINO might choose bfloat16."""
    # Importing openvino sends a usage report, unless the package that does so cannot be imported.
    sys.modules["openvino_telemetry"] = None
    from openvino import Core

    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    return Core().compile_model(str(path), "CPU", options)


def in_onnxruntime(path):
    """Return a function from the inputs by name to a list of the outputs, without trtrnn."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def in_openvino(path):
    compiled = compiled_by_openvino(path)
    return lambda inputs: list(compiled(inputs).to_tuple())


def in_ort_format(path):
    """Run the file that ONNX Runtime's converter makes, for its minimal builds."""
    from onnxruntime.tools.convert_onnx_models_to_ort import (
        OptimizationStyle,
        convert_onnx_models_to_ort,
    )

    convert_onnx_models_to_ort(path, optimization_styles=[OptimizationStyle.Fixed])
    return in_onnxruntime(path.with_suffix(".ort"))
