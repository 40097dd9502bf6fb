"""ONNX Runtime: the custom-op library and the runner."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trtrnn._extras import require
from trtrnn.export._runner import Arrays, InputSpec, Runner
from trtrnn.export.onnx._model import check_nodes, declared_shapes, input_specs, read_graph
from trtrnn.native import library_path

# ONNX Runtime logs each error that it also raises, unless told to log fatal ones only.
_FATAL = 4


def register_ops(session_options: Any) -> None:
    """Make sessions created with these `onnxruntime.SessionOptions` run trtrnn's kernels."""
    if not isinstance(session_options, _onnxruntime().SessionOptions):
        raise TypeError(
            "session_options must be an onnxruntime.SessionOptions, "
            f"got {type(session_options).__name__}"
        )
    session_options.register_custom_ops_library(str(library_path("trtrnn_onnxruntime")))


class OnnxRunner(Runner):
    def __init__(self, path: Path, *, native: bool, threads: int | None) -> None:
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a positive integer or None, got {threads!r}")
        onnxruntime = _onnxruntime()
        model = read_graph(path)
        check_nodes(model)
        super().__init__(input_specs(model), output_specs(model))
        del model  # its weights, before the session loads its own

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = _FATAL
        if native:
            register_ops(options)
        try:
            self._session = onnxruntime.InferenceSession(
                str(path), options, providers=["CPUExecutionProvider"]
            )
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise ValueError(f"ONNX Runtime cannot load {path}: {_cause(error)}") from error

    def _run(self, inputs: Arrays) -> Arrays:
        try:
            outputs = self._session.run(self.output_names, inputs)
        except Exception as error:
            kind = ValueError if type(error).__name__ == "InvalidArgument" else RuntimeError
            raise kind(_cause(error)) from error
        return dict(zip(self.output_names, outputs, strict=True))


def output_specs(model: onnx.ModelProto) -> list[InputSpec]:
    """An output that is no tensor, or states no type, has the type `object`."""
    shapes, to_numpy = declared_shapes(model), onnx.helper.tensor_dtype_to_np_dtype
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.output}
    return [
        InputSpec(name, to_numpy(kind) if kind else np.dtype(object), shapes.get(name))
        for name, kind in types.items()
    ]


def _onnxruntime() -> Any:
    return require("onnxruntime", extra="onnxruntime", purpose="Running an ONNX file")


def _cause(error: Exception) -> str:
    return re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).strip()
