"""The record in a file of the sizes that its free axes had in the exporter's example.

It covers the input axes that are dynamic, but are neither time nor batch, such as one that counts
layers. A command that needs a size for such an axis, and is given none, takes the recorded one.
"""

import json
from collections.abc import Mapping

import onnx_ir as ir

# Stored files have this key in their metadata, so it must not change.
_KEY = "trtrnn.example_sizes"


def record_example_sizes(model: ir.Model, sizes: Mapping[str, int]) -> None:
    if sizes:
        model.metadata_props[_KEY] = json.dumps(dict(sizes), sort_keys=True)


def example_sizes(model: ir.Model) -> dict[str, int]:
    """Return the recorded size of each axis by its name. Most files record none."""
    text = model.metadata_props.get(_KEY, "{}")
    try:
        sizes = json.loads(text)
    except ValueError:
        sizes = None
    if not isinstance(sizes, dict) or not all(type(n) is int and n >= 0 for n in sizes.values()):
        raise ValueError(f"the metadata {_KEY!r} must map axes to sizes in JSON, got {text!r}")
    return sizes
