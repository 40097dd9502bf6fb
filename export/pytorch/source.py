"""From a model and its example to a graph, and to the results that the graph must give."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.editing import name_ports
from trtrnn.export.graph.ports import shape_of
from trtrnn.export.pytorch.axis_names import name_axes
from trtrnn.export.pytorch.axis_probing import Axis, Probe, as_array, as_tensors, longer
from trtrnn.export.pytorch.dynamic_shapes import read_overrides, report_frozen
from trtrnn.export.pytorch.example import Example, port_names
from trtrnn.export.pytorch.module_nodes import attach_bodies, registered_nodes
from trtrnn.export.pytorch.standard import stock_layers
from trtrnn.export.pytorch.tracing import trace
from trtrnn.export.runtime.sample_inputs import axis_sizes, other_sizes, resized, varied
from trtrnn.nn.conversion import conversions, copy_of


class Source:
    """A copy of the caller's model, on the CPU and in eval mode."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        if isinstance(model, torch.jit.ScriptModule):
            raise TypeError(
                "model must be the Python module, got TorchScript, which hides its layers"
            )
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a dict, got {type(kwargs).__name__}")
        # torch.compile wraps the module that it was given.
        self._model = copy_of(getattr(model, "_orig_mod", model)).cpu().eval()
        positional = args if type(args) in (tuple, list) else (args,)
        self._example = Example(self._model, positional, kwargs or {})
        self._tensors = [tensor.detach().cpu() for tensor in self._example.tensors]
        self._probe = Probe(self._model, self._example)
        self._edges: list[tuple[Axis, int]] = []

    @torch.no_grad()
    def graph(
        self, input_names: Any, output_names: Any, dynamic_shapes: Any, *, standard: bool
    ) -> ir.Model:
        model, example, probe = self._model, self._example, self._probe
        with _converted(model):
            short = probe.shortened(as_tensors(self._varied(), like=self._tensors))
            try:
                results = probe.call(short)
            except (RuntimeError, IndexError) as error:
                raise ValueError(f"the model refuses the example: {error}") from error
            probe.refuse_hidden_state(short)
            if not results:
                raise ValueError("the model must return a tensor, and it returned none")
            names = port_names(example.paths, input_names, list(results), output_names)
            overrides = read_overrides(dynamic_shapes, example, names[0])
            tensors = longer(self._tensors, probe.growing(short, overrides.fixed), 2)

            def function(inputs: Sequence[Tensor]) -> list[Tensor]:
                return list(example.call(model, inputs).values())

            with (stock_layers if standard else registered_nodes)(model) as calls:
                traced = trace(function, model, tensors, overrides.fixed)
            attach_bodies(traced.model, calls or ())
            name_ports(traced.model, *names)
            report_frozen(traced, probe, tensors, overrides)
        name_axes(traced.model, overrides.dynamic)
        self._edges = traced.edges
        return traced.model

    @torch.no_grad()
    def checks(self, graph: ir.Graph) -> list[tuple[Arrays, Arrays]]:
        """Inputs of other sizes than the example's, with the unconverted model's results."""
        shapes = {str(value.name): shape_of(value) for value in graph.inputs}
        example = dict(zip(shapes, self._varied(), strict=True))

        def first_accepted(candidates: Iterable[Arrays]) -> Iterator[tuple[Arrays, Arrays]]:
            for inputs in candidates:
                results = self._reference(as_tensors(inputs.values(), like=self._tensors))
                if results is not None:
                    outputs = zip(graph.outputs, results, strict=True)
                    yield inputs, {str(v.name): as_array(t) for v, t in outputs}
                    return

        found = [
            c for candidates in other_sizes(example, shapes) for c in first_accepted(candidates)
        ]
        if not found and any(isinstance(n, str) for shape in shapes.values() for n in shape):
            warnings.warn(
                "the model refused the example at every other size that was tried, so the file "
                "was verified at the example's size only",
                stacklevel=3,
            )
        unchanged = dict(zip(shapes, map(as_array, self._tensors), strict=True))
        sizes = axis_sizes(example, shapes)
        if not found or 1 in sizes.values():  # which was traced as 2
            found += first_accepted([unchanged])
        # A model that takes a size outside the traced range has a branch that the graph lacks.
        for axis, size in {(list(shapes.values())[i][a], n) for (i, a), n in self._edges}:
            if isinstance(axis, str):
                found += first_accepted([resized(example, shapes, sizes | {axis: size})])
        return found

    def _reference(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        results = self._probe.try_call(tensors)
        if results is None:  # ours take more, such as a float32 state beside 16-bit weights
            with warnings.catch_warnings(action="ignore"), _converted(self._model):
                results = self._probe.try_call(tensors)
        return None if results is None else list(results.values())

    def _varied(self) -> list[NDArray[Any]]:
        return [varied(as_array(tensor)) for tensor in self._tensors]


@contextlib.contextmanager
def _converted(model: nn.Module) -> Iterator[None]:
    changes = [(module, type(module), ours) for module, ours in conversions(model).items()]
    for module, _, ours in changes:
        module.__class__ = ours
    try:
        yield
    finally:
        for module, theirs, _ in changes:
            module.__class__ = theirs
