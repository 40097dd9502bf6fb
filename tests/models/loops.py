"""Published layers that loop over time in Python: lifting, training, exporting and building them.

Each is compared with its own Python in float64, by code that the product does not share.
"""

import contextlib
import copy
import functools
import importlib
import re
import statistics
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import onnx
import torch

import trtrnn
from tests.benchmarks import timing
from tests.models.recipe import FOLDER, skip_init
from tests.models.results import table, version
from tests.models.subject import TOLERANCE, tensors

PAGE = Path(__file__).parents[2] / "docs/loops.md"
WIDTH = 64
# These are (time, batch).
EXAMPLE, TIMED, COMPARED = (20, 3), (200, 2), [(1, 1), (9, 1), (33, 5), (200, 2)]
# A chaotic layer's file may be this many times as far from float64 as its own Python is.
CHAOS = 30


def _torchrecurrent():
    package = importlib.import_module("torchrecurrent")
    layers = [name for name in package.__all__ if f"{name}Cell" in package.__all__]
    return {
        n: functools.partial(getattr(package, n), WIDTH, WIDTH, batch_first=True) for n in layers
    }


def _ncps():
    from ncps.torch import LTC, CfC
    from ncps.wirings import AutoNCP

    return {
        "CfC": lambda: CfC(WIDTH, WIDTH),
        "wired_CfC": lambda: CfC(WIDTH, AutoNCP(WIDTH, 8)),
        "LTC": lambda: LTC(WIDTH, AutoNCP(WIDTH, 8)),
    }


def _speechbrain():
    skip_init("speechbrain")
    package = importlib.import_module("speechbrain.nnet.RNN")
    shape = (*EXAMPLE[::-1], WIDTH)
    names = "LiGRU", "SLiGRU", "QuasiRNN"
    return {n: functools.partial(getattr(package, n), WIDTH, input_shape=shape) for n in names}


PACKAGES = {"torchrecurrent": _torchrecurrent, "ncps": _ncps, "speechbrain": _speechbrain}


class Finding(NamedTuple):
    package: str
    layer: str
    problem: str | None = None
    seconds: float = 0
    speedup: float = 0


def _input(steps, batch, dtype=torch.float32):
    return torch.randn(batch, steps, WIDTH, dtype=dtype)


@contextlib.contextmanager
def _in_float64():
    """Some layers make their zeros in the default type."""
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def _error(found, expected):
    pairs = zip(found, expected, strict=True)
    return max(float((a - b).abs().max() / (b.abs().max() or 1)) for a, b in pairs)


def _train(model, x):
    outputs = tensors(model(x))
    wanted = [x, *(weight for weight in model.parameters() if weight.requires_grad)]
    loss = sum(y.square().sum() for y in outputs)
    gradients = torch.autograd.grad(loss, wanted, materialize_grads=True)
    return [*(y.detach() for y in outputs), torch.cat([d.flatten() for d in gradients])]


def _check_training(model, converted):
    with _in_float64():
        pair = [copy.deepcopy(each).double() for each in (converted, model)]
        for training in (True, False):
            for size in (9, 1), (16, 5):
                x = _input(*size, torch.float64).requires_grad_()
                error = _error(*(_train(each.train(training), x) for each in pair))
                assert error < 1e-6, f"an output or a gradient differs by {error:.1g} at {size}"


@torch.no_grad()
def _check_file(model, path):
    model = copy.deepcopy(model).eval()
    trtrnn.export.to_onnx(model, _input(*EXAMPLE), path)
    axes = onnx.load(path).graph.input[0].type.tensor_type.shape.dim
    assert [axis.dim_param for axis in axes] == ["batch", "time", ""], "an axis is fixed"
    runners = [trtrnn.export.load(path, native=native) for native in (True, False)]
    for x in (_input(*size) for size in COMPARED):
        with _in_float64():
            expected = tensors(copy.deepcopy(model).double()(x.double()))
        limit = max(TOLERANCE, CHAOS * _error(tensors(model(x)), expected))
        for runner in runners:
            found = runner.run({runner.input_names[0]: x.numpy()}).values()
            error = _error(map(torch.from_numpy, found), expected)
            assert error <= limit, f"the file differs by {error:.1g} at {tuple(x.shape)}"
    shapes = {"time": (1, EXAMPLE[0], 1000), "batch": (1, EXAMPLE[1], 8)}
    trtrnn.export.build_engine(path, path.with_suffix(".engine"), shapes=shapes, backend="rtx")


def _speedup(model, converted):
    def training(each):
        return lambda: tensors(each(x))[0].sum().backward()

    x = _input(*TIMED)
    benchmark = timing.Benchmark("", TIMED, training(converted), {"": training(model)})
    return statistics.median(timing.run(benchmark, rounds=5).speedups(""))


def trial(package, layer, make):
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*was not lifted")
            model, start = make(), time.perf_counter()
            converted = trtrnn.convert(model, example=_input(*EXAMPLE))
            seconds = time.perf_counter() - start
            assert trtrnn.loops_of(converted), "no loop was found"
            _check_training(model, converted)
            _check_file(model, FOLDER / "files" / f"{package}.{layer}.onnx")
            return Finding(package, layer, None, seconds, _speedup(model, converted))
    except Exception as error:
        return Finding(package, layer, f"{type(error).__name__}: {error}")


def run(packages):
    """Return a finding for each layer. They run one at a time, since they are timed."""
    (FOLDER / "files").mkdir(exist_ok=True)
    findings = []
    for package in packages:
        for layer, make in PACKAGES[package]().items():
            findings.append(found := trial(package, layer, make))
            figures = f"right, lifted in {found.seconds:.1f} s, trains {found.speedup:.1f}x"
            print(f"{package}.{layer}: {found.problem or figures}", flush=True)
    return findings


def summary(findings):
    """Return the table of each package's layers, in which a long list is one row."""

    def row(name, group):
        right = [each for each in group if not each.problem]
        speedups = sorted(each.speedup for each in right) or [float("nan")]
        speed = f"{statistics.geometric_mean(speedups):.1f}"
        speed += f" ({speedups[0]:.1f} to {speedups[-1]:.1f})" * (len(group) > 1)
        slowest = max((each.seconds for each in right), default=0)
        return [name, f"{len(right)} of {len(group)}", speed, f"{slowest:.1f} s"]

    rows = [["Layers", "Right", "Training speedup", "Longest `convert`"]]
    for package in dict.fromkeys(each.package for each in findings):
        group = [each for each in findings if each.package == package]
        title = f"{package} {version(package)}"
        single = [row(f"{title}, {each.layer.replace('_', ' ')}", [each]) for each in group]
        rows += single if len(group) < 5 else [row(f"{title}, all", group)]
    return table([*rows, row("**All**", findings)])


def publish(findings):
    PAGE.write_text(re.sub(r"(?<=<!-- loops -->\n)(\|.*\n)*", summary(findings), PAGE.read_text()))
