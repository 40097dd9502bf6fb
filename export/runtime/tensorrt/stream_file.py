"""Keeping in an engine what its ONNX file says about streaming.

An engine's record has room for about 500 first values of states. A stream's record that does not
fit goes into a file beside the engine, since TensorRT may refuse a plan with anything appended.
"""

import dataclasses
import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trtrnn.export.base.specs import TensorSpec
from trtrnn.export.graph.stream_clues import StreamClues, guess_clues
from trtrnn.export.graph.stream_record import StreamRecord, read_stream_record

# An engine's record has this in the place of a stream's record that is in the other file.
BESIDE = "beside"


def stream_file(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.stream.json")


def write_stream_file(engine: Path, plan: Any, metadata: Mapping[str, str]) -> None:
    """Write a stream's record, with a checksum that ties it to the engine's bytes."""
    text = json.dumps({"engine_crc32": zlib.crc32(plan), "metadata": metadata}, indent=1)
    stream_file(engine).write_text(text, encoding="utf-8")


def stream_record_of(engine: Path, record: Mapping[str, Any] | None) -> StreamRecord | None:
    """Return the stream's record of an engine that has this record of its own, or none at all."""
    file = stream_file(engine)
    stored: Any = record.get("stream") if record else BESIDE if file.is_file() else None
    if stored != BESIDE:
        return read_stream_record(stored or {})
    if not file.is_file():
        raise FileNotFoundError(
            f"{engine} keeps the first values of its states in {file}, which is missing. Copy it "
            "along with the engine, or build again."
        )
    try:
        content = json.loads(file.read_bytes())
        checksum, metadata = content["engine_crc32"], dict(content["metadata"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged. Copy it or build the engine again.") from error
    if checksum == zlib.crc32(engine.read_bytes()):
        return read_stream_record(metadata)
    if record:
        raise ValueError(f"{file} belongs to another engine than {engine}. Build it again.")
    return None


def engine_clues(record: Mapping[str, Any] | None, inputs: Sequence[TensorSpec]) -> StreamClues:
    """Return what the graph of an engine with no stream's record showed. Older ones kept less."""
    stored = (record or {}).get("stream_clues")
    clues = guess_clues(inputs) if stored is None else StreamClues(**stored)
    return dataclasses.replace(clues, successors=(record or {}).get("successors") or {})
