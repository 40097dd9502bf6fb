"""Writing one model, with its config and libraries, into a Triton repository."""

import contextlib
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from trtrnn.export.base.files import existing_file, staging, writing
from trtrnn.export.runtime.loading import is_engine
from trtrnn.export.runtime.tensorrt.record import tensor_entries
from trtrnn.export.tools.triton.backends import Request, for_engine, for_onnx
from trtrnn.export.tools.triton.config import as_text


def write_model(
    file: Path,
    repository: Path,
    *,
    name: str | None,
    version: int,
    states: Mapping[str, str] | None,
    max_batch_size: int | None,
    plugins: Sequence[str],
    mount: PurePath | None,
) -> dict[str, Any]:
    """Write one version of a model, leave the rest of the repository alone, and return a report.

    `states` maps each state's input to its output, or is None to have them found.
    `mount` is the repository's path on the server, if that differs.
    """
    name = re.sub(r"[^\w.-]|^\.", "_", file.stem) if name is None else name
    if not re.fullmatch(r"[\w-][\w.-]*", name):
        raise ValueError(f"the name must have only letters, digits, _, - and ., got {name!r}")
    if mount and not mount.is_absolute():
        raise ValueError(f"--mount must be an absolute path, got {mount}")
    root, folder = mount or repository.resolve(), repository / name
    request = Request(existing_file(file), root / name, states, max_batch_size, plugins)
    deployment = (for_engine if is_engine(file) else for_onnx)(request)
    config = as_text({"name": name, **deployment.config})
    names = [library.name for library in deployment.libraries]
    if len(set(names)) < len(names):
        raise ValueError(f"the plugins' files must have distinct names, got {names}")

    interface = deployment.interface

    # Files move into place in reverse order, so the config appears only after the model's files.
    with contextlib.ExitStack() as moves:
        staged = moves.enter_context(staging(folder / "config.pbtxt"))
        staged.write_text(config, encoding="utf-8")
        for library in deployment.libraries:
            with writing(folder / library.name):
                shutil.copyfile(library, staged.with_name(library.name))
        for state, file_name in interface.initial_files.items():
            target = moves.enter_context(staging(folder / "initial_state" / file_name))
            target.write_bytes(interface.carried.initial[state].tobytes())
        for file_name, write in deployment.files.items():
            write(moves.enter_context(staging(folder / str(version) / file_name)))

    return {
        "path": str(folder),
        "backend": deployment.config["backend"],
        "max_batch_size": interface.max_batch_size,
        "inputs": tensor_entries(interface.requested),
        "outputs": tensor_entries(interface.returned),
        "states": dict(interface.states),
        "unpaired": dict(interface.carried.warnings),
        "runs_backwards": interface.carried.runs_backwards,
        "needs": list(deployment.needs),
        "command": shlex.join(["tritonserver", f"--model-repository={root}", *deployment.flags]),
    }
