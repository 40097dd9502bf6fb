"""Finding the outputs that continue a model's inputs, as a stream's next state does."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from trtrnn.export.base.specs import TensorSpec, fits
from trtrnn.export.graph.data_flow import DataFlow, anything, copies, operand, reads_elements
from trtrnn.export.graph.declarations import input_specs, output_specs
from trtrnn.export.graph.example_sizes import example_sizes
from trtrnn.export.graph.input_axes import find_axes, size_of, with_named_axes, with_traced_axes
from trtrnn.export.graph.queries import is_onnx_op, is_zeros
from trtrnn.export.graph.recurrences import layer_of, states_of
from trtrnn.export.graph.state_names import names_a_state, stem
from trtrnn.export.graph.structure import read_structure
from trtrnn.export.graph.written_cells import written_cells

# For each input, the outputs that may be its next value. Those of one group hold the same values.
Successors = dict[str, list[list[str]]]

_SCATTERS = ("ScatterND", "ScatterElements", "Scatter", "TensorScatter")


def find_successors(path: Path) -> Successors:
    """Return the inputs that are states by the file's data flow, with the outputs that fit each."""
    return StateFlow(path).successors()


def can_feed(output: TensorSpec, state: TensorSpec) -> bool:
    """Return whether the output's type and shape allow it to be the input's next value."""
    shapes_fit = output.shape is None or state.shape is None or fits(output.shape, state.shape)
    return output.dtype == state.dtype and shapes_fit


def signal_of(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    timed: Collection[str],
    states: Collection[str],
) -> str | None:
    """Return the input that is most likely the stream's data, and so no state.

    `timed` are the inputs with a dynamic time axis, and `states` those known to be states.
    """
    # The first output is usually the result, which may be named after the data.
    stems = {stem(spec.name) for spec in outputs[1:]}

    def doubts(spec: TensorSpec) -> tuple[bool, ...]:
        name = spec.name
        return names_a_state(name), name not in timed, stem(name) in stems, spec.shape == ()

    signal = min((spec for spec in inputs if spec.name not in states), key=doubts, default=None)
    return signal.name if signal else None


