"""The user's own Python loop, and the comparison of `scan` with it."""

import torch
from torch.utils import _pytree as pytree

from trtrnn.ops import scan


def tensors_of(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if leaf is not None]


def _map(function, *trees):
    return pytree.tree_map(lambda *xs: None if xs[0] is None else function(*xs), *trees)


def _where(mask, a, b):
    return torch.where(mask.view(-1, *[1] * (b.dim() - 1)), a, b)


def eager_loop(step, init, xs, *, reverse=False, lengths=None, resets=None):
    steps, state, ys = len(tensors_of(xs)[0]), init, {}
    for t in reversed(range(steps)) if reverse else range(steps):
        entering = state
        if resets is not None:
            entering = _map(lambda a, b, t=t: _where(resets[t].bool(), a, b), init, state)
        new, ys[t] = step(_map(torch.clone, entering), _map(lambda x, t=t: x[t].clone(), xs))
        if lengths is not None:
            is_over = torch.as_tensor(lengths) <= t
            new = _map(lambda a, b, mask=is_over: _where(mask, a, b), state, new)
            ys[t] = _map(lambda y, mask=is_over: _where(mask, torch.zeros_like(y), y), ys[t])
        state = new
    return state, _map(lambda *frames: torch.stack(frames), *(ys[t] for t in range(steps)))


def results_and_gradients(run, leaves):
    results = run()
    generator = torch.Generator().manual_seed(1)
    ys = tensors_of(results)
    terms = [(y * torch.randn(y.shape, generator=generator).to(y.dtype)).sum() for y in ys]
    terms = [term for term in terms if term.requires_grad]
    if not (terms and leaves):
        return results, []
    return results, torch.autograd.grad(sum(terms), leaves, materialize_grads=True)


def assert_same_as_loop(step, init, xs, weights=(), tolerance=1e-9, **options):
    """Compare results and gradients with the loop's, and the results without autograd too."""
    leaves = [t for t in (*tensors_of((init, xs)), *weights) if t.requires_grad]
    expected = results_and_gradients(lambda: eager_loop(step, init, xs, **options), leaves)
    actual = results_and_gradients(lambda: scan(step, init, xs, **options), leaves)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    with torch.no_grad():
        inferred = scan(step, init, xs, **options)
    torch.testing.assert_close(inferred, expected[0], rtol=tolerance, atol=tolerance)


def random(*shape, scale=1.0, dtype=torch.float64):
    return (torch.randn(*shape, dtype=torch.float64) * scale).to(dtype).requires_grad_()
