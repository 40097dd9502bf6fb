"""A differentiable recurrence, made of three ops of the table.

The node serves inference. The training op also returns what the backward op needs. The names of
their ports connect them: an input of the backward op is an input or output of the training op, or
"d_" and an output's name for its gradient. Its outputs are "d_" and an input's name.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trtrnn.cell.pytorch.stand_ins import is_tracing
from trtrnn.native import core
from trtrnn.ops.dispatch import define, has_kernels, is_unobserved
from trtrnn.ops.launcher import Inputs, launch, launch_unchecked
from trtrnn.ops.onnx_nodes import emit_node, exporting_to_onnx
from trtrnn.ops.shape_rules import IntAttributes, checked_inputs

_Operator = Callable[..., Sequence[Tensor]]


class Recurrence:
    """Runs a cell on the kernels, as its reference or as an ONNX node, whichever a call needs.

    Inputs and attributes come in the table's order, with None for an absent input.

    Args:
        node, training, backward: the names of the three ops.
        reference: the node in plain PyTorch, called with its inputs and then its attributes.
        other_gradient: computes the gradient of an input for which the backward op has none. It
            is called with that input's name, a dict of the tensors and gradients known so far,
            and the attributes.
    """

    def __init__(
        self,
        *,
        node: str,
        training: str,
        backward: str,
        reference: Callable[..., Sequence[Tensor]],
        other_gradient: Callable[..., Tensor] | None = None,
    ) -> None:
        table = core().ops
        self._node, self._training, self._backward = table[node], table[training], table[backward]
        self._reference, self._other_gradient = reference, other_gradient
        self._input_count, self._output_count = len(self._node.inputs), len(self._node.outputs)
        self._infer: _Operator = define(self._node)
        self._train: _Operator = define(self._training)
        self._differentiate = define(self._backward)

        self._input_names = [port.name for port in self._node.inputs]
        self._output_names = [port.name for port in self._training.outputs]
        needed = {port.name for port in self._backward.inputs}
        needed.update(self._output_names[self._output_count :])
        self._saved_outputs = [name for name in self._output_names if name in needed]
        self._gradient_names = [f"d_{name}" for name in self._output_names]
        self._backward_inputs = [port.name for port in self._backward.inputs]
        self._backward_outputs = [port.name for port in self._backward.outputs]
        torch.library.register_autograd(self._train, self._gradients, setup_context=self._save)
        # This is the training op's autograd again, for the calls that skip the dispatcher.
        methods = {
            "forward": staticmethod(self._forward),
            "backward": staticmethod(self._gradients),
        }
        self._function: Any = type(node, (torch.autograd.Function,), methods)

    def __call__(self, caller: str, inputs: Inputs, attributes: IntAttributes) -> Sequence[Tensor]:
        """Check the inputs, and return the node's outputs. Errors begin with `caller`."""
        direct = is_unobserved(inputs)
        inputs = checked_inputs(caller, self._node, inputs, attributes, cache=direct)
        return self._run(inputs, attributes, direct)

    def check(self, caller: str, inputs: Inputs, attributes: IntAttributes) -> list[Any]:
        """Check and convert the inputs, for a caller that must change them before `run`."""
        cache = is_unobserved(inputs)
        return list(checked_inputs(caller, self._node, inputs, attributes, cache=cache))

    def run(self, inputs: Inputs, attributes: IntAttributes) -> Sequence[Tensor]:
        """Return the node's outputs for inputs that came from `check`."""
        return self._run(inputs, attributes, is_unobserved(inputs))

    def _run(self, inputs: Any, attributes: IntAttributes, direct: bool) -> Sequence[Tensor]:
        """Choose how to run the call. `direct` allows it to skip the dispatcher."""
        if not direct and exporting_to_onnx():
            return emit_node(self._node.name, inputs, attributes)
        # A step that `scan` is tracing may call a cell, whose equations then join its program.
        if not has_kernels(inputs) or (not direct and is_tracing()):
            return self._reference(*inputs, *attributes)
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
            train: _Operator = self._function.apply if direct else self._train
            return train(*inputs, *attributes)[: self._output_count]
        if direct:
            return launch_unchecked(self._node.name, inputs, attributes)
        return self._infer(*inputs, *attributes)

    def _forward(self, ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        count = self._input_count
        outputs = tuple(launch_unchecked(self._training.name, arguments[:count], arguments[count:]))
        self._save(ctx, arguments, outputs)
        return outputs

    def _save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        outputs = dict(zip(self._output_names, output, strict=True))
        ctx.save_for_backward(*inputs[: self._input_count], *map(outputs.get, self._saved_outputs))
        ctx.attributes = inputs[self._input_count :]
        ctx.mark_non_differentiable(*output[self._output_count :])
        ctx.set_materialize_grads(False)

    def _gradients(self, ctx: Any, *d_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        wanted = [
            name
            for name, need in zip(self._input_names, ctx.needs_input_grad, strict=False)
            if need
        ]
        known = dict(zip(self._input_names + self._saved_outputs, saved, strict=True))
        # Grad mode is on in a backward pass only if that pass is itself to be differentiated.
        method = self._reference_gradients if torch.is_grad_enabled() else self._native_gradients
        found = method(known, d_outputs, ctx.attributes, wanted)
        return *map(found.get, self._input_names), *(None for _ in ctx.attributes)

    def _native_gradients(
        self,
        known: dict[str, Any],
        d_outputs: Sequence[Tensor | None],
        attributes: Sequence[Any],
        wanted: list[str],
    ) -> dict[str, Tensor]:
        known.update(zip(self._gradient_names, d_outputs, strict=True))
        inputs = [known[name] for name in self._backward_inputs]
        if is_unobserved(inputs):
            results = launch(self._backward.name, inputs, tuple(attributes))
        else:
            results = self._differentiate(*inputs, *attributes)
        known.update(zip(self._backward_outputs, results, strict=True))
        for name in wanted:
            if f"d_{name}" in known:
                continue
            if self._other_gradient is None:
                raise RuntimeError(f"{self._node.name}: {name} has no gradient. Detach it.")
            known[f"d_{name}"] = self._other_gradient(name, known, *attributes)
        return {name: known[f"d_{name}"] for name in wanted}

    def _reference_gradients(
        self,
        known: dict[str, Any],
        d_outputs: Sequence[Tensor | None],
        attributes: Sequence[Any],
        wanted: list[str],
    ) -> dict[str, Tensor]:
        """Differentiate the reference, so that the gradients have gradients of their own."""
        # Through aliases, each input gets its own gradient even if another was computed from it.
        aliases = {n: t.view_as(t) for n in self._input_names if (t := known[n]) is not None}
        outputs = self._reference(*map(aliases.get, self._input_names), *attributes)
        used = [
            (y, d)
            for y, d in zip(outputs, d_outputs, strict=False)
            if d is not None and y.requires_grad
        ]
        if not used:
            return {}
        ys, ds = zip(*used, strict=True)
        results = torch.autograd.grad(
            ys, [aliases[name] for name in wanted], ds, create_graph=True, allow_unused=True
        )
        return dict(zip(wanted, results, strict=True))
