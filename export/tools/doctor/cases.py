"""Making small test problems for each node of the op table, and one ONNX model of them all."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtrnn.cell.encoding import encode
from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.export.graph.opset import IR_VERSION, OPSET
from trtrnn.export.tools.doctor.cells import dense_cell, elementwise_cell
from trtrnn.native import DOMAIN, DOMAIN_VERSION, Attributes, AttributeSpec, DType, Op, Rule, core

# Each variant is a hidden size, and the value of all other attributes. Between them they reach each
# of the GPU's dense schedules.
_VARIANTS = ((24, 0), (160, 0), (24, 1))
# These reach each type of weight, at a size at which the kernels read it as it is.
_LAYER_VARIANTS = ((40, 0), (40, 1), (40, 2))

_STEPS, _BATCH = 11, 3


class Case(NamedTuple):
    """One node, with its attributes and random inputs."""

    name: str
    op: Op
    attributes: Attributes
    inputs: Arrays
    outputs: dict[str, tuple[int, list[int]]]
    """The type and the shape of each output, by name."""


def make_cases(dtype: DType, *, with_layers: bool) -> list[Case]:
    """Return the cases of the plugins' nodes, and perhaps the layers', which need float32."""
    random, cases = np.random.default_rng(0), []
    for op in core().nodes.values():
        if op.is_layer and not with_layers:
            continue
        for index, (hidden, option) in enumerate(_LAYER_VARIANTS if op.is_layer else _VARIANTS):
            attributes = _attributes(op, hidden, option)
            cases.append(make_case(f"{op.name}{index}", op, attributes, dtype, random, hidden))
    return cases


def is_in_int8(case: Case) -> bool:
    return any(array.dtype == np.int8 for array in case.inputs.values())


def _attributes(op: Op, hidden: int, option: int) -> Attributes:
    def value(spec: AttributeSpec) -> int | tuple[int, ...]:
        if spec.name == "program":
            return encode((elementwise_cell if option and not op.is_layer else dense_cell)(hidden))
        wanted = hidden if spec.name in ("hidden_size", "input_size") else option
        return (2, 1, 3) if spec.is_list else min(max(wanted, spec.min), spec.max)

    return tuple(map(value, op.attributes))


def make_case(
    name: str, op: Op, attributes: Attributes, dtype: DType, random: np.random.Generator, width: int
) -> Case:
    """Draw inputs by the op's shape rules. `width` is the last axis, unless attributes fix it."""
    input_rules, output_rules = op.rules(attributes)
    # The first input's axes are free unless an attribute fixes them, and the rest follow from it.
    free = zip(input_rules[0].axes, (_STEPS, _BATCH, width), strict=True)
    shapes = [[axis.factor if axis.input < 0 else size for axis, size in free]]
    inputs = {
        f"{name}.{port.name}": _random_input(
            port.name, rule, shapes, op.dtype_of(port, dtype, attributes), random
        )
        for port, rule in zip(op.inputs, input_rules, strict=True)
    }
    outputs = {
        f"{name}.{port.name}.out": (op.dtype_of(port, dtype), rule.shape(shapes))
        for port, rule in zip(op.outputs, output_rules, strict=True)
    }
    return Case(name, op, attributes, inputs, outputs)


def _random_input(
    port: str, rule: Rule, shapes: list[list[int]], dtype: int, random: np.random.Generator
) -> NDArray[Any]:
    """Return values that are small enough for no recurrence to amplify rounding errors."""
    shape = rule.shape(shapes)
    if dtype == DType.INT32 and len(shape) == 1:  # These are lengths.
        values = random.uniform(0, max(shapes[0][:2]), shape)
    elif dtype == DType.INT32:
        values = (random.random(shape) < 0.2).astype(float)
    elif dtype == DType.INT8:
        values = random.uniform(-127, 127, shape)
    elif port.startswith("scale_"):
        values = random.uniform(0.3, 0.7, shape) / 127 / math.sqrt(shapes[0][2])
    elif port.startswith("weight"):
        inputs = shape[-1] if len(shape) > 1 else shapes[0][2]  # A cell's matrices are flat.
        values = random.uniform(-0.7, 0.7, shape) / math.sqrt(inputs)
    else:
        values = random.uniform(-0.5, 1, shape)
    return values.astype(ir.DataType(dtype).numpy())


def _node(case: Case) -> ir.Node:
    attributes: dict[str, Any] = {} if case.op.is_layer else {"plugin_namespace": DOMAIN}
    attributes.update(zip((spec.name for spec in case.op.attributes), case.attributes, strict=True))
    inputs = [ir.val(n, ir.DataType.from_numpy(a.dtype), a.shape) for n, a in case.inputs.items()]
    outputs = [ir.val(n, ir.DataType(dtype), shape) for n, (dtype, shape) in case.outputs.items()]
    return ir.node(case.op.name, inputs, attributes, domain=DOMAIN, outputs=outputs, name=case.name)


def as_model(cases: Sequence[Case]) -> ir.Model:
    """Return a model with one node for each case, and their fallback functions."""
    nodes = list(map(_node, cases))
    graph = ir.Graph(
        [value for node in nodes for value in node.inputs if value is not None],
        [value for node in nodes for value in node.outputs],
        nodes=nodes,
        name="doctor",
        opset_imports={"": OPSET, DOMAIN: DOMAIN_VERSION},
    )
    attach_functions(model := ir.Model(graph, ir_version=IR_VERSION))
    return model
