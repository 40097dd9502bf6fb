"""Comparing two models on one example, in their outputs and their gradients."""

import contextlib
import dataclasses
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

Outcome = dict[str, Tensor]

# These are the largest differences allowed, as fractions of a tensor's largest value.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 2e-3, 1e-1
# A gradient this far below the largest of all may be nothing but rounding, as before a batch norm.
_NOISE = 1e-3
# A difference may be this many times the one that rounding errors cause in the original.
_CHAOS = 30
_GRADIENT = "the gradient of "


def positional(args: Any) -> Sequence[Any]:
    """Return the arguments that `args` stands for: it is a tuple or a list of them, or just one."""
    return args if type(args) in (tuple, list) else (args,)


def outcome_of(model: nn.Module, args: Sequence[Any], training: bool, gradients: bool) -> Outcome:
    """Call a model with copies of the arguments, and leave the random generators as they were."""

    def copied(tensor: Tensor) -> Tensor:
        return tensor.detach().clone().requires_grad_(tensor.is_floating_point())

    inputs = pytree.tree_map_only(Tensor, copied, args)
    with _same_random_numbers(), _mode(model, training):
        outputs = _tensors(model(*pytree.tree_map_only(Tensor, torch.clone, inputs)))
    found = {f"output {i}": y.detach() for i, y in enumerate(outputs)}
    sources = {f"input {i}": x for i, x in enumerate(_tensors(inputs))}
    sources.update(model.named_parameters())
    sources = {name: x for name, x in sources.items() if x.requires_grad}
    if gradients and sources and (ends := [y for y in outputs if y.requires_grad]):
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(y.shape, generator=generator).to(y) for y in ends]
        # Code that is meant for inference alone may overwrite what a backward pass needs.
        with contextlib.suppress(RuntimeError):
            results = torch.autograd.grad(ends, [*sources.values()], seeds, materialize_grads=True)
            found |= {_GRADIENT + name: d for name, d in zip(sources, results, strict=True)}
    return found


def with_errors(tensor: Tensor, size: float, generator: torch.Generator) -> Tensor:
    """Return a tensor with random relative errors of this size. Whole numbers stay as they are."""
    if not tensor.is_floating_point() or tensor.equal(tensor.round()):
        return tensor
    wide = torch.promote_types(tensor.dtype, torch.float32)
    noise = torch.randn(tensor.shape, generator=generator).to(tensor.device, wide)
    return (tensor.detach() * (1 + size * noise)).to(tensor.dtype)


def shaken(model: nn.Module, args: Sequence[Any]) -> Any:
    """Give a model's weights a few rounding errors, and return the arguments with some too."""
    generator = torch.Generator().manual_seed(0)

    def shake(tensor: Tensor) -> Tensor:
        size = 2 * torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
        return with_errors(tensor, size, generator)

    for weight in model.parameters():
        weight.data = shake(weight.data)
    return pytree.tree_map_only(Tensor, shake, args)


def difference(found: Outcome, expected: Outcome, rounded: Callable[[], Outcome]) -> str | None:
    """Say which tensor differs by more than rounding, if any does.

    `rounded` gives the expected outcome after `shaken`, since some recurrences are chaotic.
    """
    if missing := expected.keys() - found.keys():
        return f"{min(missing)} fail"
    gradients = [d for name, d in expected.items() if name.startswith(_GRADIENT)]
    floor = _NOISE * max(map(_largest, gradients), default=0)
    is_narrow = any(x.is_floating_point() and x.element_size() < 4 for x in expected.values())
    is_narrow |= torch._C._is_any_autocast_enabled()
    for name, wanted in expected.items():
        if (found[name].shape, found[name].dtype) != (wanted.shape, wanted.dtype):
            return f"the shape or the type of {name} differ"
        scale = max(_largest(wanted), floor if name.startswith(_GRADIENT) else 0) or 1
        error = _distance(found[name], wanted) / scale
        if error > (_TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE):
            own = _distance(rounded()[name], wanted) / scale
            if min(error, 1) > _CHAOS * own:
                return f"{name} differ by {error:.1g} of its largest value"
    return None


def _distance(tensor: Tensor, reference: Tensor) -> float:
    a, b = (x.to_dense().to(torch.cdouble) for x in (tensor, reference))
    gaps = (a - b).abs().nan_to_num(math.inf, math.inf)[b.isfinite()]
    return float(gaps.max()) if gaps.numel() else 0.0


def _largest(tensor: Tensor) -> float:
    sizes = tensor.to_dense().to(torch.cdouble).abs().nan_to_num(0, 0)
    return float(sizes.max()) if sizes.numel() else 0.0


def _tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = list(tree.values())
    elif dataclasses.is_dataclass(tree):
        tree = [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    elif isinstance(tree, torch.distributions.Distribution):
        tree = list(vars(tree).values())
    return [x for item in tree for x in _tensors(item)] if isinstance(tree, list | tuple) else []


@contextlib.contextmanager
def _mode(model: nn.Module, training: bool) -> Iterator[None]:
    """The model's own mode is left as it is, since some of its parts may be frozen."""
    modes = {module: module.training for module in model.modules()}
    if model.training != training:
        model.train(training)
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def _same_random_numbers() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
