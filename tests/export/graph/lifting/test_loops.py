"""A Loop with a known number of steps becomes a cell, or stays with the reason."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from tests.export.graph.lifting.checks import assert_lifts, assert_stays, inputs_for, op_types
from tests.support.commands import report
from tests.support.text_models import write
from tests.support.written_models import masked_loop
from trtrnn.export import build_engine, load, rewrite

CONSTANTS = {"R": (4, 4), "zero": 0, "one": 1, "two": 2, "four": 4, "first": [0], "yes": True}
READ, GOES_ON = "frame = Gather(x, i)", "go = Identity(on)"


def loop(path, read=READ, goes_on=GOES_ON, count='time, ""', start="zero", stride="one"):
    """Write a loop that carries a state and the counter t."""
    text = f"""g (float[time, batch, 4] x, float[batch, 4] h0, int64 given)
        => (float[?, ?] end, int64 t9, float[?, ?, ?] y) {{
        shape = Shape(x)  time = Gather(shape, zero)  top = Sub(time, one)  any = Less(zero, time)
        end, t9, y = Loop({count}, h0, {start}) <body = step (int64 i, bool on, float[?, 4] h,
            int64 t) => (bool go, float[?, 4] next, int64 t1, float[?, 4] out) {{
            copy = Identity(t)  t1 = Add(copy, {stride})  {read}
            p = MatMul(h, R)  s = Add(p, frame)  next = Tanh(s)
            out = Identity(next)  {goes_on} }}> }}"""
    return write(path / "m.onnx", text, **CONSTANTS, back=-1, half=np.float32(0.5))


FORMS = {
    "by the step's number": {},
    "a constant count": {"count": "four, yes"},
    "a counter that falls": {"read": "frame = Gather(x, t)", "start": "top", "stride": "back"},
    "negative indices": {"read": "k = Sub(back, i)  frame = Gather(x, k)"},
    "a slice": {
        "read": """a = Unsqueeze(t, first)  b = Unsqueeze(t1, first)
            cut = Slice(x, a, b)  frame = Squeeze(cut, first)"""
    },
    "a condition": {"count": '"", any', "goes_on": "go = Less(t1, time)"},
    "a first step that is always taken": {"count": '"", yes', "goes_on": "go = Less(t1, two)"},
    "every other frame": {
        "count": '"", any',
        "read": "frame = Gather(x, t)",
        "goes_on": "done = GreaterOrEqual(t1, time)  go = Not(done)",
        "stride": "two",
    },
    "a limit and a condition": {"count": "four, any", "goes_on": "go = LessOrEqual(t1, top)"},
    "two frames": {
        "read": "k = Sub(top, i)  a = Gather(x, k)  b = Gather(x, i)  frame = Mul(a, b)"
    },
    "a list of frames": {
        "read": "frames = SplitToSequence <keepdims = 0> (x)  frame = SequenceAt(frames, i)"
    },
    "no sequence": {"read": "frame = Cos(h)"},
    "an inner loop": {
        "read": """a = Gather(x, i)  frame = Loop(two, "", a) <body = inner (int64 j, bool still,
            float[?, 4] u) => (bool more, float[?, 4] v) {
            more = Identity(still)  v = Mul(u, h) }>"""
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_the_ways_to_count_and_to_read(tmp_path, form):
    sizes = [{"time": 7, "batch": 3}, {"time": 4, "batch": 1}]
    assert_lifts(loop(tmp_path, **FORMS[form]), sizes=sizes)


@pytest.mark.parametrize("form", ["by the step's number", "a counter that falls", "a condition"])
def test_an_empty_sequence_leaves_the_variables_as_they_were(tmp_path, form):
    source = loop(tmp_path, **FORMS[form])
    inputs = inputs_for(source, {"time": 0, "batch": 2})
    end, counter, _ = onnxruntime.InferenceSession(source).run(None, inputs)
    rewrite(source, source)
    results = load(source).run(inputs)
    np.testing.assert_array_equal(results["end"], end)
    assert (results["t9"], results["y"].shape) == (counter, (0, 2, 4))


LEFT = {
    "ends on a value": [
        {"goes_on": "most = ReduceMax <keepdims = 0> (next)  go = Less(most, half)"},
        {"count": 'given, ""'},
        {"count": '"", yes'},
    ],
    "depends on the step's number": [
        {"read": "frame = Cast <to = 1> (i)"},
        {"read": "a = Gather(x, i)  early = Less(t, two)  frame = Where(early, a, h)"},
        {"read": "k = Mul(i, i)  frame = Gather(x, k)"},
    ],
}


@pytest.mark.parametrize(("reason", "form"), [(r, form) for r in LEFT for form in LEFT[r]], ids=str)
def test_a_loop_that_stays(tmp_path, reason, form):
    assert_stays(loop(tmp_path, **form), reason)


def branch(test, axis="zero"):
    """Return the nodes that negate a frame if `test` holds for n, one of the state's sizes."""
    return f"""a = Gather(x, i)  sizes = Shape(h)  n = Gather(sizes, {axis})  {test}
        frame = If(holds) <then_branch = p () => (float[?, 4] u) {{ u = Neg(a) }},
            else_branch = q () => (float[?, 4] v) {{ v = Identity(a) }}>"""


