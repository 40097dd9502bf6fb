"""Read the installed kernels' machine code for compute capability 9.0."""

import importlib.metadata
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

INSTRUCTION_BYTES = 16


class Instruction(NamedTuple):
    text: str
    control: int  # The upper 64 bits hold the scheduling information.

    @property
    def counter(self):
        """Return which of the six scoreboard counters tracks this instruction's result."""
        return self.control >> 46 & 7

    def waits_for(self, counter):
        return self.control >> 52 + counter & 1


def readable(symbols):
    """Demangle symbols into names such as `polling<LstmForward<float, false>, 2, 4, float>`."""
    names = subprocess.check_output(["c++filt", "-p"], input="\n".join(symbols), text=True)
    return re.sub(r"trtrnn::(cuda::)?", "", names).splitlines()


def tool(name):
    package = importlib.metadata.distribution(f"nvidia-cuda-{name}")
    return Path(package.locate_file(f"nvidia/cu13/bin/{name}"))


def architectures(library):
    """Return the compute capabilities, such as "90", for which the library has machine code."""
    listed = subprocess.check_output([tool("cuobjdump"), "--list-elf", library], text=True)
    return set(re.findall(r"sm_(\d+)", listed))


def disassembled(library):
    """Return the instructions of each kernel, by name."""
    environment = os.environ | {"NVDISASM_PATH": str(tool("nvdisasm").parent)}
    command = [tool("cuobjdump"), "-sass", "-arch=sm_90", library]
    text = subprocess.check_output(command, env=environment, text=True)
    _, *parts = re.split(r"Function : (\w+)", text)
    pattern = re.compile(r"/\*\w+\*/ +([^;\n]*); +/\* 0x\w+ \*/\s+/\* 0x(\w+) \*/")
    return {
        name: [Instruction(text, int(control, 16)) for text, control in pattern.findall(body)]
        for name, body in zip(readable(parts[::2]), parts[1::2], strict=True)
    }


def places(code, pattern):
    return [i for i, instruction in enumerate(code) if re.search(pattern, instruction.text)]


def loops(code, containing):
    """Return the loop bodies with an instruction that matches `containing`, shortest first."""
    # Code for diverged warps follows the last exit. It jumps backwards, but does not loop.
    main = code[: places(code, "EXIT")[-1] + 2]
    jumps = ((int(main[i].text.split("0x")[-1], 16), i) for i in places(main, r"\bBRA\b.*0x"))
    bodies = (main[address // INSTRUCTION_BYTES : end + 1] for address, end in jumps)
    return sorted((body for body in bodies if places(body, containing)), key=len)
