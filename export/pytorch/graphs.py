"""Making a graph of the model with one of PyTorch's tracers, and naming its ports and axes."""

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor

from trtrnn.export.graph.declarations import shape_of
from trtrnn.export.graph.editing import name_ports
from trtrnn.export.graph.example_sizes import record_example_sizes
from trtrnn.export.graph.rewriter import rewrite_model
from trtrnn.export.pytorch.assumptions import Assumptions
from trtrnn.export.pytorch.attributes import restoring_attributes
from trtrnn.export.pytorch.axis_names import name_axes, numbered
from trtrnn.export.pytorch.comprehensions import looping_once
from trtrnn.export.pytorch.free_axes import Axis, FreeAxis, axes_of, resizings
from trtrnn.export.pytorch.host_values import host_values
from trtrnn.export.pytorch.module_nodes import attach_bodies, registered_nodes
from trtrnn.export.pytorch.packing import padded_packing
from trtrnn.export.pytorch.source import Source
from trtrnn.export.pytorch.streaming.running import RunningForms
from trtrnn.export.pytorch.symbolic_builtins import symbolic_builtins
from trtrnn.export.pytorch.torchscript import trace_with_torchscript
from trtrnn.export.pytorch.tracing import trace
from trtrnn.export.pytorch.value_reads import find_value_reads


class Tracer(enum.StrEnum):
    EXPORT = "torch.export"
    STRICT = "strict torch.export"
    TORCHSCRIPT = "TorchScript"


class Traced(NamedTuple):
    model: ir.Model
    dynamic: list[FreeAxis]
    """The axes that the graph leaves free."""