@pytest.mark.parametrize(
    "read",
    [
        branch("holds = Equal(n, one)"),
        branch("holds = Equal(n, time)"),
        branch("k = Constant <value_int = 32> ()  d = Div(n, k)  holds = Equal(d, zero)"),
        "a = Gather(x, i)  k = Constant <value_ints = [32]> ()  frame = Slice(a, first, k)",
    ],
    ids=["a batch of 1", "a batch as long as time", "a quotient", "the first rows"],
)
def test_a_step_that_differs_at_some_batch_size_stays(tmp_path, read):
    assert_stays(loop(tmp_path, read=read), "size of a dynamic axis")


def collecting(path, nodes, start="SequenceEmpty()", join="new_axis = 1, axis = 0"):
    """Write a loop with 7 units that appends `item` to a list."""
    text = f"""g (float[time, batch, 7] x, float[batch, 7] h0) => (float[?, ?, ?] y) {{
        shape = Shape(x)  time = Gather(shape, zero)  list = {start}
        end, all = Loop(time, "", h0, list) <body = step (int64 i, bool on, float[?, 7] h, old)
            => (bool go, float[?, 7] next, new) {{ go = Identity(on)  frame = Gather(x, i)
            next = Mul(h, frame)  {nodes}  new = SequenceInsert(old, item) }}>
        y = ConcatFromSequence <{join}> (all) }}"""
    return write(path / "m.onnx", text, **CONSTANTS)


def test_a_width_that_is_a_batch_size_of_the_trials(tmp_path):
    nodes = """sizes = Shape(h)  n = Gather(sizes, one)  holds = Equal(n, one)
        item = If(holds) <then_branch = p () => (u) { u = Neg(next) },
            else_branch = q () => (v) { v = Identity(next) }>"""
    assert_lifts(collecting(tmp_path, nodes))


def test_a_squeeze_with_no_axes_is_lifted_only_if_it_keeps_the_outputs_shapes(tmp_path):
    assert_lifts(loop(tmp_path, read="a = Gather(x, i)  frame = Squeeze(a)"))
    assert_stays(collecting(tmp_path, "item = Squeeze(next)"), "would drop a batch of 1")


def test_a_list_that_starts_with_another_shape_and_an_empty_batch(tmp_path):
    source = collecting(
        tmp_path, "item = Unsqueeze(next, first)", "SequenceConstruct(x)", "axis = 0"
    )
    assert_lifts(source, sizes=[{"time": 3, "batch": 2}, {"time": 3, "batch": 0}])


def test_an_examples_batch_is_not_believed_where_none_can_be_inferred(tmp_path):
    text = """g (float[time, batch, 4] x) => (float[?, ?] end) <float[6, 2, 4] z, float[2, 4] h0> {
        shape = Shape(x)  time = Gather(shape, zero)  hidden = Abs(shape)  z = Reshape(x, hidden)
        h0 = ReduceMean <keepdims = 0> (z, first)
        end = Loop(time, "", h0) <body = step (int64 i, bool on, float[?, 4] h)
            => (bool go, float[?, 4] next) <float[2, 4] frame> {
            go = Identity(on)  frame = Gather(z, i)  p = MatMul(h, R)  next = Add(p, frame) }> }"""
    assert_lifts(write(tmp_path / "m.onnx", text, **CONSTANTS))


