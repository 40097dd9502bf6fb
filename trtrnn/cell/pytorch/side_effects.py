"""What a step does besides returning: keeping tensors, and drawing numbers in Python."""

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from trtrnn.cell.errors import Refusal
from trtrnn.cell.pytorch.guard import reachable_tensors
from trtrnn.cell.pytorch.tracing import Step, Trace
from trtrnn.cell.pytorch.weights import storage_of


def kept_rows(step: Step, trace: Trace) -> list[str]:
    """Return the paths from the step to those tensors of this trace that have rows.

    Other tensors are harmless, such as the weight that the hook of `weight_norm` assigns.
    """
    reached = reachable_tensors(step, trace.calls).items()
    return [path for path, t in reached if _is_from(trace, t) and trace.lowering.has_rows(t)]


@contextlib.contextmanager
def undoing_assignments(trace: Trace) -> Iterator[None]:
    """On leaving, restore the attributes and buffers that hold tensors of the trace."""
    try:
        yield
    finally:
        for module, attributes, buffers in trace.calls.modules.values():
            own = vars(module)
            for now, before in ((own, attributes), (own.get("_buffers", {}), buffers)):
                for name in [name for name, item in now.items() if _is_from(trace, item)]:
                    if name in before:
                        now[name] = before[name]
                    else:
                        del now[name]


@contextlib.contextmanager
def refusing_python_draws(trace: Trace) -> Iterator[None]:
    before = generator_states()
    yield
    # Another thread may have drawn meanwhile, so the step's code must name a generator too.
    if generator_states() != before and not trace.calls.names.isdisjoint(random.__all__):
        raise Refusal(
            "draws random numbers in Python. Draw them before the scan, and pass them in xs"
        )


def generator_states() -> tuple[object, ...]:
    """Return the states of Python's and NumPy's global generators, in a form that compares."""
    return random.getstate(), pickle.dumps(np.random.get_state())


def _is_from(trace: Trace, item: object) -> bool:
    return type(item) is Tensor and storage_of(item) in trace.recorder.made
