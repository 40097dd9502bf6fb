"""Finding where a model reads a tensor's values in Python, and which of those reads are harmless.

A graph cannot follow `if tensor:`. But many such tests only guard an error or a warning, and others
read nothing but the model's own buffers. Both kinds have one answer for all valid inputs, so a
tracer may be given that answer. To recognize them, we call the model again with a test's answer
reversed. The test is harmless if the model then raises on purpose, or computes the same.
"""

import dis
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from trtrnn.export.pytorch.attributes import stored_tensors
from trtrnn.export.pytorch.eager import EagerModel
from trtrnn.export.pytorch.observation import Operations
from trtrnn.export.pytorch.user_code import Site, current_site

TESTS = frozenset(["__bool__", "__contains__", "is_nonzero", "equal", "allclose"])
CONVERSIONS = frozenset(["__int__", "__float__", "__index__", "__array__", "tolist", "numpy"])

# A message may make these calls. `__get__` reads an attribute, such as the shape.
_DESCRIPTIONS = frozenset(["__get__", "size", "dim", "numel", "__len__", "__format__", "__repr__"])


class ValueReads(NamedTuple):
    answers: dict[Site, bool]
    """The answer of each harmless test."""
    unsafe: set[Site]
    """The other reads, whose results may differ from one input to the next."""


def find_value_reads(eager: EagerModel, tensors: Sequence[Tensor]) -> ValueReads:
    # With `item` left as a tensor, a test of its result can be seen. Some models then fail.
    for keep_items in (True, False):
        if eager.try_call(tensors, seen := _Reader(eager, keep_items)) is not None:
            break
    answers = {}
    for site, results in seen.tests.items():
        if len(results) == 1 and (
            site not in seen.variable or _is_only_a_check(eager, tensors, site, keep_items)
        ):
            answers[site] = results.pop()
    return ValueReads(answers, seen.variable - answers.keys())


def _is_only_a_check(
    eager: EagerModel, tensors: Sequence[Tensor], site: Site, keep_items: bool
) -> bool:
    histories = []
    for reverse in (site, None):
        recorder = _Recorder(eager, tensors, keep_items, reverse)
        try:
            with recorder.operations:
                results = eager.call(tensors, recorder)
        except Exception as error:
            return _was_raised_at(site, error)
        histories.append([*recorder.effects, recorder.origin(results)])
    return histories[0] == histories[1]


def _was_raised_at(site: Site, error: Exception) -> bool:
    """Return whether the error came from a `raise` or an `assert` beside the test.

    That is in the site's own function, or in PyTorch's code if the site calls that.
    """
    entry: Any = error.__traceback__
    inside = False
    while entry.tb_next:
        inside |= Site.of(entry.tb_frame.f_code, entry.tb_lasti) == site
        entry = entry.tb_next
    code = entry.tb_frame.f_code
    on_purpose = dis.opname[code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    return on_purpose and (inside or _contains(code, site))


def _contains(code: CodeType, site: Site) -> bool:
    return code.co_filename == site.file and site.span in code.co_positions()


def _tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Reader(TorchFunctionMode):
    """Notes each read of a tensor's values, and whether that tensor is a constant of the model."""

    def __init__(self, eager: EagerModel, keep_items: bool, reverse: Site | None = None) -> None:
        super().__init__()
        self._keep_items, self._reverse = keep_items, reverse
        self._constants = WeakIdKeyDictionary(dict.fromkeys(stored_tensors(eager.model)))
        self.tests: dict[Site, set[bool]] = {}
        self.variable: set[Site] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():
            return result
        name, operands = getattr(func, "__name__", ""), _tensors_in((args, kwargs))
        # A tensor that is made from no other may depend on a size, or be random.
        constant = bool(operands) and all(tensor in self._constants for tensor in operands)
        for tensor in _tensors_in(args[0] if name == "__setitem__" else result):
            if constant:
                self._constants[tensor] = None
            else:
                self._constants.pop(tensor, None)
        if name == "item" and self._keep_items and not constant:
            return args[0].reshape(())
        if (name in TESTS or name in CONVERSIONS or name == "item") and (site := current_site()):
            if not constant:
                self.variable.add(site)
            if name in TESTS:
                self.tests.setdefault(site, set()).add(result)
                return result != (site == self._reverse)
        return result


class _Recorder(_Reader):
    """Also records how each tensor was computed, so that two runs can be compared.

    What a run computes only for a message leaves no mark.
    """

    def __init__(
        self, eager: EagerModel, inputs: Sequence[Tensor], keep_items: bool, reverse: Site | None
    ) -> None:
        super().__init__(eager, keep_items, reverse)
        self.operations = Operations([])
        self.effects: list[int] = []
        """The calls that wrote to a tensor or let Python depend on its values, each as a hash."""
        known = (*inputs, *stored_tensors(eager.model))
        self._origins = WeakIdKeyDictionary({tensor: i for i, tensor in enumerate(known)})
        self._every_call = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        name, operands = getattr(func, "__name__", ""), _tensors_in((args, kwargs))
        call = self.origin((str(func), args, kwargs))

        def marks() -> list[int]:
            return [self.operations.selections, *(tensor._version for tensor in operands)]

        before = marks()
        result = super().__torch_function__(func, types, args, kwargs)
        results = _tensors_in(result)
        if marks() != before or (operands and not results and name not in _DESCRIPTIONS):
            self.effects.append(call)
        for i, tensor in enumerate(results):
            self._origins[tensor] = call, i
        self._every_call = hash((self._every_call, call))
        return result

    def origin(self, tree: Any) -> int:
        """Hash how the tree's tensors were made.

        No call is seen for one from TorchScript or an extension, so it may depend on any.
        """
        for tensor in _tensors_in(tree):
            if tensor not in self._origins:
                self._origins[tensor] = self._every_call, hash(repr(tensor))
        leaves = pytree.tree_leaves(tree)
        return hash(repr([self._origins[v] if isinstance(v, Tensor) else [v] for v in leaves]))
