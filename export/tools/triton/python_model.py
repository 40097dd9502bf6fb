"""Runs an engine in Triton's Python backend. `trtrnn triton` copies this file as model.py.

That backend cannot carry a state from one request to the next, so this keeps each stream's state.

The copies in users' repositories are never updated. So this file may use only trtrnn's public
interface.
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
        self._first_state = self._read_first_state(folder, settings)
        # The state of each open stream, with the least recently used first.
        self._streams: dict[Any, dict[str, Any]] = {}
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
            state = self._first_state
        if state is None:
            raise ValueError(f"the sequence {stream} is not open. Start it again.")
        try:
            outputs = self._runner.run(inputs | state)
            state = {name: outputs[output] for name, output in self._states.items()}
            return outputs
        finally:
            if not flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                self._streams[stream] = state
            # Triton does not report that it closed an idle stream. But it admits no more than the
            # capacity, so any excess means that the least recently used one was closed.
            if len(self._streams) > self._capacity:
                del self._streams[next(iter(self._streams))]

    def _read_first_state(self, folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
        state = {}
        for name, dtype, declared in self._runner.inputs:
            if name in self._states:
                ones = [size if isinstance(size, int) else 1 for size in declared or ()]
                state[name] = np.zeros(settings.get("shapes", {}).get(name, ones), dtype)
                if file := settings.get("initial", {}).get(name):
                    values = np.fromfile(folder / "initial_state" / file, dtype)
                    state[name] = values.reshape(state[name].shape)
        return state
