"""Tracing the user's model into a graph, and computing the results that the graph must give."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.declarations import shape_of
from trtrnn.export.graph.editing import name_ports
from trtrnn.export.pytorch.axis_names import name_axes
from trtrnn.export.pytorch.axis_probing import Axis, growable_axes, lengthened, shortened
from trtrnn.export.pytorch.dynamic_shapes import read_overrides, report_fixed_axes
from trtrnn.export.pytorch.eager import EagerModel
from trtrnn.export.pytorch.example import Example, port_names, to_numpy, to_tensors
from trtrnn.export.pytorch.module_nodes import attach_bodies, registered_nodes
from trtrnn.export.pytorch.standard import stock_layers
from trtrnn.export.pytorch.tracing import trace
from trtrnn.export.runtime.sample_inputs import axis_sizes, other_sizes, perturbed, resized
from trtrnn.nn.conversion import conversions, copy_of


class Source:
    """The model to export, as a private copy on the CPU and in eval mode, with its example call."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        if isinstance(model, torch.jit.ScriptModule):
            raise TypeError(
                "model must be the Python module, got TorchScript, which hides its layers"
            )
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a dict, got {type(kwargs).__name__}")
        # `torch.compile` keeps the module that it wraps in `_orig_mod`.
        self._model = copy_of(getattr(model, "_orig_mod", model)).cpu().eval()
        positional = args if type(args) in (tuple, list) else (args,)
        self._example = Example(self._model, positional, kwargs or {})
        self._tensors = [tensor.detach().cpu() for tensor in self._example.tensors]
        self._eager = EagerModel(self._model, self._example)
        self._excluded_sizes: list[tuple[Axis, int]] = []

    @torch.no_grad()
    def graph(
        self, input_names: Any, output_names: Any, dynamic_shapes: Any, *, standard: bool
    ) -> ir.Model:
        """Trace the model with trtrnn's layers in place of PyTorch's, and name its ports and axes.

        The arguments are those of `to_onnx`.
        """
        model, example, eager = self._model, self._example, self._eager
        with _converted(model):
            short = shortened(eager.accepts, to_tensors(self._perturbed_example(), self._tensors))
            try:
                results = eager.call(short)
            except (RuntimeError, IndexError) as error:
                raise ValueError(f"the model refuses the example: {error}") from error
            eager.check_stateless(short)
            if not results:
                raise ValueError("the model must return a tensor, and it returned none")
            inputs, outputs = port_names(example.paths, input_names, list(results), output_names)
            overrides = read_overrides(dynamic_shapes, example, inputs)
            # The tracer takes a size of 1 for a constant, so such a time or batch grows to 3 first.
            growable = growable_axes(eager.accepts, short, overrides.fixed)
            tensors = lengthened(self._tensors, growable, by=2)

            def function(arguments: Sequence[Tensor]) -> list[Tensor]:
                return list(example.call(model, arguments).values())

            with (stock_layers if standard else registered_nodes)(model) as calls:
                traced = trace(function, model, tensors, overrides.fixed)
            attach_bodies(traced.model, calls or ())
            name_ports(traced.model, inputs, outputs)
            report_fixed_axes(traced, eager.accepts, tensors, overrides)
        name_axes(traced.model, dict(overrides.dynamic.items()))
        self._excluded_sizes = traced.excluded_sizes
        return traced.model

    @torch.no_grad()
    def checks(self, graph: ir.Graph) -> list[tuple[Arrays, Arrays]]:
        """Return pairs of inputs and expected outputs, with which to verify the traced graph.

        The inputs have other sizes than the example's, and the outputs come from the user's own
        layers.
        """
        shapes = {str(value.name): shape_of(value) for value in graph.inputs}
        example = dict(zip(shapes, self._perturbed_example(), strict=True))
        checks: list[tuple[Arrays, Arrays]] = []

        def add_first_accepted(candidates: Iterable[Arrays]) -> None:
            for inputs in candidates:
                results = self._reference(to_tensors(inputs.values(), like=self._tensors))
                if results is not None:
                    outputs = zip(graph.outputs, results, strict=True)
                    checks.append((inputs, {str(v.name): to_numpy(t) for v, t in outputs}))
                    return

        for candidates in other_sizes(example, shapes):
            add_first_accepted(candidates)
        if not checks and any(isinstance(n, str) for shape in shapes.values() for n in shape):
            warnings.warn(
                "the model refused the example at every other size that was tried, so the file "
                "was verified at the example's size only",
                stacklevel=3,
            )
        unchanged = dict(zip(shapes, map(to_numpy, self._tensors), strict=True))
        sizes = axis_sizes(example, shapes)
        # An axis of size 1 was traced at size 3, which may take another branch of the model.
        if not checks or 1 in sizes.values():
            add_first_accepted([unchanged])
        # If the model accepts a size that the tracer excluded, the graph may lack a branch for it.
        declared = list(shapes.values())
        for name, size in {(declared[a.input][a.dim], n) for a, n in self._excluded_sizes}:
            if isinstance(name, str):
                add_first_accepted([resized(example, shapes, sizes | {name: size})])
        return checks

    def _reference(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """Return the outputs that the graph must give, or None if the model refuses the inputs."""
        results = self._eager.try_call(tensors)
        # trtrnn's layers accept more than PyTorch's, such as a float32 state with 16-bit weights.
        if results is None:
            with warnings.catch_warnings(action="ignore"), _converted(self._model):
                results = self._eager.try_call(tensors)
        return None if results is None else list(results.values())

    def _perturbed_example(self) -> list[NDArray[Any]]:
        return [perturbed(to_numpy(tensor)) for tensor in self._tensors]


@contextlib.contextmanager
def _converted(model: nn.Module) -> Iterator[None]:
    """Give the model's recurrent layers trtrnn's classes until the block ends."""
    changes = [(module, type(module), ours) for module, ours in conversions(model).items()]
    for module, _, ours in changes:
        module.__class__ = ours
    try:
        yield
    finally:
        for module, theirs, _ in changes:
            module.__class__ = theirs
