"""Build the emulator's libraries and programs when a test first needs them."""

import fcntl
import functools
import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).parent
BUILD = SOURCE.parents[1] / "build" / "simt"


@functools.cache
def built(file):
    """Bring a library or a program up to date, and return its path."""
    BUILD.mkdir(parents=True, exist_ok=True)
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    with (BUILD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for arguments in (
            ["-G", "Ninja", "-S", SOURCE, "-B", BUILD],
            ["--build", BUILD, "--target", file],
        ):
            subprocess.run(["cmake", *arguments], check=True, env=environment)
    return BUILD / file
