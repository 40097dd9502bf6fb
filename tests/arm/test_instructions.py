"""One build uses NEON on every CPU, and dot products where it has them."""

import re

import pytest

from tests.arm.qemu import BUILD, Machine
from tests.native.test_layers import assert_identical, run
from tests.native.test_libraries import PUBLIC, SYSTEM, exported_by, needed_by
from tests.support.layers import DenseLayer
from trtrnn.native import DType

pytestmark = pytest.mark.arm

# Each instruction has the bits that its three registers leave fixed, from Arm's manual.
REGISTERS = 0x001F03FF
INSTRUCTIONS = {"fmla.4s": 0x4E20CC00, "sdot.4s": 0x4E809400, "smull2.8h": 0x4E20C000}


@pytest.fixture
def traced(tmp_path, monkeypatch):
    """Return a function that runs a layer on a CPU, and tells which instructions qemu reached."""

    def trace(cpu, layer, inputs):
        with Machine(cpu, "-d", "in_asm", "-D", log := tmp_path / "log") as machine:
            machine.install(monkeypatch)
            outputs = run(layer, inputs)
        words = re.findall(r"^0x\w+: +(\w{8}) ", log.read_text(), re.MULTILINE)
        reached = {int(word, 16) & ~REGISTERS for word in words}
        return outputs, {name for name, bits in INSTRUCTIONS.items() if bits in reached}

    return trace


def test_int8_takes_dot_products_where_the_cpu_has_them_and_gives_the_same_bits(
    traced, monkeypatch
):
    layer = DenseLayer("GRU", 203, 45, DType.INT8)
    inputs = layer.inputs(3, 11)
    # The largest weights, times runs of the largest inputs, give the largest sums of pairs.
    inputs["weight_ih"][::2], inputs["input"][0, 0, :100], inputs["input"][0, 0, 100:] = -128, 9, -9
    with_them, reached = traced("cortex-a76", layer, inputs)
    assert reached == {"fmla.4s", "sdot.4s"}
    without, reached = traced("cortex-a72", layer, inputs)
    assert reached == {"fmla.4s", "smull2.8h"}
    assert_identical(with_them, without)
    monkeypatch.setenv("TRTRNN_NO_VNNI", "1")
    assert traced("cortex-a76", layer, inputs)[1] == {"fmla.4s", "smull2.8h"}


@pytest.mark.parametrize("name", ["libtrtrnn.so", "libtrtrnn_onnxruntime.so"])
def test_a_library_has_the_interface_and_the_needs_of_x86s(name):
    assert exported_by(BUILD / "plugins" / name) == PUBLIC[name]
    assert needed_by(BUILD / "plugins" / name) <= SYSTEM | PUBLIC.keys()
