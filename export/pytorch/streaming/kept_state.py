"""Making arguments and results of the state that a model keeps in its attributes and buffers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtrnn.export.pytorch.attributes import are_equal, restoring_attributes, written_by
from trtrnn.export.pytorch.eager import EagerModel
from trtrnn.export.pytorch.example import Example, TreePath, tensors_by_path, to_numpy, with_tensors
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
        results = super().call(model, tensors[: self._first])
        after = {name: _with_numbers_as_tensors(_stored(model, name)) for name in self._trees}
        states = _by_path("next_state", after)
        # A model may start afresh when its batch changes. This shows that the state has the batch.
        is_eager = not is_traced() and not torch._C._is_tracing()
        if is_eager and [t.shape for t in states.values()] != [t.shape for t in given]:
            raise ValueError(f"a call changes the shapes of {list(self._trees)}")
        return results | states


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
        expected = call()
        after = _settled(model, written, call)
        names = _states_among(model, after, call, lambda: call(others))
        flags = {name: _stored(model, name) for name in written}
    if not names:
        return eager.example
    for name, flag in flags.items():
        # A flag or a size may say that the state has been made, as it now always is.
        if name not in names and not tensors_by_path(flag):
            _store(model, name, flag)
    example = KeptState(eager.example, {n: _first_value(n, start[n], after[n]) for n in names})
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
        before = {name: _copy(model, name) for name in names}
        call()
        if all(_shapes(tree) == _shapes(_stored(model, name)) for name, tree in before.items()):
            break
    return before


def _states_among(
    model: nn.Module,
    stored: dict[str, Any],
    call: Callable[[], list[Tensor]],
    other_call: Callable[[], object],
) -> list[str]:
    """Return the attributes that calls change and that later results depend on.

    That leaves out a cached table, which stays the same, and a log, which nothing reads.
    """
    _restore(model, stored)
    other_call()
    later = {name: _copy(model, name) for name in stored}
    varying = [name for name, tree in stored.items() if not _same(tree, later[name])]
    states: list[str] = []

    def effects(changes: dict[str, Any]) -> Any:
        _restore(model, stored | changes)
        with torch.random.fork_rng(devices=[]):
            return call(), [_copy(model, name) for name in states]

    def is_read(name: str) -> bool:
        shifted = pytree.tree_map(_shifted, stored[name])
        try:
            return not all(_same(effects({}), effects({name: v})) for v in (later[name], shifted))
        except Exception:  # Only what is stored differs from a call that passed.
            return True

    while found := [name for name in varying if name not in states and is_read(name)]:
        states += found
    for name in states:
        if _shapes(stored[name]) != _shapes(later[name]):
            raise ValueError(
                f"the model cannot stream: what it keeps in {name!r} grows with each call. Keep "
                "a fixed number of steps there."
            )
    return [name for name in stored if name in states]


def _first_value(name: str, start: Any, later: Any) -> Any:
    """Return a state's value before any call, in the shapes that calls give it."""
    given = tensors_by_path(_with_numbers_as_tensors(start))
    later = _with_numbers_as_tensors(later)

    def firsts() -> Iterator[Tensor]:
        for path, like in tensors_by_path(later).items():
            first = given.get(path)
            if first is None or not first.any():
                first = like.new_zeros(())
            try:
                yield first.to(like.dtype).expand(like.shape).clone()
            except RuntimeError:
                raise ValueError(
                    f"the model cannot stream: its state {name!r} is {tuple(first.shape)} at "
                    f"first, and {tuple(like.shape)} after a call. Give it the later shape."
                ) from None

    return with_tensors(later, list(firsts()))


def _by_path(prefix: str, trees: dict[str, Any]) -> dict[TreePath, Tensor]:
    # No argument has a dot in its name.
    return tensors_by_path({f"{prefix}.{name}": tree for name, tree in trees.items()})


def _table(model: nn.Module, name: str) -> tuple[dict[str, Any], str]:
    path, _, key = name.rpartition(".")
    module = model.get_submodule(path)
    return module._buffers if key in module._buffers else vars(module), key


def _stored(model: nn.Module, name: str) -> Any:
    table, key = _table(model, name)
    return table.get(key)


def _store(model: nn.Module, name: str, tree: Any) -> None:
    table, key = _table(model, name)
    table[key] = tree


def _copy(model: nn.Module, name: str) -> Any:
    return _copied(_stored(model, name))


def _copied(tree: Any) -> Any:
    return with_tensors(tree, [t.detach().cpu().clone() for t in tensors_by_path(tree).values()])


def _restore(model: nn.Module, trees: dict[str, Any]) -> None:
    """Store copies, since the model may write into them. None stands for a missing one too."""
    for name, tree in trees.items():
        if tree is not None or _stored(model, name) is not None:
            _store(model, name, _copied(tree))


def _with_numbers_as_tensors(tree: Any) -> Any:
    return pytree.tree_map(lambda v: torch.tensor(v) if type(v) in (int, float) else v, tree)


def _shifted(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return ~leaf if leaf.dtype == torch.bool else leaf + 1
    return leaf + 1 if type(leaf) in (int, float) else leaf


def _shapes(tree: Any) -> dict[TreePath, torch.Size]:
    return {path: tensor.shape for path, tensor in tensors_by_path(tree).items()}


def _same(first: Any, second: Any) -> bool:
    one, other = (tensors_by_path(_with_numbers_as_tensors(tree)) for tree in (first, second))
    return are_equal(list(one.values()), list(other.values()))
