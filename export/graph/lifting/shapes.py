"""The types and shapes of a model's values, as far as they follow from those of its inputs."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from trtrnn.cell.errors import Refusal
from trtrnn.export.base.specs import UNNAMED, Shape
from trtrnn.export.graph.data_flow import operand
from trtrnn.export.graph.declarations import declared_dtype, declared_shape
from trtrnn.export.graph.editing import Editor, remove, replace
from trtrnn.export.graph.lifting.moves import data_of, is_move
from trtrnn.export.graph.onnx_api import infer_shapes
from trtrnn.export.graph.queries import all_values, attributes_of, constant, is_onnx_op
from trtrnn.native import DOMAIN, core

# ONNX's inference gives each axis that has no name one of its own that starts so.
_MADE_UP = "unk__"


@dataclass(frozen=True)
class Size:
    """An axis whose size only a run knows. Axes of one name have the same size."""

    name: str
    value: ir.Value = field(compare=False)
    axis: int = field(compare=False)


Dims = tuple[int | Size, ...]
Declared = Mapping[str | None, ir.Shape | None]


def declared_shapes(model: ir.Model) -> Declared:
    return {value.name: value.shape for value in all_values(model)}


class Shapes:
    """What ONNX infers for a model, whose values must have unique names.

    Files often declare the sizes of an example for axes that are dynamic. So `declared`, which has
    their shapes by name, gives only what cannot be inferred.
    """

    def __init__(self, model: ir.Model, declared: Declared) -> None:
        self._model, self._declared = model, declared

    @functools.cached_property
    def _inferred(self) -> dict[str | None, ir.Value]:
        try:
            inferred = infer_shapes(_without_declarations(self._model), through_values=True)
        except ValueError as error:
            raise Refusal(f"is in a graph whose shapes ONNX cannot infer: {error}") from error
        return {value.name: value for value in all_values(inferred)}

    def dtype(self, value: ir.Value) -> ir.DataType:
        if dtype := declared_dtype(self._inferred.get(value.name, value)) or declared_dtype(value):
            return dtype
        raise Refusal(f"reads {value.name!r}, which the file does not state to be a tensor")

    def dims(self, value: ir.Value, *aliases: ir.Value) -> Dims:
        """Return a value's shape. `aliases` have the same one, and may declare its rank."""
        shape = self._shape(value)
        if shape is None:
            shapes = (self._declared.get(each.name) for each in (value, *aliases))
            if (rank := next((len(each) for each in shapes if each is not None), None)) is None:
                raise Refusal(f"reads {value.name!r}, whose shape the file does not state")
            shape = [UNNAMED] * rank
        return tuple(
            n if isinstance(n, int) else Size(f"{value.name}:{i}" if n == UNNAMED else n, value, i)
            for i, n in enumerate(shape)
        )

    def sizes(self, value: ir.Value) -> tuple[int, ...]:
        """Return a value's shape as a Reshape takes it, with -1 for a dynamic axis."""
        dims = self.completed(self.dims(value), value)
        return tuple(size if isinstance(size, int) else -1 for size in dims)

    def completed(self, dims: Dims, *aliases: ir.Value) -> Dims:
        """Fill in the sizes of a step's tensor that ONNX cannot infer, from values of its shape.

        A matrix that multiplies one of them gives the width, and what they declare the rest.
        """
        hints: list[Sequence[object]] = [[width] for x in aliases for width in self._widths(x)]
        hints += [list(shape) for x in aliases if (shape := self._declared.get(x.name))]
        of_inputs = {n for x in self._model.graph.inputs for n in self._shape(x) or ()}

        def size(axis: int) -> int | Size:
            own = dims[axis]
            if isinstance(own, int):
                return own
            stated = (hint[axis] for hint in hints if len(hint) == len(dims) or axis == -1)
            is_open = own.name not in of_inputs or (axis == -1 and len(dims) > 1)
            return next((n for n in stated if is_open and isinstance(n, int) and n > 0), own)

        sizes = list(map(size, range(-len(dims), 0)))
        # A size that is declared in place of the only dynamic axis may be an example's batch.
        if any(isinstance(n, str) for n in of_inputs) and all(isinstance(n, int) for n in sizes):
            for axis, own in enumerate(dims[:-1]):
                if isinstance(own, Size) and sizes[axis] not in (1, *of_inputs):
                    return (*sizes[:axis], own, *sizes[axis + 1 :])
        return tuple(sizes)

    def input_axes(self, sizes: Iterable[Size]) -> dict[str, Size]:
        """Return the inputs' axes that these are known to equal, by their names in the file."""
        shapes = ((self._shape(size.value) or (), size.axis) for size in sizes)
        wanted = {shape[axis] for shape, axis in shapes if axis < len(shape)}
        return {
            name: Size(name, value, axis)
            for value in self._model.graph.inputs
            for axis, (name, inferred) in enumerate(
                zip(declared_shape(value) or (), self._shape(value) or (), strict=False)
            )
            if isinstance(name, str) and inferred in wanted
            if name != UNNAMED and not name.startswith(_MADE_UP)
        }

    def forget_examples(self, values: Iterable[ir.Value]) -> None:
        """Remove the declared sizes that cannot be inferred, but for widths."""
        for value in values:
            if value.shape and value.producer() and not value.is_graph_output():
                copy = self._inferred.get(value.name)
                inferred = dict(enumerate((copy and declared_shape(copy)) or ()))
                *sizes, width = value.shape
                kept = [
                    None if isinstance(n, int) and n != inferred.get(axis) else n
                    for axis, n in enumerate(sizes)
                ]
                value.shape = ir.Shape([*kept, width])

    def _widths(self, value: ir.Value) -> Iterator[int | str]:
        for node, index in value.uses():
            is_product = is_onnx_op(node, "MatMul", "Gemm") and index == 0
            if is_product and not node.attributes.get_int("transA") and (b := operand(node, 1)):
                matrix = self._shape(b) or ()
                if len(matrix) == 2:
                    yield matrix[bool(node.attributes.get_int("transB"))]

    def _shape(self, value: ir.Value) -> Shape | None:
        return declared_shape(self._inferred.get(value.name, value))


