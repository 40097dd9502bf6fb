"""Checking that a stored tensor holds as much data as its shape and type need."""

import math

import onnx
import onnx_ir as ir

from trtrnn.export.base.specs import shape_text


def check_tensor(tensor: onnx.TensorProto) -> None:
    """Raise a ValueError that says what is wrong with the tensor, as in "has 3 bytes, and ..."."""
    if tensor.data_type not in set(ir.DataType) - {ir.DataType.UNDEFINED}:
        raise ValueError(f"has the unknown element type {tensor.data_type}")
    if any(size < 0 for size in tensor.dims):
        raise ValueError(f"has the shape {shape_text(tensor.dims)}")
    dtype, count = ir.DataType(tensor.data_type), math.prod(tensor.dims)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        found, needed, unit = external_range(tensor)[2], _bytes_of(tensor), "bytes"
    elif tensor.HasField("raw_data") and dtype != ir.DataType.STRING:
        found, needed, unit = len(tensor.raw_data), _bytes_of(tensor), "bytes"
    else:
        found = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype)))
        needed, unit = count * (2 if "COMPLEX" in dtype.name else 1), "values"
        if dtype != ir.DataType.STRING and dtype.bitwidth < 8 and found == _bytes_of(tensor):
            return  # Narrow types are packed, with a byte to each value.
    if found != needed:
        kind = f"{dtype.name.lower()} {shape_text(tensor.dims)}"
        raise ValueError(f"has {found} {unit}, and {kind} needs {needed}")


def external_range(tensor: onnx.TensorProto) -> tuple[str, int, int]:
    """Return the name of the file that holds an external tensor, and its offset and length."""
    entry = {pair.key: pair.value for pair in tensor.external_data}
    offset, length = entry.get("offset") or "0", entry.get("length") or "0"
    if not (offset.isdecimal() and length.isdecimal()):
        raise ValueError(f"has the offset {offset!r} and the length {length!r} in its file")
    return entry.get("location", ""), int(offset), int(length) or _bytes_of(tensor)


def _bytes_of(tensor: onnx.TensorProto) -> int:
    if tensor.data_type == ir.DataType.STRING:
        raise ValueError("holds strings, which cannot be in another file")
    return -(-math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8)
