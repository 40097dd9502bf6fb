"""Serves an engine from Triton's Python backend. `trtrnn triton` copies this as model.py.

That backend has no implicit state, so each stream's state is kept here.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

import trtrnn.export


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        config = json.loads(args["model_config"])
        settings = json.loads(config["parameters"]["trtrnn"]["string_value"])
        folder = Path(args["model_repository"])
        self._runner = trtrnn.export.load(
            folder / args["model_version"] / "model.plan",
            device=f"cuda:{args['model_instance_device_id']}",
            plugins=[*(folder / name for name in settings["files"]), *settings["modules"]],
        )
        self._results = [output["name"] for output in config["output"]]
        self._states: dict[str, str] = settings["states"]
        self._streams: dict[Any, dict[str, Any]] = {}  # the longest idle comes first
        if self._states:
            self._capacity = config["sequence_batching"]["oldest"]["max_candidate_sequences"]

    def execute(self, requests: list[Any]) -> list[Any]:
        return list(map(self._respond, requests))

    def _respond(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        try:
            outputs = self._step(request, inputs) if self._states else self._runner.run(inputs)
        except (ValueError, TypeError, RuntimeError, MemoryError) as error:
            return triton.InferenceResponse(error=triton.TritonError(str(error)))
        return triton.InferenceResponse([triton.Tensor(n, outputs[n]) for n in self._results])

    def _step(self, request: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        stream, flags = request.correlation_id(), request.flags()
        state = self._streams.pop(stream, None)
        if flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            state = self._zero_state()
        if state is None:
            raise ValueError(f"the sequence {stream} is not open. Start it again.")
        try:
            outputs = self._runner.run(inputs | state)
            state = {name: outputs[output] for name, output in self._states.items()}
            return outputs
        finally:
            if not flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                self._streams[stream] = state
            # Triton closes an idle stream without a word, and only then admits another.
            if len(self._streams) > self._capacity:
                del self._streams[next(iter(self._streams))]

    def _zero_state(self) -> dict[str, Any]:
        return {
            name: np.zeros([size if isinstance(size, int) else 1 for size in shape or ()], dtype)
            for name, dtype, shape in self._runner.inputs
            if name in self._states
        }