def _without_declarations(model: ir.Model) -> ir.Model:
    model = model.clone()
    g = Editor(model)
    for node in list(model.graph.all_nodes()):
        if node.domain == DOMAIN:
            _stand_in_for(g, node)
        elif is_move(node) or node.op_type.startswith("Reduce"):
            _store_arguments(g, node)
    for value in all_values(model):
        if value.producer() and isinstance(value.type, ir.TensorType):
            value.shape = None
    # Some exporters give all dynamic axes one name, which would make them seem equal.
    for value in model.graph.inputs:
        if not value.is_initializer() and (shape := declared_shape(value)) is not None:
            value.shape = ir.Shape(n if isinstance(n, int) else g.name("axis") for n in shape)
    return model


def _store_arguments(g: Editor, node: ir.Node) -> None:
    """Store a node's constant axes and bounds in its own graph, where ONNX sees them."""
    g.before(node)
    for index, value in enumerate(node.inputs):
        if value is None or value in data_of(node):
            continue
        is_seen = value.graph is node.graph and constant(value) is not None
        if not is_seen and (array := g.compute(value)) is not None:
            node.replace_input_with(index, g.weight(array))


def _stand_in_for(g: Editor, node: ir.Node) -> None:
    """Replace one of trtrnn's nodes with standard ones whose outputs have the same shapes."""
    op, inputs = core().nodes[node.op_type], list(filter(None, node.inputs))
    g.before(node)
    for output, rule in zip(node.outputs, op.rules(attributes_of(node, op))[1], strict=True):
        sizes = []
        for axis in rule.axes:
            size = g.ints(axis.factor)
            if axis.input >= 0:
                given = g("Shape", inputs[axis.input], start=axis.axis, end=axis.axis + 1)
                size = given if axis.factor == 1 else g("Mul", given, size)
            sizes.append(size)
        zero = ir.tensor(np.zeros(1, (output.dtype or ir.DataType.FLOAT).numpy()))
        replace(output, g("ConstantOfShape", g("Concat", *sizes, axis=0), value=zero))
    remove(node)
