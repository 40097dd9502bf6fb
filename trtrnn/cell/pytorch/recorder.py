"""The dispatch mode that sees each operator of a step, and lowers it or refuses it."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from trtrnn.cell.builder import Elements
from trtrnn.cell.errors import MixesRows, Refusal
from trtrnn.cell.pytorch import rules
from trtrnn.cell.pytorch.decompositions import DECOMPOSITIONS
from trtrnn.cell.pytorch.lowering import Lowering
from trtrnn.cell.pytorch.user_code import current_line
from trtrnn.cell.pytorch.weights import storage_of, tensors_in
from trtrnn.cell.values import check_width

aten = torch.ops.aten

# These read only the shape and the type of their tensor.
_FACTORIES = {
    *(f"{kind}_like" for kind in ("zeros", "ones", "full", "empty")),
    *(f"new_{kind}" for kind in ("zeros", "ones", "full", "empty", "empty_strided")),
}
_VIEWS_BY_ANOTHER_NAME = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}

_COMPLEX = "computes with complex tensors. Keep the real and the imaginary parts apart"
_BYPASSES = "passes weights to TorchScript or to C++. Call the Python function or module instead"
READS_VALUES = (
    "branches on a tensor's values, or needs them in Python or for a shape. Use torch.where, and "
    "keep numbers as tensors"
)


class Recorder(TorchDispatchMode):
    """Runs a step's operators on small CPU tensors, and builds its program meanwhile."""

    def __init__(self, lowering: Lowering) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lowering = lowering
        self.made: dict[int, Tensor] = {}
        """A tensor for each storage of this trace. Keeping them keeps their addresses distinct."""
        self.failure: tuple[str, str] | None = None
        """The operator and the user's line of the last refusal."""
        self.count = 0
        """How many operators of the step have been accepted."""
        self._lines: dict[int, str] = {}
        self._deferred: tuple[Refusal, tuple[str, str]] | None = None
        self._depth = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._depth == 0 and not self.lowering.is_backward:
            self._lines.setdefault(torch._C._autograd._get_sequence_nr() - 1, current_line())
        self._depth += 1
        try:
            with torch._C.DisableTorchFunction():
                result = self.keep(self._run(func, args, dict(kwargs or {})))
            self.count += not self._deferred
            return result
        except Refusal as refusal:
            self.failure = str(func.overloadpacket), self._line()
            if not isinstance(refusal, MixesRows) or self._depth > 1 or self.lowering.is_backward:
                self.raise_deferred()
                raise
            # In `if h.sum() > 0` the branch is the real cause, so the step may go on to show it.
            self._deferred = self._deferred or (refusal, self.failure)
            with torch._C.DisableTorchFunction():
                result = self.keep(func(*args, **kwargs or {}))
            for tensor in tensors_in(result):
                self.lowering.weights.add_input(tensor, "mixed", writable=True)
            return result
        finally:
            self._depth -= 1

    def raise_deferred(self) -> None:
        """Raise the first refusal that let the step go on, if there was one."""
        if self._deferred:
            refusal, self.failure = self._deferred
            raise refusal

    def keep(self, result: Any) -> Any:
        for tensor in tensors_in(result):
            self.made.setdefault(storage_of(tensor), tensor)
        return result

    def _line(self) -> str:
        """Return the user's line, which for PyTorch's own gradients is that of the operator."""
        node = torch._C._current_autograd_node()
        if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
            return current_line()
        return self._lines.get(node._sequence_nr()) or current_line()

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        f, name, tensors = self.lowering, func.overloadpacket.__name__, [*tensors_in(args, kwargs)]
        # A tensor that got here with no stand-in would become a literal. TorchScript would turn a
        # refusal into an error of its own, so this one waits.
        if name != "lift_fresh" and not all(storage_of(t) in self.made for t in tensors):
            place = str(func.overloadpacket), self._line()
            self._deferred = self._deferred or (Refusal(_BYPASSES), place)
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
            raise Refusal(
                "draws random numbers. Draw them before the scan, and pass them in xs, or close "
                "over a mask that is the same at every step"
            )
        if name in _FACTORIES or name.startswith("empty"):
            made = func(*args, **kwargs)
            return made.zero_() if "empty" in name else made
        has_rows = any(map(f.has_rows, tensors))
        if _reads_values(func, name) and (has_rows or any(map(f.weights.is_computed, tensors))):
            raise Refusal(READS_VALUES)
        changes_view = torch.Tag.inplace_view in func.tags
        writes = name.endswith("_") and not (changes_view or func._can_decompose())
        if not has_rows:
            if writes:
                f.weights.check_writable(args[0])
            return f.weights.call(func, *args, **kwargs)
        if any(tensor.is_complex() for tensor in tensors) or "complex" in name:
            raise Refusal(_COMPLEX)
        if changes_view or name in _VIEWS_BY_ANOTHER_NAME or _is_view(func):
            return func(*args, **kwargs)
        if writes:
            return self._write_in_place(func, name, args, kwargs)
        return self._lower(func, name, args, kwargs)

    def _lower(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        f = self.lowering
        if all(tensor.dtype is torch.bool for tensor in tensors_in(args)):
            name = rules.ON_BOOLEANS.get(name, name)
        if name in rules.SELECTIONS:
            rules.check_indices(f, args[1:])
        if name not in rules.LOWERED:
            return self._decompose(func, name, args, kwargs)
        # The limit is checked first, since running the operator could exhaust the memory.
        shapes = [t.shape for t in tensors_in(args) if name in rules.ELEMENTWISE or f.has_rows(t)]
        size = _broadcast_size(shapes) if name in rules.ELEMENTWISE else max(map(math.prod, shapes))
        check_width(size // f.batch)
        result = func(*args, **kwargs)
        if result.is_complex():
            raise Refusal(_COMPLEX)
        if result.numel() == 0:
            return result
        elements: Elements | None
        if name in rules.ELEMENTWISE:
            elements = rules.ELEMENTWISE[name](f, *args, **kwargs)
        elif name in rules.REDUCTIONS:
            elements = rules.REDUCTIONS[name](f, result, *args, **kwargs)
        else:
            elements = rules.moved(f, func, name, args, kwargs)
        if elements is not None:
            f.write(result, elements)
        return result

    def _decompose(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_composite = func._can_decompose()
        rule = func.decompose if is_composite else None
        if func.namespace == "aten" and not is_composite:
            rule = DECOMPOSITIONS.get(name) or decomposition_table.get(func)
        if rule is None:
            raise Refusal(
                "uses an operator that programs lack. If it reads no state, apply it to the whole "
                "sequence before the scan"
            )
        with self:
            result = rule(*args, **kwargs)
            # An operator that is no view must return memory of its own.
            if not is_composite and any(result is argument for argument in args):
                return result.clone()
        return result

    def _write_in_place(
        self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        f, target = self.lowering, args[0]
        if (functional := _functional_form(func, name)) is None:
            raise Refusal("uses an operator that programs lack")
        f.give_rows_to(target)
        result = self.keep(self._run(functional, args, kwargs))
        f.write(target, rules.converted(f, result, target.dtype))
        return target


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep a step that calls compiled code from compiling a mode's handler, and all it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


hide_from_dynamo(Recorder.__torch_dispatch__)


def _broadcast_size(shapes: Sequence[torch.Size]) -> int:
    return math.prod(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))


def _reads_values(func: Any, name: str) -> bool:
    is_dynamic = torch.Tag.dynamic_output_shape in func.tags and name != "index"
    return is_dynamic or torch.Tag.data_dependent_output in func.tags


def _is_view(func: Any) -> bool:
    # A composite such as `reshape` or `to` is marked as a view, but may copy.
    return bool(func.is_view) and func is not aten.view.dtype and not func._can_decompose()


@functools.cache
def _functional_form(func: Any, name: str) -> Any:
    """Return the overload that takes the same arguments as an operator that writes in place."""
    packet = getattr(aten, name.removesuffix("_"), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return next((each for each in overloads if _types_of(each) == _types_of(func)), None)


def _types_of(func: Any) -> list[str]:
    return [str(argument.type) for argument in func._schema.arguments]
