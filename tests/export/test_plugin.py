"""The TensorRT plugin: serialize, recreate and enqueue, on the emulated CUDA kernels."""

import pytest
import torch

from tests.simt.emulator import Emulator
from tests.support.cases import SRU_OPTIONS, sru_arguments
from tests.support.compare import assert_close, converted, reference_only
from tests.support.plugin import STREAM, bounded, describe, recreated, through_the_plugin
from trtrnn.native import core
from trtrnn.ops import sru

each_type = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str
)


@each_type
@pytest.mark.parametrize("options", SRU_OPTIONS.values(), ids=SRU_OPTIONS)
def test_a_recreated_sru_plugin_matches_float64(options, dtype):
    emulator, arguments = Emulator(), sru_arguments(40, 3, 5, dtype, **options)
    with reference_only():
        expected = sru(**converted(arguments, torch.float64))
    for pair in zip(through_the_plugin(emulator, sru, arguments), expected, strict=True):
        assert_close(*pair)
    assert [launch.stream for launch in emulator.launches()] == [STREAM]


def test_the_serialized_fields_are_a_stored_format():
    plugin = recreated(core().ops["SruRecurrence"], (7, 2, 1, 0, 1))
    assert (plugin.plugin_namespace, plugin.plugin_version) == ("ai.trtrnn", "1")
    assert [(f.name, f.type.name, *f.data) for f in plugin.get_fields_to_serialize()] == [
        ("hidden_size", "INT64", 7),
        ("direction", "INT64", 2),
        ("activation", "INT64", 1),
        ("skip", "INT64", 0),
        ("per_step_v", "INT64", 1),
    ]


def test_the_state_stays_float32_beside_half_data():
    plugin = recreated(core().ops["SruRecurrence"], (7, 0, 0, 0, 0))
    half, single = (bounded(torch.zeros(1, dtype=t)) for t in (torch.float16, torch.float32))
    accepted = [plugin.supports_format_combination(i, [half] * 11, 9) for i in range(11)]
    assert accepted == [i in (0, 1, 3, 9) for i in range(11)]
    assert plugin.supports_format_combination(10, [half] * 10 + [single], 9)


def test_a_wrong_shape_at_run_time_is_named():
    plugin = recreated(core().ops["SruRecurrence"], (7, 0, 0, 0, 0))
    with pytest.raises(ValueError, match=r"u must have the 3 axes .*got 1"):
        plugin.on_shape_change([describe(torch.zeros(2))] * 9, [])
