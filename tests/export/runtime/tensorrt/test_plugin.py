"""The Python TensorRT plugin stores its fields, chooses its types and reports wrong shapes."""

import numpy as np
import pytest
import torch

from tests.support.plugin import bounded, describe, recreated
from trtrnn.native import core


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


def test_the_fields_survive_later_allocations():
    plugin = recreated(core().ops["GruRecurrence"], (7, 2, 1))
    # NumPy gives these the memory of any small array that has been freed.
    _reused = [np.full(1, -1, np.int64) for _ in range(100)]
    fields = [(f.name, *f.data) for f in plugin.get_fields_to_serialize()]
    assert fields == [("hidden_size", 7), ("direction", 2), ("linear_before_reset", 1)]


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
