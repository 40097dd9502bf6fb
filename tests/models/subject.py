"""A published model under test, and the comparison of an ONNX file with it.

Nothing here uses trtrnn, so the exporter's own verification has no say in the result.
"""

import numpy as np
import onnxruntime
import torch
from torch.utils import _pytree as pytree

# These are (time, batch). A recipe may scale time, as from frames to samples.
EXAMPLE = 20, 3
SHORT, OTHER, LONG = (7, 1), (33, 5), (1000, 2)

# An error is relative to the output's largest value.
TOLERANCE = 1e-3


class Frozen(Exception):
    """The file gives time or batch as a number."""


class Wrong(Exception):
    """The file does not load, does not run, or differs from PyTorch."""


def tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Subject:
    def __init__(self, recipe):
        self._recipe = recipe
        self._arguments = recipe.make()[1]
        # These come before any export, so that a faulty recipe is not held against an exporter.
        model = self.model()
        with torch.no_grad():
            self._expected = {
                size: [tensor.numpy().copy() for tensor in tensors(model(*self.arguments(*size)))]
                for size in (EXAMPLE, SHORT, OTHER, LONG)
            }

    def model(self):
        """Return a new model with the same weights, and with no state cached by earlier calls."""
        torch.manual_seed(0)
        model = self._recipe.make()[0].eval()
        norms = [m for m in model.modules() if isinstance(m, torch.nn.modules.batchnorm._BatchNorm)]
        if norms:
            # With its initial statistics, a deep network's output barely depends on its input.
            for norm in norms:
                norm.train().momentum = 1.0
            with torch.no_grad():
                model(*self.arguments(*OTHER))
        return model.eval()

    def arguments(self, time, batch):
        torch.manual_seed(time + batch)
        return self._arguments(time, batch)

    def shapes(self, time, batch):
        return [tensor.shape for tensor in tensors(self.arguments(time, batch))]

    def varying_axes(self):
        """Return, for each tensor among the arguments, the axes that follow time or batch."""
        return [
            [axis for axis in range(len(one)) if one[axis] != other[axis]]
            for one, other in zip(self.shapes(*EXAMPLE), self.shapes(*OTHER), strict=True)
        ]

    def compare(self, path, options, names=None):
        """Raise `Frozen` or `Wrong`, or return the largest error.

        `names` are those given to the arguments' tensors, if the file may lack some of them.
        """
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise Wrong(f"does not load: {error}") from error
        declared = {spec.name: spec.shape for spec in session.get_inputs()}
        names = names or list(declared)
        if len(names) != len(self.varying_axes()):
            raise Wrong(f"has the inputs {names}, for {len(self.varying_axes())} tensors")
        for name, axes in zip(names, self.varying_axes(), strict=True):
            if name in declared and any(isinstance(declared[name][axis], int) for axis in axes):
                raise Frozen(f"{name} is {declared[name]}, and axes {axes} should be dynamic")

        errors = []
        for size, expected in self._expected.items():
            given = zip(names, tensors(self.arguments(*size)), strict=True)
            feed = {name: tensor.numpy().copy() for name, tensor in given if name in declared}
            try:
                pairs = zip(session.run(None, feed), expected, strict=True)
                errors += [_error(*pair) for pair in pairs]
            except Exception as error:
                raise Wrong(f"at {size}: {error}") from error
        return max(errors)


def _error(actual, expected):
    if actual.shape != expected.shape:
        raise ValueError(f"an output is {actual.shape}, and should be {expected.shape}")
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    error = float(np.abs(actual - expected).max() / (np.abs(expected).max() or 1))
    if not error <= TOLERANCE:
        raise ValueError(f"an output differs by {error:.2g}")
    return error
