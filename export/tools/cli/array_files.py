"""Reading the user's .npy and .npz files."""

import contextlib
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from trtrnn.export.base.files import existing_file
from trtrnn.export.base.specs import Arrays


def read_arrays(path: Path, name: str = "") -> Arrays:
    """Return the arrays of a .npz file by their names, or that of a .npy file under `name`."""
    not_arrays = f"{path} is not a .npy or .npz file of numbers, or is cut short"
    with existing_file(path).open("rb") as file:
        is_single = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
        file.seek(0)
        if is_single:
            with _blaming(f"{not_arrays}: cannot read {repr(name) if name else 'its array'}"):
                return {name: _array_in(file)}
        with _blaming(not_arrays + (f": cannot read {name!r}" if name else "")):
            archive = zipfile.ZipFile(file)
        arrays = {}
        for entry in archive.namelist():
            key = entry.removesuffix(".npy")
            with _blaming(f"{not_arrays}: cannot read {key!r}"), archive.open(entry) as member:
                arrays[key] = _array_in(member)
        return arrays


def _array_in(file: IO[bytes]) -> NDArray[Any]:
    array = np.lib.format.read_array(file, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), "C")


@contextlib.contextmanager
def _blaming(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NumPy, zipfile and zlib raise errors with no other common base.
        raise ValueError(f"{message} ({' '.join(str(error).split())})") from error
