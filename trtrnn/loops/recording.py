"""Recording the calls of PyTorch that one step of a loop makes, while it runs as it was written."""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily
from torch.utils import _pytree as pytree

from trtrnn.cell.pytorch.functions import Apply, intercepting_functions
from trtrnn.cell.pytorch.recorder import hide_from_dynamo
from trtrnn.cell.pytorch.user_code import current_line
from trtrnn.loops import operators
from trtrnn.loops.frames import stacked
from trtrnn.loops.graph import Argument, Call, Extent, Operand, encoded, name_of, tensors_of
from trtrnn.loops.iterables import is_sequence
from trtrnn.loops.sequences import Draw, Indexing, Positions, Read, indexing_of, memory_of
from trtrnn.loops.step_numbers import StepNumber, Uses, plain
from trtrnn.loops.writes import ListWrite, TensorWrite, Unwritten, Write, positions_of

_NUMBERS = int, float, torch.SymInt, torch.SymFloat
_WATCHING = contextvars.ContextVar("watching", default=False)


def is_watching() -> bool:
    """Return whether a step is being recorded, as the modes beneath the recording cannot tell."""
    return _WATCHING.get()


def active_recording() -> "Recording | None":
    if not torch._C._len_torch_function_stack():
        return None
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode for mode in modes if isinstance(mode, Recording)), None)