class GraphMaker:
    """Traces one model any number of times."""

    def __init__(self, source: Source, *, standard: bool) -> None:
        self._source, self._standard = source, standard
        with source.converted():
            self._reads = find_value_reads(source.eager, source.tensors)
        self.assumptions = Assumptions(self._reads.answers)

    def make(
        self, tracer: Tracer, wanted: Sequence[FreeAxis], resized: Sequence[FreeAxis] = ()
    ) -> Traced:
        """Trace with these axes dynamic as far as the tracer can, or raise a ValueError.

        Those in `resized` are traced at another size than the example's.
        """
        # A tracer takes a size of 1 for a constant, so such an axis grows first.
        changing = [free for free in wanted if free.size == 1 or free in resized]
        grown = {free: free.other_size for free in changing if free.other_size}
        tensors = self._accepted_at(grown)
        axes = [free for free in wanted if free.size > 1 or free in grown]
        if tracer is Tracer.TORCHSCRIPT:
            model = self._with_torchscript(tensors, axes)
        elif tracer is Tracer.STRICT:
            model = self._with_export(tensors, axes, strict=True)
        else:
            model = self._with_stand_ins(tensors, axes)
        dynamic = [f for f in axes if all(isinstance(_size(model, a), str) for a in f.rates)]
        if frozen := grown.keys() - dynamic:
            return self.make(tracer, [free for free in wanted if free not in frozen])
        dynamic = _merged(model, dynamic)
        name_ports(model, self._source.input_names, self._source.output_names)
        name_axes(model, self._axis_names(dynamic))
        dynamic = _merged(model, dynamic)  # The user may have given several axes one name.
        _record_sizes(model, dynamic, self._source.tensors)
        return Traced(model, dynamic)

    def _accepted_at(self, sizes: dict[FreeAxis, int]) -> list[Tensor]:
        source = self._source
        if not sizes:
            return source.tensors
        with source.converted():
            for tensors in resizings(source.tensors, sizes):
                if source.eager.try_call(tensors):
                    return tensors
        raise ValueError(
            "cannot tell which of the example's axes of size 1 are time and batch. "
            "Give an example with a length and a batch above 1."
        )

    def _function(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(self._source.example.call(self._source.model, tensors).values())

    def _with_stand_ins(self, tensors: Sequence[Tensor], dynamic: Sequence[FreeAxis]) -> ir.Model:
        """Trace with stand-ins for Python's loops and builtins, and with fewer if that fails.

        The model may need a real list or number, even though that fixes an axis.
        """
        attempt = functools.partial(self._with_export, tensors, dynamic, strict=False)
        with self._source.loops.lifted(), symbolic_builtins(self._source.seen.code) as acted:
            if self._source.seen.packs:
                with looping_once() as looped:
                    result = _result_or_error(attempt)
            if not self._source.seen.packs or (looped and isinstance(result, ValueError)):
                result = _result_or_error(attempt)
        if isinstance(result, ir.Model):
            return result
        if acted:
            with contextlib.suppress(ValueError):
                return attempt()
        raise result

    def _with_export(
        self, tensors: Sequence[Tensor], dynamic: Sequence[FreeAxis], *, strict: bool
    ) -> ir.Model:
        source = self._source
        packing = padded_packing if source.seen.packs else contextlib.nullcontext
        # What a registered module does along time must be in the graph for a stream to follow it.
        inlines = self._standard or source.time
        nodes = contextlib.nullcontext(None) if inlines else registered_nodes(source.model)
        surroundings = functools.partial(self._surroundings, watch=True)
        with source.converted(), restoring_attributes(source.model), packing():
            with nodes as calls:
                axes = axes_of(dynamic)
                model = trace(
                    self._function, source.model, tensors, axes, surroundings, strict=strict
                )
            attach_bodies(model, calls or ())
        return model

    def _with_torchscript(self, tensors: Sequence[Tensor], dynamic: Sequence[FreeAxis]) -> ir.Model:
        owner = self._source.model
        model = trace_with_torchscript(self._function, owner, tensors, dynamic, self._surroundings)
        return model if self._standard else rewrite_model(model).model

    @contextlib.contextmanager
    def _surroundings(self, inputs: Sequence[Tensor], *, watch: bool = False) -> Iterator[None]:
        if watch and inputs:
            self.assumptions.watch(inputs)
        self._source.loops.start_trace()
        running = RunningForms if self._source.time else contextlib.nullcontext
        with restoring_attributes(self._source.model), host_values(self._reads), running():
            yield

    def _axis_names(self, dynamic: Sequence[FreeAxis]) -> dict[Axis, str]:
        """Return the names that the user gave, and time and batch for the axes that are so."""
        tensors = self._source.tensors
        names = {axis: name for axis, name in self._source.overrides.dynamic.items() if name}
        for free in dynamic:
            equal = [axis for axis in free.rates if axis.size_in(tensors) == free.size]
            name = next(filter(None, map(names.get, equal)), None)
            if name := name or (free.kind and numbered(free.kind, names.values())):
                names = dict.fromkeys(equal, name) | names
        return {axis: name for axis, name in names.items() if axis in axes_of(dynamic)}


def _result_or_error(attempt: Callable[[], ir.Model]) -> ir.Model | ValueError:
    try:
        return attempt()
    except ValueError as error:
        return error


def _size(model: ir.Model, axis: Axis) -> int | str:
    return shape_of(model.graph.inputs[axis.input])[axis.dim]


def _merged(model: ir.Model, dynamic: Sequence[FreeAxis]) -> list[FreeAxis]:
    """Join the axes that the graph declares equal, since it only runs with them so."""
    by_symbol: dict[int | str, FreeAxis] = {}
    for free in dynamic:
        symbol = _size(model, free.first)
        if earlier := by_symbol.get(symbol):
            rates = {**earlier.rates, **free.rates}
            free = dataclasses.replace(earlier if earlier.kind else free, rates=rates)
        by_symbol[symbol] = free
    return list(by_symbol.values())


def _record_sizes(model: ir.Model, dynamic: Sequence[FreeAxis], tensors: Sequence[Tensor]) -> None:
    """Record the example's sizes for the axes that are known to be neither time nor batch."""
    if any(free.kind for free in dynamic):
        others = axes_of([free for free in dynamic if not free.kind])
        record_example_sizes(model, {str(_size(model, a)): a.size_in(tensors) for a in others})
