"""Finding the compiled libraries."""

import importlib.metadata
from pathlib import Path

# What other programs load or include, by the names that `trtrnn paths` takes.
_FOR_OTHERS = {
    "core": "libtrtrnn.so",
    "header": "trtrnn.h",
    "onnxruntime": "libtrtrnn_onnxruntime.so",
    "tensorrt": "libtrtrnn_tensorrt.so",
    "tensorrt-register": "libtrtrnn_tensorrt_register.so",
}


def library_path(name: str) -> Path:
    """The installed lib{name}.so."""
    file = f"lib{name}.so"
    beside = Path(__file__).with_name(file)
    if beside.is_file():
        return beside
    # In an editable install, or run from the checkout, the sources and the libraries lie apart.
    for distribution in importlib.metadata.distributions(name="trtrnn"):
        installed = Path(str(distribution.locate_file(f"trtrnn/native/{file}")))
        if installed.is_file():
            return installed
    raise ImportError(f"{file} has not been built. In the trtrnn checkout, run: pip install .")


def installed_files() -> dict[str, Path | None]:
    """The TensorRT libraries are None unless the install found TensorRT's headers."""
    folder = library_path("trtrnn").parent
    paths = {name: folder / file for name, file in _FOR_OTHERS.items()}
    return {name: path if path.is_file() else None for name, path in paths.items()}
