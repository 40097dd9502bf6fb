"""The steps of tests/cell/cells.py in JAX. Each takes its parameters, a state and a frame."""

import jax
import numpy as np
import torch
from jax import numpy as jnp
from jax.nn import sigmoid, softplus, standardize


def lstm(w, state, x, norm=lambda v: v):
    h, c = state
    i, f, g, o = jnp.split(x + norm(h @ w[0]), 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    h = sigmoid(o) * jnp.tanh(norm(c))
    return (h, c), h


def two_products(w, h, x):
    a, b, gate = jnp.split(jnp.tanh(x + h @ w[0]) @ w[1], 3, -1)
    h = jnp.tanh(a) + sigmoid(gate) * (jnp.tanh(b) - jnp.tanh(a))
    return h, h


@jax.custom_vjp
def spike(c):
    return (c > 1).astype(c.dtype)


spike.defvjp(lambda c: (spike(c), c), lambda c, d: (d / (1 + 5 * jnp.abs(c - 1)) ** 2,))


def spiking(_, state, x):
    h, c = state
    c = 0.9 * c + x - h
    h = spike(c)
    return (h, c), h


def selective(w, s, x):
    log_a, d = w
    hidden, modes = log_a.shape
    u, dt, b, c = jnp.split(x, [hidden, 2 * hidden, 2 * hidden + modes], -1)
    dt = softplus(dt)
    s = jnp.exp(dt[..., None] * -jnp.exp(log_a)) * s + (dt * u)[..., None] * b[:, None]
    return s, (s * c[:, None]).sum(-1) + d * u


STEPS = {
    "Lstm": lstm,
    "NormLstm": lambda *arguments: lstm(*arguments, norm=standardize),
    "TwoProducts": two_products,
    "Spiking": spiking,
    "Selective": selective,
}


def training(cell, x, d_y):
    """Return a function that gives the outputs and the gradients of x and the cell's parameters."""
    step = STEPS[type(cell).__name__]
    given = cell.start(x), d_y, x, list(cell.parameters())
    given = jax.tree.map(lambda tensor: jnp.asarray(tensor.detach().numpy()), given)

    @jax.jit
    def run(init, d_y, *leaves):
        y, pull_back = jax.vjp(
            lambda x, w: jax.lax.scan(lambda *a: step(w, *a), init, x)[1], *leaves
        )
        d_x, d_w = pull_back(d_y)
        return y, d_x, *d_w

    # The results are converted lazily, so only the check of their values pays for it.
    return lambda: (torch.tensor(np.asarray(a)) for a in jax.block_until_ready(run(*given)))
