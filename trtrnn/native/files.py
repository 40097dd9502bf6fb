"""Find the compiled libraries and the C header."""

import importlib.metadata
from pathlib import Path

# Other programs load or include these files. The keys are the names that `trtrnn paths` takes.
_FOR_OTHERS = {
    "core": "libtrtrnn.so",
    "header": "trtrnn.h",
    "onnxruntime": "libtrtrnn_onnxruntime.so",
    "tensorrt": "libtrtrnn_tensorrt.so",
    "tensorrt-register": "libtrtrnn_tensorrt_register.so",
}


def library_path(name: str) -> Path:
    """Return the path of the installed lib{name}.so, or raise ImportError if there is none."""
    file = f"lib{name}.so"
    beside = Path(__file__).with_name(file)
    if beside.is_file():
        return beside
    # In an editable install, or when Python runs in the checkout, this module is in the source tree
    # and the libraries are in site-packages.
    for distribution in importlib.metadata.distributions(name="trtrnn"):
        installed = Path(str(distribution.locate_file(f"trtrnn/native/{file}")))
        if installed.is_file():
            return installed
    raise ImportError(f"{file} has not been built. In the trtrnn checkout, run: pip install .")


def installed_files() -> dict[str, Path | None]:
    """Return the path of each file that other programs load or include, or None if it is missing.

    The TensorRT libraries exist only if the install found TensorRT's headers.
    """
    folder = library_path("trtrnn").parent
    paths = {name: folder / file for name, file in _FOR_OTHERS.items()}
    return {name: path if path.is_file() else None for name, path in paths.items()}
