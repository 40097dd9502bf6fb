"""Making arguments and results of the state that a model keeps in its attributes and buffers."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from trtrnn.export.pytorch.attributes import FAR, are_equal, restoring_attributes, written_by
from trtrnn.export.pytorch.eager import EagerModel
from trtrnn.export.pytorch.example import Example, TreePath, tensors_by_path, to_numpy, with_tensors
from trtrnn.export.pytorch.streaming.influence import Influence
from trtrnn.export.runtime.comparison import TOLERANCE, error_of
from trtrnn.ops.tracers import is_traced

# A state may grow for this many calls, as a cache does until it is full.
_MOST_CALLS = 64


class KeptState(Example):
    """An example whose last tensors go into the model's attributes, and come back as results.

    `trees` has the first value of each such attribute, by its dotted name.
    """

    def __init__(self, example: Example, trees: dict[str, Any]) -> None:
        vars(self).update(vars(example))
        self._trees, self._first = trees, len(example.tensors)
        states = _by_path("state", trees)
        self.paths = [*example.paths, *states]
        self.tensors = [*example.tensors, *states.values()]

    def call(self, model: nn.Module, tensors: Sequence[Tensor]) -> dict[TreePath, Tensor]:
        given = tensors[self._first :]
        for name, tree in with_tensors(self._trees, given).items():
            _store(model, name, tree)
        is_eager = not is_traced() and not torch._C._is_tracing()
        with contextlib.nullcontext() if is_eager else _DataAssignments():
            results = super().call(model, tensors[: self._first])
        after = {name: _with_numbers_as_tensors(_stored(model, name)) for name in self._trees}
        states = _by_path("next_state", after)
        # A model may start afresh when its batch changes. This shows that the state has the batch.
        if is_eager and [t.shape for t in states.values()] != [t.shape for t in given]:
            raise ValueError(f"a call changes the shapes of {list(self._trees)}")
        return results | states


class _DataAssignments(TorchFunctionMode):
    """Turns `state.data = value`, which a tracer would not see, into `state.copy_(value)`."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func == Tensor.data.__set__ and not isinstance(args[0], nn.Parameter):  # type: ignore[attr-defined]
            args[0].copy_(args[1])
            return None
        return func(*args, **(kwargs or {}))


def with_kept_state(
    eager: EagerModel, original: nn.Module, tensors: Sequence[Tensor], others: Sequence[Tensor]
) -> Example:
    """Return the model's example, with its state if it keeps any. `others` is another input.

    The first values are those in `original`, since calls of its copy have written into the copy's.
    """
    model = eager.model

    def call(inputs: Sequence[Tensor] = tensors) -> list[Tensor]:
        return [result.clone() for result in eager.call_and_keep(inputs).values()]

    if not (written := written_by(model, call)):
        return eager.example
    start = {name: _copied(_stored(original, name)) for name in written}
    with restoring_attributes(model):
        _restore(model, start)
        (first := Influence()).label(inputs := [t.clone() for t in tensors], ["input"])
        with first:
            expected = call(inputs)
        changing = {name for name in written if first.labels(_tensors(_stored(model, name)))}
        after = _settled(model, written, call)
        changing.update(written_by(model, lambda: call(others)))
        names = _states_among(model, {n: after[n] for n in written if n in changing}, call)
        flags = {name: _stored(model, name) for name in written}
    if not names:
        return eager.example
    for name, flag in flags.items():
        # A flag or a size may say that the state has been made, as it now always is.
        if name not in names and not tensors_by_path(flag):
            _store(model, name, flag)
    example = KeptState(eager.example, {n: _first_value(start[n], after[n]) for n in names})
    results = eager.with_example(example).try_call([*tensors, *example.tensors[len(tensors) :]])
    pairs = zip((results or {}).values(), expected, strict=False)
    if not results or any(error_of(*map(to_numpy, pair)) > TOLERANCE for pair in pairs):
        raise ValueError(
            f"the model cannot stream: its first call gives other results if {names} hold "
            "tensors, with zeros for None. Set each to its first value before the export."
        )
    return example


