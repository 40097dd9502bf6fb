"""C programs work with the installed library, whether they use its header or the released one."""

import ctypes
import subprocess

import numpy as np
import pytest

from tests.native.c_programs import INSTALLED_HEADER, RELEASED_HEADER, compile_program, run_program
from trtrnn.native import abi, library_path

RELEASED_STRUCTS = {
    "trtrnn_error": "message",
    "trtrnn_port": "name role",
    "trtrnn_attribute_spec": "name is_list min max",
    "trtrnn_op": "name is_node input_count output_count attribute_count inputs outputs attributes "
    "prepared_inputs",
    "trtrnn_attribute": "count values",
    "trtrnn_node": "op attributes attribute_count",
    "trtrnn_axis": "name factor input axis broadcasts",
    "trtrnn_rule": "rank optional fill axes",
    "trtrnn_tensor": "dtype rank shape",
    "trtrnn_problem": "node inputs input_count output_count device",
    "trtrnn_executor": "stream parallel_for pool threads prepared",
}


@pytest.mark.parametrize(
    ("name", "header"),
    [
        pytest.param("elman_v1", RELEASED_HEADER, id="released header"),
        pytest.param("elman_v1", INSTALLED_HEADER, id="released source"),
        pytest.param("elman_stream", INSTALLED_HEADER, id="handle"),
    ],
)
def test_a_c_program_computes_an_elman_recurrence(name, header, tmp_path):
    random = np.random.default_rng(0)
    weights, gates = random.normal(size=(3, 3)), random.normal(size=(4, 3))
    states = [np.zeros(3)]
    for frame in gates:
        states.append(np.tanh(frame + weights @ states[-1]))

    program = compile_program(name, header, library_path("trtrnn"), tmp_path)
    found = run_program(program, [*weights.flat, *gates.flat])
    np.testing.assert_allclose(found.reshape(4, 3), states[1:], atol=1e-5)


def assembly(header, source):
    command = ["cc", "-xc", "-S", "-o", "-", f"-I{header}", "-"]
    source = "#include <trtrnn.h>\n" + source
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_every_released_struct_keeps_its_layout():
    numbers = [f"sizeof({name})" for name in RELEASED_STRUCTS]
    for name, fields in RELEASED_STRUCTS.items():
        numbers += [f"offsetof({name}, {f}), sizeof((({name}*)0)->{f})" for f in fields.split()]
    source = f"size_t layout[] = {{{', '.join(numbers)}}};"
    assert assembly(INSTALLED_HEADER, source) == assembly(RELEASED_HEADER, source)


def test_the_header_is_c_and_ctypes_mirrors_it():
    structs = {
        "trtrnn_error": abi.Error,
        "trtrnn_port": abi.Port,
        "trtrnn_attribute_spec": abi.AttributeSpec,
        "trtrnn_op": abi.Op,
        "trtrnn_attribute_view": abi.AttributeView,
        "trtrnn_axis": abi.Axis,
        "trtrnn_rule": abi.Rule,
        "trtrnn_tensor": abi.Tensor,
        "trtrnn_executor": abi.Executor,
    }
    claims = [f"sizeof({name}) == {ctypes.sizeof(kind)}" for name, kind in structs.items()]
    for name, kind in structs.items():
        claims += [f"offsetof({name}, {f}) == {getattr(kind, f).offset}" for f, _ in kind._fields_]
    assembly(INSTALLED_HEADER, "".join(f'_Static_assert({claim}, "");\n' for claim in claims))