class Recording(TorchFunctionMode):
    """Runs and notes each call. A step number in an index makes a frame or a write of it."""

    def __init__(self, previous: "Recording | None", filled: Sequence[Any]) -> None:
        """`filled` are the values of the variables that the step may write to and never reads."""
        super().__init__()
        self._filled = {id(items) for items in filled if isinstance(items, list)}
        self.uses: Uses = Uses(previous.uses.step + 1 if previous else 0)
        self.values: list[Tensor] = []
        self.calls: list[Call] = []
        self.numbers: list[Any] = []
        self.lines: list[str] = []
        self.frames: dict[int, Read | Draw] = {}
        self.writes: list[Write] = []
        self.outside: list[int] = []
        self.before_change: dict[int, Tensor] = {}
        """A copy of each tensor from outside that the step has changed in place."""
        self.tails: set[int] = set()
        """The ids of the lists whose last item was found by the step's number."""
        self.layer_counts: set[int] = set()
        """The lengths of the lists of modules that the step's number has indexed."""
        self._indices: dict[int, int] = {}
        self.unwritten: Unwritten = previous.unwritten if previous else Unwritten()
        self._sequences: set[int] = previous._sequences if previous else set()
        self._has_gradient = torch.is_grad_enabled()
        self._has_autocast = torch._C._is_any_autocast_enabled()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token = _WATCHING.set(True)
        try:
            with self, intercepting_functions(self._apply):
                yield
        finally:
            _WATCHING.reset(token)

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._indices

    def number_of(self, tensor: Tensor) -> int:
        if (number := self._indices.get(id(tensor))) is None:
            self.outside.append(number := self._add(tensor))
        return number

    def item_of(self, items: Any, index: Any) -> Any:
        """Return `items[index]` for a container other than a tensor."""
        if type(index) is not StepNumber:
            return items[index]
        if not is_sequence(items):
            if isinstance(items, Sequence | nn.ModuleList | nn.Sequential | nn.ParameterList):
                self.layer_counts.add(len(items))
            return items[index]
        with _pop_mode_temporarily():
            item, size = items[index.value], getattr(items, "size", None) or len(items)
            if not is_sequence([item]):
                self.uses.refuse("reads a list whose items are of different kinds")
                return item
            is_last = type(size) is int and (index.stride, index.value) == (1, size - 1)
            if is_last and id(items) not in self._sequences:
                self.tails.add(id(items))
                return item
            self._sequences.add(id(items))
            leaves, nesting = pytree.tree_flatten(item)
            whole = functools.cache(lambda: pytree.tree_leaves(stacked(items)))
            frames = [leaf[...] for leaf in leaves]
        for i, frame in enumerate(frames):
            steps = functools.partial(lambda i: whole()[i], i)
            read = Read(Positions(index.start, index.stride), (id(items), i), steps)
            self.frames[self._add(frame)] = read
        return nesting.unflatten(frames)

    def set_item(self, items: Any, index: Any, value: Any) -> None:
        if type(index) is StepNumber and id(items) in self._filled and isinstance(value, Tensor):
            self._put_off(ListWrite(items, index, self.number_of(value)))
        else:
            items[index] = value

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in operators.DESCRIPTIONS:
            return func(*args, **kwargs)
        if name == "narrow" and len(args) == 4 and type(args[2]) is StepNumber:
            index = *[slice(None)] * (args[1] % args[0].dim()), slice(args[2], args[2] + args[3])
            func, name, args = Tensor.__getitem__, "__getitem__", (args[0], index)
        if name in ("__getitem__", "__setitem__") and (found := indexing_of(args[0], args[1])):
            return self._read(found) if name == "__getitem__" else self._write(found, args[2])
        if name in operators.DRAWS:
            return self._draw(functools.partial(func, *plain(args), **plain(kwargs)))
        if name in operators.DROPOUTS and kwargs.get("training") and kwargs.get("p"):
            ones = torch.ones_like(args[0])
            mask = self._draw(functools.partial(func, ones, kwargs["p"]))
            return self._call(Tensor.mul_ if kwargs.get("inplace") else Tensor.mul, args[0], mask)
        if operators.is_elementwise(name):
            args = [self._as_tensor(x, args) if type(x) is StepNumber else x for x in args]
        return self._call(func, *args, **kwargs)

    def _apply(self, function: type, *args: Any, **kwargs: Any) -> Any:
        """Record a user's `autograd.Function` as one call."""
        if active_recording() is not self:
            return Apply(function)(*args, **kwargs)
        if function.__name__ == "BackwardHookFunction":
            self.uses.refuse("calls a module that has a backward hook")
        with _pop_mode_temporarily():
            return self._call(Apply(function), *args, **kwargs)

    def _call(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        operands: list[int] = []
        has_numbers, name = False, name_of(func)
        mark = (
            Extent if name in operators.SHAPING else Operand if _is_arithmetic(name, args) else None
        )

        def leaf(item: Any) -> Argument:
            nonlocal has_numbers
            if isinstance(item, Tensor):
                operands.append(self.number_of(item))
                return Tensor, operands[-1]
            if mark and type(item) in _NUMBERS and not (mark is Operand and kwargs):
                self.numbers.append(item)
                return mark, len(self.numbers) - 1
            has_numbers |= type(item) is StepNumber
            return type(item), item

        arguments = encoded((args, kwargs), leaf)
        if has_numbers:
            self.uses.refuse(
                f"passes the step's number to {name}, and not to take one step of a tensor"
            )
            return func(*plain(args), **plain(kwargs))
        self.unwritten.write_out_before(self.values[number] for number in operands)
        changed = self._sharing(args, kwargs) if operators.is_in_place(name, kwargs) else ()
        result = func(*args, **kwargs)
        if result is NotImplemented:  # Python goes on to answer `tensor == None` itself.
            return result
        results = tensors_of(result)
        is_new = name == "contiguous" or not (results and all(map(self.knows, results)))
        if (operands or results) and (changed or is_new):
            if torch._C._is_any_autocast_enabled() != self._has_autocast:
                self.uses.refuse("turns autocast on or off")
            numbers = [self._indices[id(t)] if self.knows(t) else self._add(t) for t in results]
            drops = self._has_gradient and not torch.is_grad_enabled()
            self.calls.append(Call(func, arguments, (*operands,), (*numbers,), changed, drops))
            self.lines.append(current_line())
        return result

    def _sharing(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[int, ...]:
        """Return the values that a call is about to change, and keep those from outside."""
        target = kwargs.get("out", args[0] if args else None)
        storages = set(map(memory_of, tensors_of(target)))
        found = [i for i, value in enumerate(self.values) if memory_of(value) in storages]
        if any(isinstance(self.frames.get(number), Read) for number in found):
            self.uses.refuse("changes one step of a tensor in place, other than by assigning it")
        if len(outside := {*found} & {*self.outside}) > 1:
            self.uses.refuse("changes in place a tensor that it also reads through another view")
        for number in outside - self.before_change.keys():
            self.before_change[number] = self.values[number].clone()
        return tuple(found)

    def _add(self, tensor: Tensor) -> int:
        self._indices[id(tensor)] = len(self.values)
        self.values.append(tensor)
        return len(self.values) - 1

    def _draw(self, draw: Callable[[], Tensor]) -> Tensor:
        self.frames[self._add(frame := draw())] = Draw(draw)
        return frame

    def _as_tensor(self, number: StepNumber, args: Sequence[Any]) -> Tensor:
        device = next(x.device for x in args if isinstance(x, Tensor))
        frame = torch.full((), number.value, dtype=torch.int64, device=device)
        self.frames[self._add(frame)] = Read(Positions(number.start, number.stride), None, None)
        return frame

    def _read(self, indexing: Indexing) -> Tensor:
        place = indexing.place
        own = [w for w in self.writes if w.target == place.identity]
        if own and positions_of(own[-1]) == indexing.positions:
            frame: Tensor = self.values[own[-1].value]
        else:
            self.unwritten.write_out_before([place.tensor])
            read = Read(indexing.positions, place.identity, place.steps, place)
            self.frames[self._add(frame := indexing.frame())] = read
        return self._call(torch.unsqueeze, frame, place.axis) if indexing.keeps_axis else frame

    def _write(self, indexing: Indexing, value: Any) -> None:
        target, axis = indexing.frame(), indexing.place.axis
        if not isinstance(value, Tensor):
            value = self._call(torch.tensor, value)
        # The value is copied now, since the step may go on to change it.
        shape = target.unsqueeze(axis).shape if indexing.keeps_axis else target.shape
        while value.dim() > len(shape):
            value = self._call(torch.squeeze, value, 0)
        if not all(map(operator.eq, value.shape, shape)) or value.dim() < len(shape):
            value = self._call(Tensor.expand, value, shape)
        if indexing.keeps_axis:
            value = self._call(torch.squeeze, value, axis)
        value = self._call(torch.clone, self._call(Tensor.to, value, target.dtype))
        self._put_off(TensorWrite(indexing, self.number_of(value)))

    def _put_off(self, write: Write) -> None:
        self.writes.append(write)
        self.unwritten.add(write, self.values[write.value])


hide_from_dynamo(Recording.__torch_function__)


def _is_arithmetic(name: str, args: Sequence[Any]) -> bool:
    """Return whether a tensor of one element could take the place of a number in this call."""
    first = args[0] if name in operators.ARITHMETIC and len(args) == 2 else None
    return isinstance(first, Tensor) and first.is_floating_point() and first.dim() > 0
