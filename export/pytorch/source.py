"""The model to export, and all that can be learnt about it by calling it."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trtrnn.export.pytorch.attributes import demote_caches
from trtrnn.export.pytorch.axis_probing import find_free_axes
from trtrnn.export.pytorch.dequantize import dequantize
from trtrnn.export.pytorch.dynamic_shapes import read_overrides
from trtrnn.export.pytorch.eager import EagerModel, Results
from trtrnn.export.pytorch.example import Example, port_names, to_numpy, to_tensors
from trtrnn.export.pytorch.free_axes import Axis, FreeAxis, axes_of, resizings
from trtrnn.export.pytorch.loops import Loops
from trtrnn.export.pytorch.observation import Observation
from trtrnn.export.pytorch.quiet import quiet
from trtrnn.export.pytorch.streaming.axes import stream_axes
from trtrnn.export.pytorch.streaming.full_rows import FullRows
from trtrnn.export.pytorch.streaming.kept_state import with_kept_state
from trtrnn.export.pytorch.user_code import at, line_of
from trtrnn.export.runtime.comparison import error_of
from trtrnn.export.runtime.sample_inputs import perturbed
from trtrnn.nn.comparing import positional
from trtrnn.nn.conversion import conversions, copy_of, left_unchanged

# PyTorch's exporters keep their state in globals, so two cannot run at once.
_EXPORTING = threading.RLock()
# With this many steps a loop shows whether it can be lifted.
_TELLING_LENGTH = 4


@contextlib.contextmanager
def isolated(model: nn.Module) -> Iterator[None]:
    """Keep an export apart from other exports, from the caller's modes and from their model."""
    with (
        _EXPORTING,
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.no_grad(),
        left_unchanged(model),
    ):
        yield


