"""ONNX files whose recurrence is a Loop or a chain of steps, in the forms that exporters write."""

import numpy as np

from tests.support.text_models import write

# Each $ is the step's tag, and < marks a value that the step is given.
STEPS = {
    "LSTM": """xw$ = MatMul(<x, W)  hr$ = MatMul(<h, R)  s$ = Add(xw$, hr$)  z$ = Add(s$, B)
        zi$, zf$, zg$, zo$ = Split <axis = 1, num_outputs = 4> (z$)
        i$ = Sigmoid(zi$)  f$ = Sigmoid(zf$)  o$ = Sigmoid(zo$)  g$ = Tanh(zg$)
        kept$ = Mul(f$, <c)  added$ = Mul(i$, g$)  c$ = Add(kept$, added$)
        tc$ = Tanh(c$)  h$ = Mul(o$, tc$)
    """,
    "GRU": """xw$ = Gemm(<x, W, B)  xr$, xz$, xn$ = Split <axis = 1, num_outputs = 3> (xw$)
        hw$ = Gemm(<h, R, B)  hr$, hz$, hn$ = Split <axis = 1, num_outputs = 3> (hw$)
        sr$ = Add(hr$, xr$)  r$ = Sigmoid(sr$)  sz$ = Add(hz$, xz$)  z$ = Sigmoid(sz$)
        reset$ = Mul(hn$, r$)  sn$ = Add(xn$, reset$)  n$ = Tanh(sn$)
        d$ = Sub(<h, n$)  e$ = Mul(d$, z$)  h$ = Add(e$, n$)
    """,
}
STATES = {"LSTM": "hc", "GRU": "h"}


def step(kind, tag, x, before):
    """Return the nodes of a step that reads the states `h{before}` and `c{before}`."""
    text = STEPS[kind].replace("$", tag).replace("<x", x)
    return text.replace("<h", f"h{before}").replace("<c", f"c{before}")


def weights(kind, size):
    random, rows = np.random.default_rng(0), (4 if kind == "LSTM" else 3) * size
    shapes = {"W": (size, rows), "R": (size, rows), "B": (rows,)}
    return {name: random.standard_normal(shape, "f") / size**0.5 for name, shape in shapes.items()}


def unrolled(path, kind, steps, size, batch="batch"):
    """Write a chain of steps that takes x and the states, and returns y and the last states."""
    state = f"float[{batch}, {size}]"
    starts, ends = (", ".join(f"{state} {s}{tag}" for s in STATES[kind]) for tag in (0, steps))
    if steps == 1:
        return write(
            path,
            f"g ({state} x, {starts}) => ({ends}) {{ {step(kind, '1', 'x', 0)} }}",
            **weights(kind, size),
        )
    nodes = "".join(
        f"at{t} = Constant <value = int64 {{{t - 1}}}> ()  x{t} = Gather(x, at{t})\n"
        f"{step(kind, str(t), f'x{t}', t - 1)} y{t} = Unsqueeze(h{t}, first)\n"
        for t in range(1, steps + 1)
    )
    nodes += f"y = Concat <axis = 0> ({', '.join(f'y{t + 1}' for t in range(steps))})"
    sequence = f"float[{steps}, {batch}, {size}]"
    text = f"g ({sequence} x, {starts}) => ({sequence} y, {ends}) {{ {nodes} }}"
    return write(path, text, **weights(kind, size), first=[0])


def masked_loop(path, kind, size):
    """Write what tf2onnx makes of a Keras layer after `Masking`, for x of (batch, time, size).

    The loop carries its counter, its limit, its weights and its last output. It selects by
    multiplying, compares in floating point, and takes the shape of its zeros from a whole step.
    """
    states, row = STATES[kind], f"float[?, {size}]"

    def selected(name, new, old):
        return f"$a = Mul(on, {new})  $b = Mul({old}, off)  $ = Add($a, $b)\n".replace("$", name)

    def listed(form):
        return ", ".join(form.replace("$", state) for state in states)

    body = f"""step (int64 number, bool go, int32 t, int32 n, {row} last, {listed(f"{row} $_in")},
            float[?, ?] w, float[?, ?] r)
        => (bool goes_on, int32 next, int32 same, {row} out, {listed(f"{row} $_out")},
            float[?, ?] w_out, float[?, ?] r_out, {row} item) {{
        next = Add(t, one)  frame = Gather(frames, t)  is_on = Gather(mask, t)  is_off = Not(is_on)
        on = Cast <to = 1> (is_on)  off = Cast <to = 1> (is_off)
        {step(kind, "_", "frame", "_in").replace(", W", ", w").replace(", R", ", r")}
        {selected("out", "h_", "last")}
        {"".join(selected(f"{s}_out", f"{s}_", f"{s}_in") for s in states)}
        item = Identity(out)  same = Identity(n)  w_out = Identity(w)  r_out = Identity(r)
        a = Cast <to = 1> (next)  b = Cast <to = 1> (n)  goes_on = Less(a, b) }}"""
    text = f"""g (float[batch, time, {size}] x) => (float[batch, time, {size}] y, {row} final) {{
        frames = Transpose <perm = [1, 0, 2]> (x)  sizes = ReduceL1(frames, third)
        mask = Greater(sizes, zero)  wide = Shape(frames)  shape = Cast <to = 6> (wide)
        length = Slice(shape, first, second)  steps = Squeeze(length)
        limit = Cast <to = 1> (steps)  starts = Less(zero, limit)
        narrow = Slice(shape, second, fourth)  state = Cast <to = 7> (narrow)
        {"".join(f"{s}0 = Expand(zero, state) " for s in states)} x0 = Gather(frames, start)
        {step(kind, "1", "x0", 0)} like = Shape(h1)  zeros = ConstantOfShape(like)
        t9, n9, final, {listed("$9")}, w9, r9, items = Loop(
            "", starts, start, steps, zeros, {listed("$0")}, W, R) <body = {body}>
        y = Transpose <perm = [1, 0, 2]> (items) }}"""
    numbers = {"zero": np.float32(0), "start": np.int32(0), "one": np.int32(1)}
    axes = {"first": [0], "second": [1], "third": [2], "fourth": [3]}
    return write(path, text, **weights(kind, size), **numbers, **axes)
