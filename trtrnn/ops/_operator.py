"""One differentiable operator, made of a node, its training op and its backward op.

The table's names do the wiring. The backward op's inputs are inputs or outputs of the training op,
or "d_" + an output; its outputs are "d_" + an input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from trtrnn.native import core
from trtrnn.ops.launcher import LAUNCHERS, device_type, launch
from trtrnn.ops.registry import define, emit_node, exporting_to_onnx, is_unobserved


class Operator:
    def __init__(
        self,
        *,
        node: str,
        training: str,
        backward: str,
        reference: Callable[..., Sequence[Tensor]],
        other_gradient: Callable[..., Tensor] | None = None,
    ) -> None:
        """`reference` is plain PyTorch, with the node's inputs, attributes and outputs.

        `other_gradient(name, known, *attributes)` gives an input's gradient that the backward op
        does not, from the tensors and gradients known so far.
        """
        table = core().ops
        self._node, self._training, self._backward = table[node], table[training], table[backward]
        self._reference, self._other_gradient = reference, other_gradient
        self._input_count, self._output_count = len(self._node.inputs), len(self._node.outputs)
        self._infer, self._train = define(self._node), define(self._training)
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
        methods = {
            "forward": staticmethod(self._forward),
            "backward": staticmethod(self._gradients),
        }
        self._function: Any = type(node, (torch.autograd.Function,), methods)

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        if exporting_to_onnx():
            return emit_node(self._node, arguments)
        if not has_kernels(arguments[0]):
            return self._reference(*arguments)
        inputs, attributes = arguments[: self._input_count], arguments[self._input_count :]
        direct = is_unobserved(inputs)
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
            train = self._function.apply if direct else self._train
            outputs: Sequence[Tensor] = train(*arguments)
            return outputs[: self._output_count]
        return launch(self._node.name, inputs, attributes) if direct else self._infer(*arguments)

    def _forward(self, ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        count = self._input_count
        outputs = tuple(launch(self._training.name, arguments[:count], arguments[count:]))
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


def has_kernels(tensor: Tensor) -> bool:
    # The kernels have no forward-mode derivative, which PyTorch would take to be zero, and
    # torch.func refuses their registered backward pass.
    transformed = forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()
    return device_type(tensor) in LAUNCHERS and not transformed