class Source:
    """A private copy of the model, on the CPU and in eval mode, with its example and free axes.

    The arguments are those of `to_onnx`, and whether to lift the model's loops. For streaming, the
    state that the model keeps in its attributes becomes its last `kept` inputs and outputs.
    """

    def __init__(
        self,
        model: nn.Module,
        args: Any,
        kwargs: Mapping[str, Any] | None,
        input_names: Any,
        output_names: Any,
        dynamic_shapes: Any,
        *,
        lifts: bool,
        streaming: bool = False,
    ) -> None:
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a dict, got {type(kwargs).__name__}")
        self.notes: list[str] = []
        """The warnings for the user, if the export succeeds."""
        # `torch.compile` keeps the module that it wraps in `_orig_mod`.
        model = getattr(model, "_orig_mod", model)
        self.model = copy_of(model).cpu().eval()
        self.example = Example(self.model, positional(args), kwargs or {})
        self._has_cond, self.kept = False, 0
        self._dequantize()
        self._conversions = conversions(self.model, for_export=True)
        self.loops = Loops(self.model, None)
        with self.converted():
            results, self.seen = self._observe()
            if self.seen.operations.has_cond:
                self._has_cond = True
                results, self.seen = self._observe()
        if not results:
            raise ValueError("the model must return a tensor, and it returned none")
        with self.converted():
            self.example = Example(self.model, positional(args), kwargs or {}, self._lengths())
            eager, tensors = self.eager, self.tensors
            others = to_tensors((perturbed(to_numpy(tensor)) for tensor in tensors), tensors)
            if streaming:
                self.example = with_kept_state(eager, model, tensors, others)
                eager, states = self.eager, self.tensors[len(tensors) :]
                tensors, others = [*tensors, *states], [*others, *states]
                self.kept, (results, self.seen) = len(states), self._observe()
            eager.check_stateless(tensors, others)
            demote_caches(self.model, functools.partial(eager.call_and_keep, tensors))
        self.input_names, self.output_names = port_names(
            self.example.paths, input_names, list(results), output_names
        )
        self.overrides = read_overrides(dynamic_shapes, self.example, self.input_names)

        self.time: FreeAxis | None = None
        """The axis along which the model is streamed, if it is."""
        self.batch: FreeAxis | None = None
        self.full_rows: FullRows | None = None
        with quiet():
            found = self._probe(self.tensors, lifts=lifts)
            if lifts and (short := [f for f in found if f.unrolls and f.size < _TELLING_LENGTH]):
                found = self._labelled_at_more_steps(found, short)
            with self.converted():
                found = self._without_squeezed_time(found, results)
                found = self._streamed(found) if streaming else found
        self.free_axes = found + self._requested_beyond(found)

    @property
    def eager(self) -> EagerModel:
        return EagerModel(self.model, self.example, has_cond=self._has_cond)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor.detach().cpu() for tensor in self.example.tensors]

    @contextlib.contextmanager
    def converted(self) -> Iterator[None]:
        """Give the model's layers trtrnn's classes, and lift its loops, until the block ends."""
        theirs = {module: type(module) for module in self._conversions}
        for module, ours in self._conversions.items():
            module.__class__ = ours
        try:
            with self.loops.lifted():
                yield
        finally:
            for module, cls in theirs.items():
                module.__class__ = cls

    def _observe(self) -> tuple[Results, Observation]:
        try:
            return self.eager.call(self.tensors, seen := Observation()), seen
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"the model refuses the example{at(line_of(error))}: {error}"
            ) from error

    def _probe(self, tensors: Sequence[Tensor], *, lifts: bool) -> list[FreeAxis]:
        """Find the loops that a call on these tensors reaches, and then the free axes."""
        if lifts:
            self.loops = Loops(self.model, None)
            with self.converted():
                self.loops = Loops(self.model, functools.partial(self.eager.call, tensors))
        with self.converted():
            if self.loops:
                self.eager.call(tensors, seen := Observation())
                seen.code |= self.seen.code
                self.seen = seen
            return find_free_axes(self.eager, tensors, self.seen, self.overrides.fixed)

    def _labelled_at_more_steps(
        self, found: list[FreeAxis], short: Sequence[FreeAxis]
    ) -> list[FreeAxis]:
        """Look for loops again with a longer input, since a few steps may not show enough."""
        grown = resizings(self.tensors, {f: f.size * _TELLING_LENGTH for f in short})
        if (tensors := next(filter(self.eager.try_call, grown), None)) is None:
            return found
        labels = {frozenset(free.rates): free for free in self._probe(tensors, lifts=True)}
        if not self.loops:
            return found
        return [
            dataclasses.replace(free, kind=other.kind, unrolls=other.unrolls)
            for free in found
            for other in [labels.get(frozenset(free.rates), free)]
        ]

    def _lengths(self) -> list[list[int]]:
        """Return the lists and NumPy vectors among the arguments that have an entry for each row.

        One that has the batch's size by chance is an option, and the batch can vary without it.
        """
        batches = {extent.batch for extent in self.seen.recurrences}
        vectors = [vector for vector in self.example.host_vectors() if len(vector) in batches]
        converted = [vector for vector in vectors if vector in self.seen.converted]
        if converted != vectors:
            free_axes = find_free_axes(self.eager, self.tensors, self.seen, ())
            if not any(free.kind == "batch" for free in free_axes):
                return vectors
        return converted

    def _dequantize(self) -> None:
        """Give float weights to the quantized layers, and say what that changes."""
        if not any(type(m).__module__.startswith("torch.ao.") for m in self.model.modules()):
            return
        before = self.eager.try_call(self.tensors) or {}
        self.model, paths = dequantize(self.model)
        after = self.eager.try_call(self.tensors) or {}
        if paths:
            errors = (error_of(to_numpy(after[k]), to_numpy(before[k])) for k in before if after)
            layers = ", ".join(path or "the model" for path in paths)
            self.notes.append(
                f"the file holds the quantized weights of {layers} as floats, and does not round "
                "those layers' inputs as PyTorch does. That changes the example's results by "
                f"{max(errors, default=0):.1g} of their largest value."
            )

    def _without_squeezed_time(self, found: Sequence[FreeAxis], results: Results) -> list[FreeAxis]:
        """Deal with the axes that are 1 in the example, and that the model squeezes from a result.

        A graph has one rank at all sizes. A model that squeezes its time is taken to be a single
        step. Any other axis stays free, and stays in the result.
        """
        kept = list(found)
        for free in (free for free in found if free.size == 1 and free.other_size):
            grown = resizings(self.tensors, {free: free.other_size or 1})
            others = next(filter(None, map(self.eager.try_call, grown)), {})
            pairs = zip(self.output_names, results.values(), others.values(), strict=False)
            if not (names := [name for name, one, many in pairs if one.dim() != many.dim()]):
                continue
            place = self._place(free)
            cause = f"the model squeezes {place}, which is 1 in the example, from {names[0]!r}."
            if free.kind == "time" and not free.rates.keys() & self.overrides.dynamic:
                kept.remove(free)
                self.notes.append(f"{cause} So time is fixed at 1. A longer example frees it.")
            else:
                self.notes.append(
                    f"{cause} The file keeps that axis, so that it can vary. Fix it in "
                    "dynamic_shapes to get the model's shape."
                )
        return kept

    def _streamed(self, found: Sequence[FreeAxis]) -> list[FreeAxis]:
        """Choose a stream's time and batch, and return the axes that stay dynamic with them."""
        axes = stream_axes(self.eager, self.tensors, found, self.overrides.dynamic, self.kept)
        self.time, self.batch = axes.time, axes.batch
        for index, dim in axes.batch.rates if axes.batch else ():
            rows = self.tensors[index].unbind(dim)
            if index >= len(self.tensors) - self.kept and not all(map(rows[0].equal, rows)):
                self.notes.append(
                    f"the batch is fixed at {len(rows)}, since the rows of "
                    f"{self.input_names[index]!r} differ. Reset that state to free it."
                )
                self.batch = None
                break
        if axes.time and self.seen.packs:
            given = self.tensors[: len(self.tensors) - self.kept]
            self.full_rows = FullRows(given, axes.time.first, self.batch)
            self.notes += (
                f"the file has no input {self.input_names[index]!r}, since a stream has no padding."
                for index in self.full_rows.inputs
            )
        if axes.time and axes.rival:
            self.notes.append(
                f"the stream runs along {self._place(axes.time)}, though {self._place(axes.rival)} "
                "could be time too. To choose, name one 'time' in dynamic_shapes."
            )
        return [*filter(None, (self.time, self.batch)), *axes.others]

    def _place(self, free: FreeAxis) -> str:
        return f"axis {free.first.dim} of {self.input_names[free.first.input]!r}"

    def _requested_beyond(self, found: Sequence[FreeAxis]) -> list[FreeAxis]:
        """Return the axes that the user calls dynamic, though probing could not resize them."""
        groups: dict[tuple[str | Axis, int], dict[Axis, int]] = {}
        for axis, name in self.overrides.dynamic.items():
            if axis not in axes_of(found):
                groups.setdefault((name or axis, axis.size_in(self.tensors)), {})[axis] = 1
        return [FreeAxis(rates, size) for (_, size), rates in groups.items()]
