"""The C++ TensorRT plugin agrees with the Python one. Some tests need NVIDIA's headers."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.export.runtime.harness import PLUGIN_VARIANTS, load_plugin_life
from tests.simt.emulator import Emulator
from tests.support.cases import ALL_CASES, each
from tests.support.cell_files import UNLIKE_SCANS, CellFile
from tests.support.commands import in_new_process
from tests.support.compare import as_list, assert_close, converted, reference_only, tolerance_for
from tests.support.plugin import STREAM, enqueue, recreated
from trtrnn.cell.encoding import encode
from trtrnn.export.runtime.tensorrt.backend import tensorrt
from trtrnn.export.runtime.tensorrt.registry import cpp_library_for
from trtrnn.native import Device, DType, Plan, TensorType, core, library_path
from trtrnn.ops import launcher
from trtrnn.ops.onnx_nodes import node_inputs

RANGES = ["--shape", "time=1:8:64", "--shape", "batch=1:2:4"]

needs_the_library = pytest.mark.skipif(
    not cpp_library_for(tensorrt().__name__, tensorrt().__version__),
    reason="installed without TensorRT's headers",
)


@pytest.fixture(scope="module", params=PLUGIN_VARIANTS)
def plugin_life(request, tmp_path_factory):
    return load_plugin_life(request.param, tmp_path_factory.mktemp("harness"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@each(ALL_CASES)
def test_it_stores_the_python_plugins_fields_and_matches_float64(
    plugin_life, case, dtype, monkeypatch
):
    emulator, arguments = Emulator(), case.arguments(9, 3, 5, dtype)
    with reference_only():
        expected = case.op(**converted(arguments, torch.float64))

    def launch(op, inputs, attributes, device, given):
        inputs = [tensor.contiguous() for tensor in node_inputs(op, inputs, attributes)]
        specs = [TensorType(launcher.core_type(op, 0, t.dtype), tuple(t.shape)) for t in inputs]
        outputs = [
            torch.full(shape, torch.nan, dtype=launcher.TORCH_TYPES[kind])
            for kind, shape in Plan(op, attributes, specs, Device.CPU).outputs
        ]
        addresses = [tensor.data_ptr() for tensor in (*inputs, *outputs)]
        stored = plugin_life(emulator.core.ops[op.name], attributes, specs, addresses)
        fields = recreated(op, attributes).get_fields_to_serialize()
        assert stored == [(f.name, int(f.type), f.data.tolist()) for f in fields]
        return outputs

    monkeypatch.setitem(launcher.LAUNCHERS, "cpu", launch)
    for pair in zip(as_list(case.op(**arguments)), as_list(expected), strict=True):
        assert_close(*pair, tolerance_for(arguments))
    assert {launch.stream for launch in emulator.launches()} == {STREAM}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_both_plugins_store_a_cells_program_and_match_its_reference(plugin_life, dtype):
    emulator, tolerance = Emulator(), 2e-5 if dtype == np.float32 else 3e-3
    op = emulator.core.ops["CellRecurrence"]
    for scan in UNLIKE_SCANS:
        file, attributes = CellFile(scan, dtype=dtype), (encode(scan.program), int(scan.reverse))
        inputs = list(map(torch.from_numpy, file.arrays(scan, 9, 3).values()))
        in_python = enqueue(op, attributes, inputs, STREAM)
        in_cpp = [torch.full_like(output, torch.nan) for output in in_python]
        specs = [TensorType(launcher.core_type(op, 0, t.dtype), tuple(t.shape)) for t in inputs]
        stored = plugin_life(op, attributes, specs, [t.data_ptr() for t in (*inputs, *in_cpp)])
        int64 = int(tensorrt().PluginFieldType.INT64)
        assert stored == [
            ("program", int64, [*attributes[0]]),
            ("direction", int64, [scan.reverse]),
        ]
        for pair in zip([*in_python, *in_cpp], file.expected(9, 3) * 2, strict=True):
            assert_close(*pair, tolerance)
    assert {launch.stream for launch in emulator.launches()} == {STREAM}


def test_it_says_that_a_program_is_too_new(plugin_life, capfd):
    _, *words = encode(UNLIKE_SCANS[0].program)
    op, specs = Emulator().core.ops["CellRecurrence"], [TensorType(DType.FLOAT32, ())] * 4
    with pytest.raises(AssertionError, match="error:") as raised:
        plugin_life(op, ((2, *words), 0), specs, [])
    # The IPluginV3 logs the cause, which without a logger goes to stderr.
    assert "its version is 2" in f"{raised.value}{capfd.readouterr().err}"


@needs_the_library
def test_the_builder_prefers_the_library_and_can_embed_it(exported, tmp_path):
    def build(*options):
        command = "build", exported.path, "-o", tmp_path / "sru.engine", *RANGES, "--json"
        return json.loads(in_new_process(*command, *options, check=True).stdout)

    plain, embedding = build(), build("--embed-plugins")
    assert [plugin["source"] for plugin in plain["plugins"]] == ["libtrtrnn_tensorrt.so"]
    assert embedding["size"] - plain["size"] >= library_path("trtrnn_tensorrt").stat().st_size


@needs_the_library
def test_the_library_builds_every_op_in_every_type():
    checks = json.loads(in_new_process("doctor", "--check", "--json", check=True).stdout)["checks"]
    assert len({check["dtype"] for check in checks if "TensorRT" in check["route"]}) == 3


@needs_the_library
def test_merely_opening_the_second_library_registers_every_node():
    code = f"""
import ctypes, {tensorrt().__name__} as trt
ctypes.CDLL({str(library_path("trtrnn_tensorrt_register"))!r})
creators = trt.get_plugin_registry().all_creators
print(*(c.name for c in creators if c.plugin_namespace == "ai.trtrnn"))
"""
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert sorted(names) == sorted(core().plugins)
