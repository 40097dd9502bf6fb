"""Running a model a chunk at a time, with its state carried from one call to the next."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trtrnn.export.graph.stream_record import StreamRecord

if TYPE_CHECKING:
    from trtrnn.export.runtime.runner import Runner


class Stream:
    """A model with its state. Get one from `Runner.stateful`."""

    def __init__(self, runner: "Runner", record: StreamRecord) -> None:
        self._runner, self._record, self._lock = runner, record, threading.Lock()
        self.inputs = tuple(s for s in runner.inputs if s.name not in record.states)
        self.outputs = tuple(s for s in runner.outputs if s.name not in record.states.values())
        self.input_names = tuple(s.name for s in self.inputs)
        self.output_names = tuple(s.name for s in self.outputs)
        self._state: dict[str, Any] | None = None

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        record = self._record
        with self._lock:
            for name, multiple in record.multiples.items():
                if (length := np.shape(inputs[name])[record.time_axes[name]]) % multiple:
                    raise ValueError(f"{name!r} must be a multiple of {multiple}, got {length}")
            state = self._state or self._initial(inputs)
            outputs = self._runner.run({**inputs, **state})
            self._state = {name: outputs[output] for name, output in record.states.items()}
            return {name: outputs[name] for name in self.output_names}

    def reset(self) -> None:
        self._state = None

    def _initial(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        axes = self._record.batch_axes
        batch = next((np.shape(inputs[n])[a] for n, a in axes.items() if n in inputs), 1)
        state = {}
        for name, dtype, declared in self._runner.inputs:
            if name in self._record.states:
                shape = [batch if isinstance(n, str) else n for n in declared or ()]
                values = self._record.initial.get(name, np.zeros(1))
                if values.size == np.prod(shape):
                    values = values.reshape(shape)
                elif values.size > 1:
                    values = values.reshape(
                        [1 if i == axes[name] else n for i, n in enumerate(shape)]
                    )
                else:
                    values = values.reshape(())
                state[name] = np.broadcast_to(values, shape).astype(dtype, "C")
        return state
