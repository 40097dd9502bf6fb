"""Running a step apart from its caller, on small CPU tensors in place of those it closes over."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from trtrnn.cell.errors import Refusal
from trtrnn.cell.program import Value, ancestors
from trtrnn.cell.pytorch.functions import Apply, intercepting_functions
from trtrnn.cell.pytorch.module_stack import restoring_module_stack
from trtrnn.cell.pytorch.recorder import READS_VALUES, Recorder, hide_from_dynamo
from trtrnn.cell.pytorch.signature import Signature
from trtrnn.cell.pytorch.user_code import current_line
from trtrnn.cell.pytorch.weights import storage_of, tensors_in

# Tracing undoes a step's assignments to its modules, so only one thread traces at a time.
_LOCK = threading.RLock()

# These may read a tensor's values with no operator that the recorder sees.
_READS_MEMORY = {
    *("item", "tolist", "numpy", "__array__", "__dlpack__"),
    *("__float__", "__int__", "__index__", "__bool__"),
}
_READS_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_MATMULS = {"matmul", "__matmul__", "mm"}


@contextlib.contextmanager
def isolated(*, training: bool, autocast: torch.dtype | None) -> Iterator[None]:
    """Within this block nothing that the caller has entered sees or changes an operator."""
    with _LOCK, restoring_module_stack(), contextlib.ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.callback(_push_mode, _pop_mode())
        while hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch.inference_mode(mode=False))
        stack.enter_context(torch.set_grad_enabled(training))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(torch.autocast("cpu", autocast, bool(autocast), cache_enabled=False))
        yield


def is_tracing() -> bool:
    """Return whether this thread is tracing a step."""
    return not torch.compiler.is_dynamo_compiling() and _active() is not None


def _active() -> "StandIns | None":
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode for mode in modes if isinstance(mode, StandIns)), None)


def fixed(size: Any) -> Any:
    """Return a symbolic size as the number that it stands for, without constraining it."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


