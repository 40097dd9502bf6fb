"""A small problem for each op of the table, and all of them as one ONNX model."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.fallbacks.attach import attach_functions
from trtrnn.native import DOMAIN, DOMAIN_VERSION, Attributes, DType, Op, Rule, core

# The hidden size, and the value of every option. The GPU's dense schedules take one each.
_VARIANTS = ((24, 0), (160, 0), (24, 1))

_STEPS, _BATCH, _OPSET, _IR_VERSION = 11, 3, 18, 8


class Case(NamedTuple):
    name: str
    op: Op
    attributes: Attributes
    inputs: Arrays
    outputs: dict[str, tuple[int, list[int]]]
    """The type and the shape of each."""


def make_cases(dtype: DType) -> list[Case]:
    random = np.random.default_rng(0)
    return [
        _case(f"{op.name}{index}", op, dtype, *variant, random)
        for op in core().nodes.values()
        for index, variant in enumerate(_VARIANTS)
    ]


def _case(
    name: str, op: Op, dtype: DType, hidden: int, option: int, random: np.random.Generator
) -> Case:
    attributes = tuple(
        (2, 1, 3) if spec.is_list else hidden if spec.name == "hidden_size" else option
        for spec in op.attributes
    )
    input_rules, output_rules = op.rules(attributes)
    # The first input's axes are free unless an attribute fixes them, and the rest follow from it.
    free = zip(input_rules[0].axes, (_STEPS, _BATCH, hidden), strict=True)
    shapes = [[axis.factor if axis.input < 0 else size for axis, size in free]]
    inputs = {
        f"{name}.{port.name}": _draw(port.name, rule, shapes, op.dtype_of(port, dtype), random)
        for port, rule in zip(op.inputs, input_rules, strict=True)
    }
    outputs = {
        f"{name}.{port.name}.out": (op.dtype_of(port, dtype), rule.shape(shapes))
        for port, rule in zip(op.outputs, output_rules, strict=True)
    }
    return Case(name, op, attributes, inputs, outputs)


def _draw(
    port: str, rule: Rule, shapes: list[list[int]], dtype: int, random: np.random.Generator
) -> NDArray[Any]:
    """Small enough that no recurrence blows rounding up."""
    shape = rule.shape(shapes)
    if dtype == DType.INT32:
        values = (random.random(shape) < 0.2).astype(float)
    elif port.startswith("weight"):
        values = random.uniform(-0.7, 0.7, shape) / math.sqrt(shape[-1])
    else:
        values = random.uniform(-0.5, 1, shape)
    return values.astype(helper.tensor_dtype_to_np_dtype(dtype))


def _node(case: Case) -> onnx.NodeProto:
    values: dict[str, Any] = {"plugin_namespace": DOMAIN}
    values.update(zip((spec.name for spec in case.op.attributes), case.attributes, strict=True))
    return helper.make_node(
        case.op.name, list(case.inputs), list(case.outputs), case.name, domain=DOMAIN, **values
    )


def as_model(cases: Sequence[Case]) -> onnx.ModelProto:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for case in cases
        for name, a in case.inputs.items()
    ]
    outputs = [
        helper.make_tensor_value_info(name, *spec)
        for case in cases
        for name, spec in case.outputs.items()
    ]
    model = helper.make_model(
        helper.make_graph(list(map(_node, cases)), "doctor", inputs, outputs),
        opset_imports=[
            helper.make_opsetid("", _OPSET),
            helper.make_opsetid(DOMAIN, DOMAIN_VERSION),
        ],
        ir_version=_IR_VERSION,
    )
    attach_functions(model)
    return model