def _settled(model: nn.Module, names: Sequence[str], call: Callable[[], object]) -> dict[str, Any]:
    """Call the model until what it stores keeps its shapes, or for long enough. Return that."""
    for _ in range(_MOST_CALLS):
        before = {name: _copied(_stored(model, name)) for name in names}
        call()
        if all(_shapes(tree) == _shapes(_stored(model, name)) for name, tree in before.items()):
            break
    return before


def _states_among(
    model: nn.Module, stored: dict[str, Any], call: Callable[[], list[Tensor]]
) -> list[str]:
    """Return those of these attributes that later results depend on, which leaves out a log."""
    _restore(model, stored)
    influence = Influence()
    for name in stored:
        influence.label(_tensors(_stored(model, name)), [name])
    with influence:
        results = call()
    now = {name: _stored(model, name) for name in stored}
    states = influence.labels(results) | influence.on_python
    states.update(name for name in stored if _reads_numbers(model, stored, name, call))
    while more := influence.labels(_tensors([now[name] for name in states])) - states:
        states |= more
    for name in states:
        if _shapes(stored[name]) != _shapes(now[name]):
            raise ValueError(
                f"the model cannot stream: what it keeps in {name!r} grows with each call. Keep "
                "a fixed number of steps there."
            )
    return [name for name in stored if name in states]


def _reads_numbers(
    model: nn.Module, stored: dict[str, Any], name: str, call: Callable[[], list[Tensor]]
) -> bool:
    """Return whether the results change with the Python numbers in an attribute."""
    if not any(type(leaf) in (int, float) for leaf in pytree.tree_leaves(stored[name])):
        return False

    def results(shift: int) -> list[Tensor]:
        tree = pytree.tree_map(lambda v: v + shift if type(v) in (int, float) else v, stored[name])
        _restore(model, stored | {name: tree})
        with torch.random.fork_rng(devices=[]):
            return call()

    try:
        return not all(are_equal(results(0), results(shift)) for shift in (1, FAR))
    except Exception:  # Only those numbers differ from a call that passed.
        return True


def _first_value(start: Any, later: Any) -> Any:
    """Return a state's value before any call, in the shapes that calls give it.

    The model starts afresh from a value of another shape, if it takes one at all.
    """
    given = tensors_by_path(_with_numbers_as_tensors(start))
    later, firsts = _with_numbers_as_tensors(later), []
    for path, like in tensors_by_path(later).items():
        firsts.append(torch.zeros_like(like))
        with contextlib.suppress(KeyError, RuntimeError):
            firsts[-1].copy_(given[path])
    return with_tensors(later, firsts)


def _by_path(prefix: str, trees: dict[str, Any]) -> dict[TreePath, Tensor]:
    # No argument has a dot in its name.
    return tensors_by_path({f"{prefix}.{name}": tree for name, tree in trees.items()})


def _table(model: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    path, _, key = name.rpartition(".")
    owner = functools.reduce(getattr, filter(None, path.split(".")), model)
    tables = (vars(owner).get(table, {}) for table in ("_buffers", "_parameters"))
    return next((table for table in tables if key in table), vars(owner)), key


def _stored(model: nn.Module, name: str) -> Any:
    table, key = _table(model, name)
    return table.get(key)


def _store(model: nn.Module, name: str, tree: Any) -> None:
    table, key = _table(model, name)
    table[key] = tree


def _copied(tree: Any) -> Any:
    return with_tensors(tree, [t.detach().cpu().clone() for t in _tensors(tree)])


def _restore(model: nn.Module, trees: dict[str, Any]) -> None:
    """Store copies, since the model may write into them. None stands for a missing one too."""
    for name, tree in trees.items():
        if tree is not None or _stored(model, name) is not None:
            _store(model, name, _copied(tree))


def _with_numbers_as_tensors(tree: Any) -> Any:
    return pytree.tree_map(lambda v: torch.tensor(v) if type(v) in (int, float) else v, tree)


def _tensors(tree: Any) -> list[Tensor]:
    return list(tensors_by_path(tree).values())


def _shapes(tree: Any) -> dict[TreePath, torch.Size]:
    return {path: tensor.shape for path, tensor in tensors_by_path(tree).items()}
