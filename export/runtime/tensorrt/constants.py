"""Checking the values that a build gives to inputs, and storing them in the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from trtrnn.export.base.specs import Arrays, TensorSpec, fits, shape_text

# An engine's record has little room, so it only describes a constant with more elements.
_MOST_RECORDED = 16


def checked_constants(
    inputs: Sequence[TensorSpec], constants: Mapping[str, ArrayLike] | None
) -> Arrays:
    """Return each value with its input's type and rank."""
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
    """Only the rounding of a fraction to the input's precision may be lost."""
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
    elif cast.tolist() != given.tolist():  # Python compares large integers and floats exactly
        if spec.dtype.kind == "b":
            raise ValueError(f"{what} must be true or false, got {shown}")
        limits = np.iinfo(spec.dtype)
        raise ValueError(
            f"{what} must be {spec.dtype}, whole and from {limits.min} to {limits.max}, got {shown}"
        )
    return cast


def _shaped(spec: TensorSpec, array: NDArray[Any]) -> NDArray[Any]:
    """A lone number also serves for an input of one element, such as a (1,) speed."""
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
    """Turn these inputs into weights, and also those with a default, as TensorRT does."""
    graph = model.graph
    for value in list(graph.inputs):
        if value.name in constants:
            value.const_value = ir.tensor(constants[value.name], name=value.name)
            value.shape = ir.Shape(constants[value.name].shape)
            graph.register_initializer(value)
        if value.is_initializer():
            graph.inputs.remove(value)
    model.ir_version = max(model.ir_version, 4)  # before it, every weight had to be an input


def constant_entries(constants: Arrays) -> dict[str, Any]:
    """Return them for an engine's record, which is JSON and so has no infinity."""
    return {
        name: array.tolist()
        if array.size <= _MOST_RECORDED and np.isfinite(array).all()
        else f"{array.dtype} {shape_text(array.shape)}"
        for name, array in constants.items()
    }
