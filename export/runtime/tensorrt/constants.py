"""Checking the values that a build gives to inputs, and storing them in the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from trtrnn.export.base.specs import Arrays, TensorSpec, fits, shape_text

# An engine's record has little room, so of a constant with more elements than this it holds only
# the type and shape.
_MOST_RECORDED = 16


def checked_constants(
    inputs: Sequence[TensorSpec], constants: Mapping[str, ArrayLike] | None
) -> Arrays:
    """Return each constant as an array with its input's type and rank, or raise why it is not."""
    if constants is None:
        return {}
    if not isinstance(constants, Mapping):
        raise TypeError(f"constants must be a dict such as {{'sr': 16000}}, got {constants!r}")
    specs = {spec.name: spec for spec in inputs}
    for name in constants:
        if name not in specs:
            raise ValueError(f"a constant must be one of the inputs {list(specs)}, got {name!r}")
    return {name: _shaped(specs[name], _typed(specs[name], v)) for name, v in constants.items()}


def _typed(spec: TensorSpec, value: ArrayLike) -> NDArray[Any]:
    """Cast the value to the input's type. Rounding a float is allowed, and no other loss is."""
    what = f"the constant {spec.name!r}"
    try:
        given = np.asarray(value)
    except ValueError:
        raise ValueError(f"{what} must have rows of one length, got {value!r}") from None
    shown = given.tolist() if given.size <= _MOST_RECORDED else f"other {given.dtype} values"
    # NumPy keeps an integer beyond 64 bits as an object.
    if given.dtype == object and all(isinstance(item, int) for item in given.flat):
        raise ValueError(f"{what} is out of the range of {spec.dtype}, got {shown}")
    if not np.can_cast(given.dtype, np.float64):
        raise TypeError(f"{what} must be a number or an array of {spec.dtype}, got {value!r}")
    with np.errstate(all="ignore"):
        cast = given.astype(spec.dtype)
    if spec.dtype.kind not in "iub":
        if not np.array_equal(np.isfinite(cast), np.isfinite(given)):
            raise ValueError(f"{what} is out of the range of {spec.dtype}, got {shown}")
    elif cast.tolist() != given.tolist():  # Python compares integers with floats exactly.
        if spec.dtype.kind == "b":
            raise ValueError(f"{what} must be true or false, got {shown}")
        limits = np.iinfo(spec.dtype)
        raise ValueError(
            f"{what} must be {spec.dtype}, whole and from {limits.min} to {limits.max}, got {shown}"
        )
    return cast


def _shaped(spec: TensorSpec, array: NDArray[Any]) -> NDArray[Any]:
    """Check the array's shape. A scalar is reshaped for an input that can have one element."""
    if spec.shape is None:
        return array
    if array.ndim == 0 and fits(ones := (1,) * len(spec.shape), spec.shape):
        return array.reshape(ones)
    if not fits(array.shape, spec.shape):
        raise ValueError(
            f"the constant {spec.name!r} must have the shape {shape_text(spec.shape)}, "
            f"got {shape_text(array.shape)}"
        )
    return array


def store_constants(model: ir.Model, constants: Arrays) -> None:
    """Turn these inputs into weights. As in TensorRT, an input with a default becomes one too."""
    graph = model.graph
    for value in graph.inputs:
        if value.name in constants:
            value.const_value = ir.tensor(constants[value.name], name=value.name)
            value.shape = ir.Shape(constants[value.name].shape)
            graph.register_initializer(value)
    RemoveInitializersFromInputsPass()(model)
    # Before IR version 4, every weight had to be an input.
    model.ir_version = max(model.ir_version, 4)


def constant_entries(constants: Arrays) -> dict[str, Any]:
    """Return the constants for an engine's record, which is JSON and so has no infinity."""
    return {
        name: array.tolist()
        if array.size <= _MOST_RECORDED and np.isfinite(array).all()
        else f"{array.dtype} {shape_text(array.shape)}"
        for name, array in constants.items()
    }
