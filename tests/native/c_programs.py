"""Compile and run the C programs in programs/."""

import subprocess
from pathlib import Path

import numpy as np

from trtrnn.native import library_path

PROGRAMS = Path(__file__).with_name("programs")
# These are the folders of trtrnn.h as it was first released, and as it is installed.
RELEASED_HEADER = Path(__file__).parents[1] / "stored" / "header_v1"
INSTALLED_HEADER = library_path("trtrnn").parent


def compile_program(name, header, library, folder):
    program = folder / name
    options = ["-std=c99", "-Wall", "-Wpedantic", "-Werror", f"-I{header}", "-o", program]
    link = [library, f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["cc", *options, PROGRAMS / f"{name}.c", *link], check=True)
    return program


def run_program(program, numbers, *arguments):
    """Pass numbers on standard input and return those printed, or raise the program's error."""
    text = " ".join(map(str, numbers))
    result = subprocess.run([program, *arguments], input=text, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"exit status {result.returncode}: {result.stderr}")
    return np.array(result.stdout.split(), float)
