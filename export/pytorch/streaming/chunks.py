"""Running a whole sequence through a streaming file in chunks of uneven sizes, to check it."""

import itertools
from collections import defaultdict

import numpy as np

from trtrnn.export.base.specs import Arrays
from trtrnn.export.graph.stream_record import StreamRecord
from trtrnn.export.runtime.runner import Runner

# The lengths of the chunks, in units of the shortest that is allowed.
_LENGTHS = (1, 2, 1, 1, 5, 3, 1, 17, 2, 64)


def run_in_chunks(runner: Runner, inputs: Arrays, record: StreamRecord) -> Arrays:
    """Return what the model returns for these inputs, which may include its own first state."""
    stream, axes = runner.stateful(record.states), record.time_axes
    first = stream.state
    given = {name: inputs[name] for name in record.states if name in inputs}
    if any(np.any(array != first[name]) for name, array in given.items() if array.size):
        rows = min(
            (inputs[n].shape[a] for n, a in record.batch_axes.items() if n in inputs), default=1
        )
        for name in first.keys() & record.batch_axes:
            first[name] = first[name].repeat(rows, record.batch_axes[name])
        stream.state = first | given

    units = {name: record.multiples.get(name, 1) for name in stream.input_names if name in axes}
    total = min((inputs[name].shape[axes[name]] // unit for name, unit in units.items()), default=1)
    ends = itertools.takewhile(total.__gt__, itertools.accumulate(itertools.cycle(_LENGTHS)))
    results = defaultdict(list)
    for start, stop in itertools.pairwise([0, *ends, total]):
        chunk = {name: inputs[name] for name in stream.input_names}
        for name, unit in units.items():
            chunk[name] = chunk[name].take(range(start * unit, stop * unit), axes[name])
        for name, array in stream.run(chunk).items():
            results[name].append(array)
    outputs = {n: np.concatenate(a, axes[n]) if n in axes else a[-1] for n, a in results.items()}
    return outputs | {record.states[name]: array for name, array in stream.state.items()}