class StateFlow:
    """What the data flow of an ONNX file shows about its states."""

    def __init__(self, path: Path) -> None:
        model = read_structure(path)
        self.inputs, self.outputs = input_specs(model), output_specs(model)
        recorded = example_sizes(model)
        self._flow = flow = DataFlow(with_traced_axes(model))
        self.axes = find_axes(flow, self.inputs, recorded)
        self._values = {str(value.name): value for value in flow.inputs}
        self._shapes = {spec.name: with_named_axes(spec).shape or () for spec in self.inputs}
        self._timed = [n for n, shape in self._shapes.items() if set(shape) & set(self.axes.time)]
        nodes = (n for n in flow.nodes if not is_onnx_op(n, "Loop") or self._follows_a_size(n))
        self._states = [state for node in nodes for state in states_of(node)]
        self._states += [state for cell in written_cells(flow) for state in cell.states]

    def successors(self) -> Successors:
        """Return the inputs that are states, with the outputs that fit each.

        An input is a state if it starts a recurrence whose final state is an output, or if the
        model appends to it and returns the end. Shifted or overwritten buffers, counters and sums
        are states too. But data can be treated like those, so the signal is not taken for one.
        """
        if self.runs_backwards():
            return {}
        found: Successors = {}
        for spec in self.inputs:
            value = self._values[spec.name]
            if groups := self._groups(spec, self._final_states(value)) or self._groups(
                spec, self._tails(value)
            ):
                found[spec.name] = groups
        signal = signal_of(self.inputs, self.outputs, self._timed, found)
        taken = {output for groups in found.values() for group in groups for output in group}
        steps = set(self._shapes.get(signal or "", ())).intersection(self.axes.time)
        for spec in self.inputs:
            if spec.name in (*found, signal) or steps.intersection(self._shapes[spec.name]):
                continue
            value = self._values[spec.name]
            if groups := self._groups(spec, self._buffers(value), taken) or self._groups(
                spec, self._counts(value), taken
            ):
                found[spec.name] = groups
                continue
            # Either of these may as well be a result to which a condition was added.
            for ends in (self._sums(value), self._elman_steps(value)):
                groups = self._groups(spec, ends, taken)
                if groups and self._is_beside_a_result(spec, groups, taken, signal):
                    found.setdefault(spec.name, groups)
        return found

    def runs_backwards(self) -> bool:
        """Return whether a layer runs backwards through time, and so has no state to hand on.

        A layer that runs both ways within a frame, as across its frequencies, does not count.
        """
        for node in self._flow.nodes:
            direction = node.attributes.get("direction")
            if direction is None or direction.value in (None, 0, "forward"):
                continue
            if (layer := layer_of(node)) is None:
                return True
            origins = self._flow.upstream((state.initial for state in layer.states), copies)
            steps = size_of(layer.sequence, int(layer.batch_first))
            if any(v in self._flow.inputs for v in origins) or (
                self._timed and not isinstance(steps, int)
            ):
                return True
        return False

    def starters(self) -> list[str]:
        """Return the inputs that are the initial state of a recurrent node or of a written cell."""
        layers = filter(None, map(layer_of, self._flow.nodes))
        states = [state for layer in layers for state in layer.states]
        states += [state for cell in written_cells(self._flow) for state in cell.states]
        origins = set(self._flow.upstream((state.initial for state in states), copies))
        return [name for name, value in self._values.items() if value in origins]

    def dependents(self) -> dict[str, list[str]]:
        """Return for each input the outputs that fit it, and that mix it with another input."""
        sources = {
            str(output.name): set(self._flow.upstream([output], anything)) & {*self._flow.inputs}
            for output in self._flow.outputs
        }
        found = {}
        for spec in self.inputs:
            reached = self._outputs_after(self._values[spec.name])
            fitting = (o.name for o in self.outputs if o.name in reached and can_feed(o, spec))
            if names := [name for name in fitting if len(sources[name]) > 1]:
                found[spec.name] = names
        return found

    def cache_lengths(self, successors: Mapping[str, object]) -> dict[str, int | None]:
        """Return the dynamic axes along which caches are extended, with their first sizes.

        A cache that only grows starts empty. The size is None if the model cuts the cache too.
        """
        lengths: dict[str, int | None] = {}
        for name in successors:
            value = self._values[name]
            for join, index in self._joins(value):
                axis = size_of(join.inputs[index], join.attributes.get_int("axis", 0))
                if isinstance(axis, str) and axis in self._shapes[name]:
                    kept = self._flow.downstream(join.outputs[0], _keeps_all)
                    grows = not kept.isdisjoint(self._flow.outputs)
                    lengths[axis] = lengths.get(axis, 0) if grows else None
        return lengths

    def _groups(
        self, spec: TensorSpec, ends: Iterable[ir.Value], taken: Collection[str] = ()
    ) -> list[list[str]]:
        """Return the outputs that hold any of `ends` and fit the input, grouped by those ends."""
        sources: dict[str, list[ir.Value]] = defaultdict(list)
        for end in dict.fromkeys(ends):
            for value in self._flow.downstream(end, _stores).intersection(self._flow.outputs):
                sources[str(value.name)].append(end)
        groups: dict[tuple[ir.Value, ...], list[str]] = defaultdict(list)
        for output in self.outputs:
            if output.name in sources and output.name not in taken and can_feed(output, spec):
                groups[tuple(sources[output.name])].append(output.name)
        return list(groups.values())

    def _final_states(self, value: ir.Value) -> Iterator[ir.Value]:
        """Yield the final state of each recurrence that the value starts, or that continues one.

        A model that may reset its state at any step has a node for each step.
        """
        starts = [value]
        for start in starts:
            reached = self._flow.downstream(start, _copies_or_masks)
            for initial, final in self._states:
                if initial in reached and final is not None and final not in starts:
                    starts.append(final)
                    yield final

    def _follows_a_size(self, loop: ir.Node) -> bool:
        """Return whether a Loop has a step for each frame, unlike one that refines its input."""
        makers = (v.producer() for v in self._flow.upstream(loop.inputs[:1], reads_elements))
        return any(maker and is_onnx_op(maker, "Shape") for maker in makers)

    def _joins(self, value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
        """Yield each Concat that gets elements of the value, with the operand that holds them."""
        for edge in self._flow.walk(value, copies):
            if edge.node and is_onnx_op(edge.node, "Concat") and len(edge.node.inputs) > 1:
                yield edge.node, edge.operand

    def _tails(self, value: ir.Value) -> Iterator[ir.Value]:
        """Yield each slice of the value after something was appended to it, but for its head."""
        for join, index in self._joins(value):
            for edge in self._flow.walk(join.outputs[0], copies) if index == 0 else ():
                if edge.node and is_onnx_op(edge.node, "Slice") and not self._is_head(edge.node):
                    yield edge.target
                elif edge.node and is_onnx_op(edge.node, "Split"):
                    yield edge.node.outputs[-1]

    def _is_head(self, cut: ir.Node) -> bool:
        starts = self._flow.constant(operand(cut, 1))
        return starts is not None and not starts.any()

    def _buffers(self, value: ir.Value) -> Iterator[ir.Value]:
        """Yield what keeps elements of the value, beside new ones that come from other inputs."""
        for edge in self._flow.walk(value, _stores):
            if edge.node and is_onnx_op(edge.node, "Concat", *_SCATTERS):
                overwritten = edge.node.op_type == "Concat" or edge.operand == 0
                if overwritten and self._other_inputs(edge.target, value):
                    yield edge.target

    def _counts(self, value: ir.Value) -> Iterator[ir.Value]:
        """Yield the value after a size or a constant was added to it, and after any limit."""
        for edge in self._flow.walk(value, copies):
            yield from self._counts_from(edge.target, value)
        yield from self._counts_from(value, value)

    def _counts_from(self, count: ir.Value, origin: ir.Value) -> Iterator[ir.Value]:
        for node, index in count.uses():
            if not is_onnx_op(node, "Add") or self._other_inputs(node.outputs[0], origin):
                continue
            makers = self._flow.upstream([node.inputs[1 - index]], reads_elements)
            is_size = any((n := v.producer()) and is_onnx_op(n, "Shape", "Size") for v in makers)
            step = self._flow.constant(node.inputs[1 - index])
            # The lengths of a padded batch may gain a constant too.
            is_step = step is not None and step.size == 1 and step.item() > 0
            if origin not in makers and (is_size or (is_step and "len" not in str(origin.name))):
                yield from self._flow.downstream(node.outputs[0], _limits)

    def _sums(self, value: ir.Value) -> Iterator[ir.Value]:
        """Yield each running sum, mean or extreme that starts from the value."""

        def passes(node: ir.Node, index: int) -> bool:
            if is_onnx_op(node, "Mul"):
                return not self._other_inputs(node.inputs[1 - index], None)
            return copies(node, index) or is_onnx_op(node, "Add", "Max", "Min", "CumSum")

        for edge in self._flow.walk(value, passes):
            is_update = edge.node and is_onnx_op(edge.node, "Add", "Max", "Min")
            if is_update and self._other_inputs(edge.target, value):
                yield edge.target

    def _elman_steps(self, value: ir.Value) -> Iterator[ir.Value]:
        """Yield each tanh of a sum of the value's product with a matrix and of other inputs."""
        for start in self._flow.downstream(value, copies):
            for product in (
                n for n, i in start.uses() if not i and is_onnx_op(n, "MatMul", "Gemm")
            ):
                for total in self._flow.downstream(product.outputs[0], _adds):
                    if self._other_inputs(total, value):
                        yield from (
                            n.outputs[0] for n in total.consumers() if is_onnx_op(n, "Tanh")
                        )

    def _is_beside_a_result(
        self, spec: TensorSpec, groups: list[list[str]], taken: Collection[str], signal: str | None
    ) -> bool:
        """Return whether the input has one update, is unlike the signal, and shapes a result."""
        others = self._outputs_after(self._values[spec.name]).difference(taken, *groups)
        is_like_signal = self._shapes.get(signal or "") == self._shapes[spec.name]
        is_first = self.outputs[0].name in groups[0]
        return len(groups) == 1 and bool(others) and not is_like_signal and not is_first

    def _outputs_after(self, value: ir.Value) -> set[str]:
        reached = self._flow.downstream(value, reads_elements)
        return {str(output.name) for output in self._flow.outputs if output in reached}

    def _other_inputs(self, value: ir.Value | None, but: ir.Value | None) -> bool:
        """Return whether the value depends on the elements of any input but this one."""
        sources = set(self._flow.upstream([value], reads_elements))
        return any(source in sources for source in self._flow.inputs if source is not but)


def _stores(node: ir.Node, index: int) -> bool:
    if is_onnx_op(node, "Add"):
        return _is_times_zero(node.inputs[1 - index])
    return copies(node, index) or (index != 1 and is_onnx_op(node, *_SCATTERS))


def _is_times_zero(value: ir.Value | None) -> bool:
    """Return whether this is a product with 0, by which a model keeps an input that it ignores."""
    if (node := value and value.producer()) and is_onnx_op(node, "Cast"):
        return _is_times_zero(node.inputs[0])
    small = (v for v in node.inputs if v and v.shape == ()) if node else ()
    return bool(node and is_onnx_op(node, "Mul") and any(map(is_zeros, small)))


def _keeps_all(node: ir.Node, index: int) -> bool:
    return copies(node, index) and not is_onnx_op(node, "Slice", "Split", "Gather")


def _copies_or_masks(node: ir.Node, index: int) -> bool:
    return copies(node, index) or is_onnx_op(node, "Mul")


def _adds(node: ir.Node, index: int) -> bool:
    return is_onnx_op(node, "Add") or (index == 2 and is_onnx_op(node, "Gemm"))


def _limits(node: ir.Node, index: int) -> bool:
    return is_onnx_op(node, "Min") or (index == 0 and is_onnx_op(node, "Clip", "Mod"))
