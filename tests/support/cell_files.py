"""Files of hand-built programs, made without the exporter, and their results by the reference."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.programs import (
    gated_unit,
    leaky_sum,
    lstm,
    random_arrays,
    selective_scan,
    width_of,
)
from trtrnn.cell import reference
from trtrnn.cell.encoding import encode
from trtrnn.cell.program import Program
from trtrnn.native import DOMAIN, DOMAIN_VERSION


class Scan(NamedTuple):
    """A CellRecurrence node. If `shared`, its constants and h0 are weights, with one row."""

    program: Program
    reverse: bool = False
    shared: bool = True


# These have products in and around the loop, a second axis of state, and only elementwise work.
UNLIKE_SCANS = (
    Scan(lstm(3, 5)),
    Scan(gated_unit(4, 6), reverse=True, shared=False),
    Scan(selective_scan(3, 2), shared=False),
    Scan(leaky_sum(5)),
)


class CellFile:
    """A file with a node for each scan, side by side, and no functions."""

    def __init__(self, *scans, dtype=np.float32):
        self.scans, self.dtype = scans, np.dtype(dtype)

    def arrays(self, scan, steps, batch):
        """Return the inputs of a node. Those that are weights are the same at any size."""
        x, _, *per_row = random_arrays(scan.program, steps, batch)
        _, weight, *shared = random_arrays(scan.program, 1, 1, seed=1)
        constants, h0 = shared if scan.shared else per_row
        state = np.float64 if self.dtype == np.float64 else np.float32
        return {
            "x": x.astype(self.dtype),
            "weight": (weight if weight.size else np.zeros(1)).astype(self.dtype),
            "constants": (constants if scan.program.constants else np.zeros((1, 1))).astype(state),
            "h0": h0.astype(state),
        }

    def fed(self, scan):
        per_row = ["h0", *["constants"] * bool(scan.program.constants)]
        return ["x", *([] if scan.shared else per_row)]

    def inputs(self, steps, batch):
        return {
            f"{name}_{i}": self.arrays(scan, steps, batch)[name]
            for i, scan in enumerate(self.scans)
            for name in self.fed(scan)
        }

    def expected(self, steps, batch):
        return [
            result
            for scan in self.scans
            for result in reference.run(
                scan.program, *self.arrays(scan, steps, batch).values(), reverse=scan.reverse
            )
        ]

    def save(self, path, axes=("time", "batch")):
        def declared(name, like, width):
            dtype = helper.np_dtype_to_tensor_dtype(like.dtype)
            return helper.make_tensor_value_info(name, dtype, [*axes[3 - like.ndim :], width])

        nodes, inputs, outputs, weights = [], [], [], []
        for i, scan in enumerate(self.scans):
            arrays = self.arrays(scan, 1, 1)
            for name, array in arrays.items():
                if name in self.fed(scan):
                    inputs.append(declared(f"{name}_{i}", array, array.shape[-1]))
                else:
                    weights.append(numpy_helper.from_array(array, f"{name}_{i}"))
            outputs.append(declared(f"y_{i}", arrays["x"], width_of(scan.program.outputs)))
            outputs.append(declared(f"h_{i}", arrays["h0"], width_of(scan.program.states)))
            nodes.append(
                helper.make_node(
                    "CellRecurrence",
                    [f"{name}_{i}" for name in arrays],
                    [f"y_{i}", f"h_{i}"],
                    name=f"cell_{i}",
                    domain=DOMAIN,
                    program=encode(scan.program),
                    direction=int(scan.reverse),
                    plugin_namespace=DOMAIN,
                )
            )
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid(DOMAIN, DOMAIN_VERSION)]
        graph = helper.make_graph(nodes, "cells", inputs, outputs, weights)
        onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path)
        return path