class StandIns(TorchFunctionMode):
    """Replaces each tensor from outside the step, before autograd sees it.

    It also rewrites two kinds of products, whose gradients would otherwise be slow.
    """

    def __init__(self, recorder: Recorder, per_row: Collection[int], signature: Signature) -> None:
        super().__init__()
        self.originals: list[Tensor] = []
        self.stand_ins: list[Tensor] = []
        self.inputs: list[Value | fx.Node] = []
        """What each is to the program: a constant of each row, or an input of `Weights`."""
        self.states: set[Value] = set()
        self._recorder, self._per_row, self._training = recorder, per_row, signature.training
        self._batch_symbol = signature.batch_symbol
        self._by_id: dict[int, Tensor] = {}
        self._joined: dict[int, tuple[Tensor, int, Sequence[Tensor]]] = {}

    @property
    def shared_inputs(self) -> list[fx.Node]:
        return [each for each in self.inputs if isinstance(each, fx.Node)]

    def row_input(
        self, shape: Sequence[int], dtype: torch.dtype, grad: bool
    ) -> tuple[Tensor, Value]:
        """Return a new (batch, *shape) input of the program."""
        lowering = self._recorder.lowering
        tensor = self._recorder.keep(torch.ones(lowering.batch, *shape, dtype=dtype))
        return tensor.requires_grad_(grad and self._training), lowering.add_input(tensor)

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Enter this mode and the recorder. The arguments of `Function.apply` are replaced too."""

        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            if mode := _active():
                with torch._C.DisableTorchFunction():
                    args = mode._replaced(args)
            return Apply(function)(*args, **kwargs)

        with intercepting_functions(apply), self._recorder, self:
            yield

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = self._replaced((args, kwargs or {}))
        name, f = getattr(func, "__name__", ""), self._recorder.lowering
        lists = [x for x in args if not isinstance(x, Tensor)] if name in _READS_LISTS else ()
        read = tensors_in(args[0] if name in _READS_MEMORY else lists)
        if any(f.has_rows(tensor) or f.weights.is_computed(tensor) for tensor in read):
            self._refuse(name, READS_VALUES)
        if kwargs.get("out") is not None:
            self._refuse(name, "passes out=. Assign the result instead")
        if not kwargs and (rewritten := self._product(name, *args)) is not None:
            return rewritten
        result = func(*args, **kwargs)
        if name in ("cat", "concat", "concatenate", "hstack") and args:
            self._joined[id(result)] = result, result._version, list(args[0])
        return result

    def _refuse(self, name: object, cause: str) -> None:
        self._recorder.failure = str(name), current_line()
        raise Refusal(cause)

    def _replaced(self, tree: Any) -> Any:
        return pytree.tree_map(
            lambda x: self._stand_in(x) if isinstance(x, Tensor) else self._number(x), tree
        )

    def _number(self, x: Any) -> Any:
        """Replace a symbolic number. Converting one tells its tracer that the program fixes it."""
        if isinstance(x, torch.SymInt):
            size = x.node.expr.xreplace({self._batch_symbol: self._recorder.lowering.batch})
            return int(x if getattr(size, "free_symbols", None) else size)
        return float(x) if isinstance(x, torch.SymFloat) else x

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if tensor.layout is not torch.strided:
            self._refuse(tensor.layout, "uses a sparse tensor. Make it dense before the scan")
        if torch.nn.parameter.is_lazy(tensor):
            self._refuse(type(tensor).__name__, "has a lazy module. Call it once before the scan")
        if type(tensor) is Tensor and storage_of(tensor) in self._recorder.made:
            return tensor
        if id(tensor) not in self._by_id:
            with _disable_current_modes():
                self._by_id[id(tensor)] = made = self._new_stand_in(tensor)
            self.originals.append(tensor)
            self.stand_ins.append(made)
        return self._by_id[id(tensor)]

    def _new_stand_in(self, tensor: Tensor) -> Tensor:
        shape = [fixed(size) for size in tensor.shape]
        if id(tensor) in self._per_row:
            made, value = self.row_input(shape[1:], tensor.dtype, tensor.requires_grad)
            self._recorder.lowering.weights.freeze(made)
            self.inputs.append(value)
            return made
        # No value gets into the program, but an operator such as `cholesky` needs fitting ones.
        made = torch.ones(shape, dtype=tensor.dtype)
        if type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta:
            made.copy_(tensor.detach())
        self._recorder.keep(made)
        self.inputs.append(self._recorder.lowering.weights.add_input(made, "tensor"))
        return made.requires_grad_(tensor.requires_grad and self._training)

    def _product(self, name: str, *args: Any) -> Tensor | None:
        """Return the result of a call of `linear` or `matmul` that is better computed otherwise."""
        f = self._recorder.lowering
        if name not in _MATMULS and name != "linear":
            return None
        a, b, *bias = args
        if f.has_rows(a) == f.has_rows(b) or min(a.dim(), b.dim()) < 2:
            return None
        if name != "linear" and (b.dim() > 2 or (a.dim() > 2 and f.has_rows(b))):
            # matmul would expand the weights along the batch, and give each row its own gradient.
            return torch.einsum("...ij,...jk->...ik", a, b)
        weight = b.t() if name == "linear" else b
        if f.has_rows(b) or len(parts := self._by_dependence(a)) < 2 or a.shape[-1] != len(weight):
            return None
        # Of `cat([x, h]) @ W`, the part for x can then run before the loop.
        blocks = weight.split([part.shape[-1] for part in parts])
        terms = [*map(torch.matmul, parts, blocks), *(x for x in bias if x is not None)]
        total: Tensor = functools.reduce(torch.add, terms)
        return total.to(terms[0].dtype)

    def _by_dependence(self, x: Tensor) -> list[Tensor]:
        """Split a tensor that `cat` made on its last axis, into runs that read a state or none."""
        _, version, parts = self._joined.get(id(x), (x, -1, ()))
        if version != x._version or any(part.shape[:-1] != x.shape[:-1] for part in parts):
            return [x]
        runs = itertools.groupby((part.to(x.dtype) for part in parts), self._reads_a_state)
        return [torch.cat(list(run), -1) for _, run in runs]

    def _reads_a_state(self, tensor: Tensor) -> bool:
        f = self._recorder.lowering
        sources = f.owners(f.elements(tensor)) if f.has_rows(tensor) else []
        return not self.states.isdisjoint(ancestors(sources))


hide_from_dynamo(StandIns.__torch_function__)
