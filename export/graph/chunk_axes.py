"""Finding the outputs' time axes in a file that takes chunks of one fixed length."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from trtrnn.export.graph.declarations import output_specs
from trtrnn.export.graph.onnx_api import infer_shapes
from trtrnn.export.graph.queries import all_values
from trtrnn.export.graph.structure import read_structure


def growing_axes(path: Path, time_axes: Mapping[str, int]) -> dict[str, int]:
    """Return the axis of each output that would grow if the inputs' time axes were longer.

    An output is left out if a constant shape or an unknown operator hides that.
    """
    short, long = (_output_shapes(path, time_axes, factor) for factor in (1, 2))
    found = {}
    for name in short.keys() & long.keys():
        pairs = enumerate(zip(short[name], long[name], strict=False))
        axes = [i for i, (a, b) in pairs if isinstance(a, int) and isinstance(b, int) and a < b]
        if len(axes) == 1:
            found[name] = axes[0]
    return found


def _output_shapes(
    path: Path, time_axes: Mapping[str, int], factor: int
) -> dict[str, tuple[int | str, ...]]:
    with contextlib.suppress(ValueError):
        model = read_structure(path)
        for value in all_values(model):
            if value.is_initializer() or value.shape is None:
                continue
            if value not in model.graph.inputs:
                value.shape = None
                continue
            axis = time_axes.get(str(value.name))
            sizes = (n if isinstance(n, int) and n >= 0 else 1 for n in value.shape)
            value.shape = ir.Shape([n * factor if i == axis else n for i, n in enumerate(sizes)])
        model = infer_shapes(model, through_values=True)
        return {spec.name: tuple(spec.shape or ()) for spec in output_specs(model)}
    return {}
