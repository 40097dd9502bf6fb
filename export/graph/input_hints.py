"""All that is known about the inputs that a model expects, for making up ones that it accepts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtrnn.export.base.specs import TensorSpec
from trtrnn.export.graph.data_flow import DataFlow
from trtrnn.export.graph.declarations import input_specs
from trtrnn.export.graph.derived_axes import derived_sizes
from trtrnn.export.graph.example_sizes import example_sizes
from trtrnn.export.graph.input_axes import (
    Axes,
    Size,
    find_axes,
    guess_axes,
    with_named_axes,
    with_traced_axes,
)
from trtrnn.export.graph.input_values import Use, find_cases, find_critical_sizes, find_uses
from trtrnn.export.graph.size_multiples import find_divisible_sizes
from trtrnn.export.graph.stream_record import StreamRecord, read_stream_record
from trtrnn.export.graph.structure import read_structure


@dataclass(frozen=True)
class InputHints:
    """A model's inputs, and what its graph shows about them."""

    specs: Sequence[TensorSpec]
    """The inputs, in which every dynamic axis has a name."""
    axes: Axes
    uses: Mapping[str, Sequence[Use]] = field(default_factory=dict)
    """For each input of lengths or ids, the places that bound its values."""
    cases: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """For each input that decides something, the values that lead each way."""
    critical_sizes: Sequence[int] = ()
    """The sizes at which some branch may go another way."""

    def holds_lengths(self, name: str) -> bool:
        return any(use.is_length for use in self.uses.get(name, ()))

    def renamed(self, names: Mapping[str, str]) -> "InputHints":
        """Return these hints with other names for the inputs that `names` lists."""
        return replace(
            self,
            specs=[spec._replace(name=names.get(spec.name, spec.name)) for spec in self.specs],
            uses={names.get(name, name): uses for name, uses in self.uses.items()},
            cases={names.get(name, name): cases for name, cases in self.cases.items()},
        )

    def joined(self, other: "InputHints") -> "InputHints":
        """Add what a second model shows about the same inputs. The bounds in this one prevail."""
        shapes = {spec.name: spec.shape or () for spec in self.specs}
        axes: dict[Size, Size] = {
            theirs: ours
            for spec in other.specs
            for theirs, ours in zip(spec.shape or (), shapes.get(spec.name, ()), strict=False)
            if isinstance(theirs, str)
        }
        uses = {
            name: [use._replace(size=axes.get(use.size, use.size)) for use in found]
            for name, found in other.uses.items()
        }
        cases = {
            name: list(dict.fromkeys([*self.cases.get(name, ()), *other.cases.get(name, ())]))
            for name in shapes
        }
        sizes = sorted({*self.critical_sizes, *other.critical_sizes})
        # If only one of the models needs whole frames, a comparison must show it.
        shared = self.axes._replace(frame=math.gcd(self.axes.frame, other.axes.frame))
        return replace(
            self, axes=shared, uses={**uses, **self.uses}, cases=cases, critical_sizes=sizes
        )


def read_hints(path: Path) -> InputHints:
    """Return what the data flow of an ONNX file shows about its inputs."""
    model = read_structure(path)
    specs = input_specs(model)
    try:
        recorded = example_sizes(model)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    record = read_stream_record(model.metadata_props)
    flow = DataFlow(with_traced_axes(model))
    # Lengths are bounded by a time axis, and show in turn that their own axis is the batch.
    time = find_axes(flow, specs, recorded).time
    lengths = [v for v in flow.inputs if any(use.is_length for use in find_uses(flow, v, time))]
    axes = find_axes(flow, specs, recorded, lengths)
    if record:
        axes = _as_recorded(axes, specs, record)
    uses = {str(value.name): find_uses(flow, value, axes.time) for value in flow.inputs}
    cases = {str(value.name): find_cases(flow, value) for value in flow.inputs}
    return InputHints(
        list(map(with_named_axes, specs)),
        axes,
        {name: found for name, found in uses.items() if found},
        {name: found for name, found in cases.items() if found},
        sorted({*find_critical_sizes(flow), *find_divisible_sizes(flow)}),
    )


def _as_recorded(axes: Axes, specs: Sequence[TensorSpec], record: StreamRecord) -> Axes:
    """Correct the axes by a streaming file's record, whose chunks must be whole frames."""
    shapes = {spec.name: dict(enumerate(with_named_axes(spec).shape or ())) for spec in specs}
    time, batch = (
        {n: a for n, i in places.items() if isinstance(a := shapes.get(n, {}).get(i), str)}
        for places in (record.time_axes, record.batch_axes)
    )
    known = {*time.values(), *batch.values()}
    derived = derived_sizes(known, dict.fromkeys(known, 1))
    multiples = (max(record.multiples.get(n, 1), 1) for n, a in time.items() if a not in derived)
    return axes._replace(
        time=tuple(dict.fromkeys([*time.values(), *(a for a in axes.time if a not in known)])),
        batch=tuple(dict.fromkeys([*batch.values(), *(a for a in axes.batch if a not in known)])),
        frame=math.lcm(axes.frame, *multiples),
    )


def guess_hints(specs: Sequence[TensorSpec]) -> InputHints:
    """Return what the names of the axes suggest, for a model whose graph cannot be read."""
    return InputHints(list(map(with_named_axes, specs)), guess_axes(specs))
