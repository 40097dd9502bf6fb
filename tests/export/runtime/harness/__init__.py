"""C++ that stands in for a GPU host, so that the real adapters run on the emulated core."""

import subprocess
from pathlib import Path

from tests.simt.build import built
from tests.support.plugin import STREAM

HERE = Path(__file__).parent
PLUGINS = HERE.parents[3] / "plugins"


def compile_harness(name, folder, sources, *flags):
    library, core = folder / f"lib{name}.so", built("libplain.so")
    files = [HERE / f"{name}.cpp", *(PLUGINS / source for source in sources), core]
    options = ["-std=c++20", "-shared", "-fPIC", f"-I{PLUGINS}", f"-DSTREAM={STREAM}", *flags]
    link = ["-Wl,--no-undefined,-Bsymbolic", f"-Wl,-rpath,{core.parent}", "-o", library]
    subprocess.run(["c++", *options, *files, *link], check=True)
    return library
