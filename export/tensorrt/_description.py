"""Describing an engine file."""

from collections.abc import Sequence
from typing import Any

from trtrnn.export._files import PathLike, existing_file
from trtrnn.export.tensorrt._engine import Engine
from trtrnn.export.tensorrt._record import (
    Record,
    profile_entries,
    read_record,
    report,
    tensor_entries,
)


def describe_engine(path: PathLike, plugins: Sequence[PathLike] = ()) -> dict[str, Any]:
    """What `trtrnn build --json` printed. Only an engine from another tool needs a GPU for it."""
    file = existing_file(path)
    record = read_record(file)
    if record is None:
        engine = Engine(file, plugins, None, purpose="Reading an engine that trtrnn did not build")
        record = Record(
            backend=engine.trt.__name__,
            version=engine.trt.__version__,
            compute_capabilities=[],
            inputs=tensor_entries(engine.inputs),
            outputs=tensor_entries(engine.outputs),
            profiles=profile_entries(engine.profiles),
            plugins=[],
            plugin_layers=None,
            function_layers=None,
        )
    return report(file, record)
