"""Each operator that a step may use gives the results and gradients of the user's loop."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.cell.loops import assert_same_as_loop, random

pytestmark = pytest.mark.filterwarnings("ignore:.*has been traced 64 times")

WIDTH = 12


def positive(v):
    return v.square() + 0.5


def assigned(v, w):
    out = torch.zeros(len(v), WIDTH, dtype=v.dtype)
    out[:, :4], out[:, 6:] = v[:, 8:], w[0, :6]
    return out


def changed_in_place(v, w):
    v = v * 1
    v[:, ::2] += w[0, :6]
    v[v > 1] = 0.5
    return v.mul_(2).clamp_(-1, 1.5)


def weight_changed_in_place(v, w):
    weight = torch.zeros_like(w)
    weight[:4] = w[4:8]
    weight += w.T
    return v @ weight


def rotated(v, w):
    real, imaginary = v.view(len(v), -1, 2).unbind(-1)
    cos, sin = w[0, :6].cos(), w[0, :6].sin()
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(1)


def heads(v):
    return v.view(-1, 2, 6)


def blocks(w):
    return w[:6].reshape(2, 6, 6)


ACTIVATIONS = """relu relu6 elu selu celu gelu silu mish softplus softsign hardtanh hardsigmoid
hardswish leaky_relu logsigmoid tanhshrink softshrink hardshrink""".split()  # noqa: SIM905
METHODS = """tanh sigmoid exp expm1 sin cos sinh cosh erf erfc abs neg sign floor ceil round trunc
frac square exp2 atan""".split()  # noqa: SIM905
ON_POSITIVES = ["log", "log1p", "log2", "log10", "sqrt", "rsqrt", "reciprocal"]

# Each takes a (batch, WIDTH) tensor and a (WIDTH, WIDTH) weight.
OPERATORS = {
    **{name: lambda v, w, name=name: getattr(F, name)(3 * v) for name in ACTIVATIONS},
    **{name: lambda v, w, name=name: getattr(v, name)() for name in METHODS},
    **{name: lambda v, w, name=name: getattr(positive(v), name)() for name in ON_POSITIVES},
    "tan": lambda v, w: v.tanh().tan(),
    "gelu_tanh": lambda v, w: F.gelu(v, approximate="tanh"),
    "prelu": lambda v, w: F.prelu(v, w[0]),
    "glu": lambda v, w: F.glu(v).repeat(1, 2),
    "threshold": lambda v, w: F.threshold(v, 0.2, -1),
    "arithmetic": lambda v, w: (1 - v) * w[0] / positive(v) + torch.add(v, w[1], alpha=0.3),
    "powers": lambda v, w: v**3 + positive(v) ** -1.5 + positive(v) ** 0.3 + 2**v + v**0,
    "tensor_power": lambda v, w: positive(v) ** w[0] + v.tanh() ** torch.full_like(v, 3),
    "remainders": lambda v, w: v % 0.7 + v.fmod(0.7) + v.detach() // 0.3,
    "lerp": lambda v, w: torch.lerp(v, w[0], v.sigmoid()) + torch.addcmul(v, v, w[1], value=2),
    "clamp": lambda v, w: v.clamp(-0.5, 0.5) + v.clamp(min=w[0]) + v.clamp_max(0.1),
    "extremes": lambda v, w: torch.max(v, w[0]) + torch.minimum(v, v.roll(1, 1)),
    "ties": lambda v, w: torch.max(v.relu(), v.flip(1).relu()) + v.relu().amin(1, keepdim=True),
    "where": lambda v, w: torch.where((v > 0) & ~(v >= w[0]) | (v < -1), v, 0.1 * v),
    "masked_fill": lambda v, w: v.masked_fill(v.abs() < 0.3, -torch.inf).softmax(-1).nan_to_num(),
    "casts": lambda v, w: (v > 0).to(v.dtype) * v + (3 * v).long() + v.bool(),
    "straight_through": lambda v, w: v + ((v > 0).double() - v).detach(),
    "softmax": lambda v, w: heads(v).softmax(1).flatten(1) + v.log_softmax(-1),
    "logsumexp": lambda v, w: v - v.logsumexp(1, keepdim=True) + torch.logaddexp(v, w[0]),
    "moments": lambda v, w: (v - v.mean(1, True)) / v.std(1, keepdim=True) + v.var(1)[:, None],
    "max_with_index": lambda v, w: v - v.max(1, keepdim=True)[0] + v.min(1).indices[:, None],
    "any": lambda v, w: v * (v > 1).any(1, keepdim=True) + (v > -1).all(1, keepdim=True),
    "cumsum": lambda v, w: v.softmax(1).cumsum(1),
    "layer_norm": lambda v, w: F.layer_norm(v, (WIDTH,), w[0], w[1]),
    "layer_norm_of_heads": lambda v, w: F.layer_norm(heads(v), (6,), w[0, :6]).flatten(1),
    "rms_norm": lambda v, w: F.rms_norm(v, (WIDTH,), w[0]),
    "group_norm": lambda v, w: F.group_norm(v, 3, w[0], w[1]),
    "instance_norm": lambda v, w: F.instance_norm(heads(v)).flatten(1),
    "batch_norm": lambda v, w: F.batch_norm(v, w[0].detach(), positive(w[1]).detach(), w[2], w[3]),
    "normalize": lambda v, w: F.normalize(v) + v.norm(1, 1, keepdim=True),
    "cosine": lambda v, w: v * F.cosine_similarity(v, w[:1])[:, None],
    "dropout_in_eval": lambda v, w: F.dropout(v, 0.5, training=False),
    "linear": lambda v, w: F.linear(v, w, w[0]),
    "two_products": lambda v, w: (v @ w).tanh() @ w.T,
    "weight_on_the_left": lambda v, w: (w @ v.T).T + (w @ v[..., None])[..., 0],
    "vector": lambda v, w: v * (v @ w[0])[:, None],
    "second_axis": lambda v, w: F.linear(heads(v), w[:6, :6], w[0, :6]).flatten(1),
    "blocks_by_einsum": lambda v, w: torch.einsum("bhi,hoi->bho", heads(v), blocks(w)).flatten(1),
    "blocks_by_bmm": lambda v, w: heads(v).transpose(0, 1).bmm(blocks(w)).movedim(0, 1).flatten(1),
    "blocks_by_matmul": lambda v, w: (heads(v)[:, :, None] @ blocks(w)).flatten(1),
    "small_blocks": lambda v, w: (v.view(-1, 6, 1, 2) @ w[:2].view(6, 2, 2)).flatten(1),
    "expanded_weight": lambda v, w: v[:, None].bmm(w.expand(len(v), -1, -1))[:, 0],
    "row_by_row": lambda v, w: (heads(v) @ heads(v).mT @ heads(v)).flatten(1),
    "atanh": lambda v, w: (0.9 * v.tanh()).atanh() + (1e3 * v).atan(),
    "outer": lambda v, w: (v[:, :, None] * v[:, None, :] * w).sum(1),
    "any_function_of_weights": lambda v, w: v @ torch.matrix_exp(w - w.T),
    "masked_weight": lambda v, w: v @ (w * (w.abs() > 0.1) - 0.1 * torch.eye(WIDTH)),
    "repeated_weight": lambda v, w: v * w[0].repeat(len(v), 1) + w[1].expand_as(v).exp(),
    "literals": lambda v, w: v * torch.arange(WIDTH) + torch.ones_like(v) + torch.tensor(0.5),
    "slices": lambda v, w: torch.cat(
        [v[:, 7:], v[:, 1:3], v[:, ::4], w[:1, :2].expand(len(v), 2)], 1
    ),
    "padding": lambda v, w: F.pad(v[:, 2:], (2, 0)) + F.pad(v[:, :9], (1, 2), value=0.5) * v,
    "transposition": lambda v, w: v.view(-1, 2, 3, 2).permute(0, 3, 2, 1).flatten(1) * v,
    "index_by_a_list": lambda v, w: v[:, [3, 3, 0, 11, 5, 2, 2, 2, 9, 1, 7, 8]],
    "index_select": lambda v, w: v.index_select(1, torch.arange(WIDTH) * 5 % 8),
    "repeat_interleave": lambda v, w: v[:, :4].repeat_interleave(3, 1),
    "complex_pairs": rotated,
    "assignment": assigned,
    "in_place": changed_in_place,
    "weight_in_place": weight_changed_in_place,
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_on_the_state_matches_the_loop(name):
    weight = random(WIDTH, WIDTH, scale=0.3)

    def step(h, x):
        y = OPERATORS[name](h + x, weight)
        return y.tanh(), y

    # PyTorch's gradient of hardsigmoid rounds 1 / 6 to float32.
    tolerance = 1e-7 if name == "hardsigmoid" else 1e-9
    assert_same_as_loop(step, random(4, WIDTH), random(3, 4, WIDTH), [weight], tolerance)


@pytest.mark.parametrize("name", [*OPERATORS][::5])
def test_an_operator_outside_the_loop_matches_the_loop(name):
    weight, linear = random(WIDTH, WIDTH, scale=0.3), nn.Linear(WIDTH, WIDTH).double()

    def step(h, x):
        h = 0.5 * h + linear(OPERATORS[name](x, weight))
        return h, OPERATORS[name](linear(h), weight)

    assert_same_as_loop(step, random(2, WIDTH), random(3, 2, WIDTH), [weight, linear.weight])
