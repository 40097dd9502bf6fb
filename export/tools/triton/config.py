"""Describing a model in Triton's config.pbtxt."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trtrnn.export.base.specs import TensorSpec, shape_text
from trtrnn.export.tools.triton.states import Carried

# A protobuf message, in which a list stands for a repeated field.
Message = dict[str, Any]

# How many streams each instance of the model keeps open. Each costs only the memory of its state.
_OPEN_STREAMS = 1024

# Triton ends a stream that is idle this long. Its default, one second, is shorter than a speaker's
# pause, and a longer time lets abandoned streams hold their places.
_IDLE_MICROSECONDS = 60_000_000

_TYPES = {
    "bool": "BOOL",
    "float16": "FP16",
    "float32": "FP32",
    "float64": "FP64",
    "bfloat16": "BF16",
    "object": "STRING",
} | {
    f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class Symbol(str):
    """The name of a protobuf enum value, which is written without quotes."""


@dataclass(frozen=True)
class Interface:
    """A model's inputs, outputs and states as Triton sees them.

    If `max_batch_size` is above 0, every shape starts with the batch.
    """

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    carried: Carried
    max_batch_size: int
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The new name of each state input that is renamed in the served file."""
    shares_buffers: bool = False
    """Whether each state's output overwrites its input, and so keeps the initial shape."""

    @property
    def states(self) -> Mapping[str, str]:
        """For each input that the server carries, the output that is its next value."""
        return self.carried.pairs

    @property
    def initial_files(self) -> dict[str, str]:
        """The file in the folder initial_state for each state that does not start from zero.

        A tensor's name may hold any character. With the checksum, the files of a config that is in
        use are not overwritten.
        """
        return {
            name: f"state_{index}_{zlib.crc32(array.tobytes()):08x}"
            for index, (name, array) in enumerate(self.carried.initial.items())
        }

    @property
    def requested(self) -> list[TensorSpec]:
        """The inputs that a client sends, which are all but the states."""
        return [spec for spec in self.inputs if spec.name not in self.states]

    @property
    def returned(self) -> list[TensorSpec]:
        """The outputs that a client gets: all but the states, unless there are only states."""
        results = [spec for spec in self.outputs if spec.name not in self.states.values()]
        return results or list(self.outputs)

    def message(self, *, implicit_state: bool = True) -> Message:
        """Return the config's fields for tensors and scheduling.

        With `implicit_state`, Triton carries the states between requests. Without it, the model
        must.
        """
        config: Message = {
            "max_batch_size": self.max_batch_size,
            "input": list(map(self._tensor, self.requested)),
            "output": list(map(self._tensor, self.returned)),
        }
        if self.states:
            carried = [spec for spec in self.inputs if spec.name in self.states]
            config["sequence_batching"] = {
                "max_sequence_idle_microseconds": _IDLE_MICROSECONDS,
                # The other strategy, "direct", would reserve a row of the batch for each open
                # stream.
                "oldest": {"max_candidate_sequences": _OPEN_STREAMS},
                "state": list(map(self._state, carried)) if implicit_state else [],
            }
        elif self.max_batch_size > 1:
            config["dynamic_batching"] = {}
        return config

    def _dims(self, spec: TensorSpec) -> list[int]:
        if spec.shape is None or 0 in spec.shape:
            found = "none" if spec.shape is None else shape_text(spec.shape)
            raise ValueError(f"Triton needs a shape with no zero for {spec.name!r}, got {found}")
        dims = [axis if isinstance(axis, int) else -1 for axis in spec.shape]
        return dims[1:] if self.max_batch_size else dims

    def _tensor(self, spec: TensorSpec) -> Message:
        dims = self._dims(spec)
        tensor = {"name": spec.name, "data_type": _type(spec), "dims": dims or [1]}
        return tensor | {"reshape": {}} if self.max_batch_size and not dims else tensor

    def _state(self, spec: TensorSpec) -> Message:
        if not (dims := self._dims(spec)):
            raise ValueError(
                f"Triton needs the state {spec.name!r} to have an axis beside any batch"
            )
        sizes = list(self.carried.shapes.get(spec.name, map(abs, dims)))[-len(dims) :]
        file = self.initial_files.get(spec.name)
        first = {
            "name": f"{'first' if file else 'zero'} {spec.name}",
            "data_type": _type(spec),
            "dims": sizes,
            **({"data_file": file} if file else {"zero_data": True}),
        }
        state = {
            "input_name": self.aliases.get(spec.name, spec.name),
            "output_name": self.states[spec.name],
            "data_type": _type(spec),
            "dims": dims,
            "initial_state": first,
        }
        return state | {"use_same_buffer_for_input_output": True} if self.shares_buffers else state


def _type(spec: TensorSpec) -> Symbol:
    if spec.dtype.name not in _TYPES:
        raise TypeError(f"{spec.name!r} is {spec.dtype}, which Triton lacks")
    return Symbol(f"TYPE_{_TYPES[spec.dtype.name]}")


def as_text(message: Message) -> str:
    """Return the message in protobuf's text format.

    Protobuf's own printer would need Triton's schema, and so a dependency on tritonclient.
    """
    return "".join(f"{line}\n" for line in _lines(message))


def _lines(message: Message) -> Iterator[str]:
    for key, value in message.items():
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, dict) for item in items):
            yield f"{key}: {_value(value)}"
            continue
        for item in items:
            yield f"{key} {{"
            yield from (f"  {line}" for line in _lines(item))
            yield "}"


def _value(value: Any) -> str:
    return value if isinstance(value, Symbol) else json.dumps(value, ensure_ascii=False)
