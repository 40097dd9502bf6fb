"""Watching one eager call of a model, to learn what sizes its recurrences see and what it costs."""

import sys
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from trtrnn.export.pytorch.host_vector import is_host_vector
from trtrnn.export.pytorch.user_code import running_code
from trtrnn.loops.recording import is_watching
from trtrnn.native import core

_LAYERS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_CELLS = {f"{layer}_cell" for layer in _LAYERS}
_SCAN = "cell_sequences"  # A scan runs as this op, which is no node.


class Extent(NamedTuple):
    """The sizes that one call of a recurrence saw."""

    time: int
    batch: int


class Observation(TorchFunctionMode):
    """Records what the model does while this is entered. It affects no other thread."""

    def __init__(self) -> None:
        super().__init__()
        self.recurrences: list[Extent] = []
        self.packs = self.scans = False
        self.converted: list[list[int]] = []
        """The lists and NumPy vectors that the model gave to `torch.tensor` or `as_tensor`."""
        self.code: set[CodeType] = set()
        """The user's functions that led to a call of PyTorch's."""
        self.operations = Operations(self.recurrences)

    def __enter__(self) -> Self:
        self._caller = sys._getframe(1)
        self.operations.__enter__()  # type: ignore[no-untyped-call]
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        del self._caller
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self.operations.__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():
            return result
        self.code.update(running_code(self._caller))
        name = getattr(func, "__name__", "")
        if is_watching():  # The first steps of a loop that is then lifted are no recurrences.
            return result
        if name in _LAYERS or name in _CELLS:
            self.recurrences.append(_torch_extent(name, args))
        elif name == "logcumsumexp" and result.dim():
            sizes = list(result.shape)
            time = sizes.pop(args[1] if len(args) > 1 else kwargs["dim"])
            self.recurrences.append(Extent(time, sizes[0] if sizes else 1))
        elif getattr(func, "namespace", "") == "trtrnn":
            self.recurrences += _node_extent(func, args)
            self.scans |= func.overloadpacket.__name__ == _SCAN
        elif name == "_pack_padded_sequence":
            self.packs = True
        elif name in ("tensor", "as_tensor") and args and is_host_vector(args[0]):
            self.converted.append(list(args[0]))
        return result


class Operations(TorchDispatchMode):
    """Counts operations, and notes the bytes of the largest tensor that one returns.

    With such a mode active, trtrnn's kernels are called through the dispatcher, and can be seen.
    """

    supports_higher_order_operators = True

    def __init__(self, recurrences: list[Extent]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recurrences = recurrences
        self.count = self.largest = 0
        self.selections = 0
        """The number of operations whose result has a shape that depends on values."""
        self.has_cond = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # `torch.cond` compiles its branches even in an eager call.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.count += 1
        self.selections += torch.Tag.dynamic_output_shape in getattr(func, "tags", ())
        self.has_cond |= func is torch.ops.higher_order.cond
        # These come here whole only from TorchScript, as `EagerModel` calls it.
        if (name := func.__name__.partition(".")[0]) in _LAYERS or name in _CELLS:
            self._recurrences.append(_torch_extent(name, args))
        if not getattr(func, "is_view", False):
            tensors = (leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor))
            self.largest = max([self.largest, *(t.numel() * t.element_size() for t in tensors)])
        return result


def _torch_extent(name: str, args: Sequence[Any]) -> Extent:
    """Read the arguments of `torch.lstm` and its kin: a frame, packed data or a padded batch."""
    if name in _CELLS:
        return Extent(1, len(args[0]))
    if isinstance(args[1], Tensor) and not args[1].is_floating_point():
        return Extent(len(args[1]), int(args[1][0]))
    first, second, _ = args[0].shape
    return Extent(second, first) if args[-1] else Extent(first, second)


def _node_extent(func: Any, args: Sequence[Any]) -> list[Extent]:
    name = func.overloadpacket.__name__
    if name == _SCAN:
        return [Extent(*args[0].shape[:2])]
    op = core().nodes.get(name.title().replace("_", ""))
    if op is None:
        return []
    attributes = tuple(tuple(a) if isinstance(a, list) else a for a in args[len(op.inputs) :])
    names = (axis.name for axis in op.rules(attributes)[0][0].axes)
    sizes = dict(zip(names, args[0].shape, strict=False))
    return [Extent(sizes["time"], sizes["batch"])] if "time" in sizes else []