def masked_input(path):
    x = inputs_for(path, {"time": 6, "batch": 3})["x"]
    x[0, :2] = x[1, 3] = x[2] = 0
    return {"x": x}


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_masked_loop_of_tf2onnx(tmp_path, kind):
    source = masked_loop(tmp_path / "m.onnx", kind, 4)
    kinds = op_types(
        assert_lifts(source, sizes=[{"time": 6, "batch": 3}], given=masked_input(source))
    )
    # Neither the step that gave the zeros their shape is left, nor a copy of the sequence.
    assert {"MatMul", "Gemm", "Gather"}.isdisjoint(kinds)


def test_a_lifted_loop_goes_through_the_other_commands(tmp_path):
    source, target = masked_loop(tmp_path / "m.onnx", "LSTM", 40), tmp_path / "fast.onnx"
    assert 0 < rewrite(source, target, precision="fp16").error < 1e-2
    assert 0 < rewrite(source, target, quantize="int8").error < 1e-1
    [name] = rewrite(source, target).replaced
    assert [node["name"] for node in report("inspect", target)["custom_nodes"]] == [name]
    report("verify", source, target)
    shapes = {"time": (1, 8, 64), "batch": (1, 2, 4)}
    engine = build_engine(target, tmp_path / "engine", shapes=shapes, backend="rtx")
    assert list(engine.plugin_layers) == [name]


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.cell = nn.Linear(8, 4), nn.LSTMCell(4, 4)

    def step(self, x, h):
        return self.linear(torch.cat([x, h], 1)).tanh()


class Appends(Scripted):
    def forward(self, x):
        h = c = torch.zeros(x.size(1), 4)
        hs, cs = [h], []
        for t in range(x.size(0)):
            h, c = self.cell(x[t], (h, c))
            hs.append(h)
            cs.append(c)
        return torch.stack(hs, 1), torch.cat(cs, 1)


class Assigns(Scripted):
    def forward(self, x):
        x = x.transpose(0, 1)
        h, y = x[:, 0], torch.ones_like(x)
        for t in range(1, x.size(1)):
            h = self.step(x[:, t], h)
            y[:, t] = h
        return y


class Reverses(Scripted):
    def forward(self, x):
        h, y = x[0], torch.zeros_like(x)
        for t in range(x.size(0) - 1, -1, -1):
            h = self.step(x[t], h)
            y[t] = h
        return y


class Extends(Scripted):
    def forward(self, x):
        h, y, z, t = x[0], x[:0], x[0], 0
        while t < x.size(0):
            h = self.step(x[t : t + 1].squeeze(0), h).view(x.size(1), -1)
            y, z, t = torch.cat([y, h.unsqueeze(0)]), torch.cat([h, z], 1), t + 1
        return y, z


class LooksBack(Scripted):
    def forward(self, x):
        h, y = x[0], torch.zeros_like(x)
        for t in range(x.size(0)):
            h = self.step(y[t - 2], h)
            y[t] = h
        return y


def scripted(path, module):
    example, axes = (torch.randn(3, 2, 4),), {"x": {0: "time", 1: "batch"}}
    options = {"dynamo": False, "opset_version": 14, "input_names": ["x"], "dynamic_axes": axes}
    torch.onnx.export(torch.jit.script(module()), example, path / "m.onnx", **options)
    return path / "m.onnx"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("module", [Appends, Assigns, Reverses, Extends])
def test_the_ways_in_which_torchscript_collects_outputs(tmp_path, module):
    target = assert_lifts(scripted(tmp_path, module))
    assert not any("Sequence" in kind for kind in op_types(target))
    shapes = {"time": (2, 8, 64), "batch": (1, 2, 4)}
    assert build_engine(target, tmp_path / "engine", shapes=shapes, backend="rtx").plugin_layers


@pytest.mark.filterwarnings("ignore")
def test_a_loop_that_reads_its_earlier_outputs_stays(tmp_path):
    assert_stays(scripted(tmp_path, LooksBack), "reads the outputs that it has collected")
