"""Mamba's recurrence and its gradient in float64 NumPy, a token at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mxla.kernels.scan_trial import with_gradients


class Case(NamedTuple):
    batch: int
    length: int
    heads: int = 6
    groups: int = 2
    head_size: int = 5
    state: int = 7
    starts: tuple[int, ...] = ()  # Of documents, in the last row.
    extreme: bool = False  # Tokens that forget everything, among tokens that forget nothing.
    forgetful: bool = False  # Log decays down to -15, whose gradients are nearly zero.

    def arrays(self, dtype):
        generator, rows = np.random.default_rng(0), (self.batch, self.length)
        shapes = [(self.heads, self.head_size)] * 2 + [(self.groups, self.state)] * 2
        dy, x, b, c = (jnp.asarray(generator.standard_normal(rows + shape), dtype) for shape in shapes)
        log_decay = -generator.exponential(np.geomspace(0.005, 2, self.heads), (*rows, self.heads))
        if self.extreme:
            log_decay *= generator.choice([0, 1, 1e4, 1e30], log_decay.shape, p=[0.3, 0.5, 0.1, 0.1])
        if self.forgetful:
            log_decay -= np.linspace(1, 15, self.heads)
        starts = np.zeros(rows, bool)
        starts[-1, list(self.starts)] = True
        return dy, x, jnp.asarray(log_decay, jnp.float32), b, c, jnp.asarray(starts)


def exact(*arrays):
    dy, x, log_decay, b, c, starts = (np.asarray(a, np.float64).swapaxes(0, 1) for a in arrays)
    groups = b.shape[2]
    b, c = (a.repeat(x.shape[2] // groups, axis=2) for a in (b, c))
    decay = (np.exp(log_decay) * (1 - starts[..., None]))[..., None, None]
    states, d_states = np.zeros((2, len(x) + 1, *x.shape[1:], b.shape[3]))
    for t in range(len(x)):
        states[t + 1] = decay[t] * states[t] + x[t][..., None] * b[t][..., None, :]
    for t in reversed(range(len(x))):
        later = decay[t + 1] * d_states[t + 1] if t + 1 < len(x) else 0
        d_states[t] = later + dy[t][..., None] * c[t][..., None, :]
    y, dx = np.einsum("tbhpn,tbhn->tbhp", states[1:], c), np.einsum("tbhpn,tbhn->tbhp", d_states[:-1], b)
    db, dc = (
        np.einsum("tbhpn,tbhp->tbhn", *pair).reshape(*x.shape[:2], groups, -1, b.shape[3]).sum(axis=3)
        for pair in ((d_states[:-1], x), (states[1:], dy))
    )
    return [a.swapaxes(0, 1) for a in (y, dx, (d_states[:-1] * decay * states[:-1]).sum(axis=(3, 4)), db, dc)]


def assert_matches(scan, case, dtype, tolerance):
    """For each head or group, so that a slow one cannot hide a fast one's error."""
    arrays = case.arrays(dtype)
    results = jax.jit(functools.partial(with_gradients, scan))(*arrays)
    for name, found, wanted in zip(("y", "dx", "d log decay", "db", "dc"), results, exact(*arrays), strict=True):
        error, size = (
            np.sqrt((a**2).swapaxes(0, 2).reshape(a.shape[2], -1).sum(1))
            for a in (np.asarray(found, float) - wanted, wanted)
        )
        assert (error < tolerance * size).all(), (name, error / size)
