"""Checks and times the backends of Mamba's scan, so that `kernels.mamba=auto` can choose one.

A backend is one implementation, `pallas` or `xla`. Each runs forward and backward on random inputs, and is compared
with a float32 reference. `kernels/choice.py` then takes the fastest correct one. The `target` is the device.

The scan has five operands: the input x, each token's log decay (dt x A), Mamba's projections b and c, which the heads
of a group share, and `starts`, which is true at each document's first token.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.kernels import choice
from mxla.kernels.mamba import reference
from mxla.kernels.mamba.backends import BACKENDS, MambaShape, scan
from mxla.kernels.target import Target

_CHECKED_LENGTH = 640  # The most tokens in a checked row, since the reference keeps a state for each token.

type Scan = Callable[..., Array]


def _measure(backend: str, shape: MambaShape, target: Target) -> tuple[float, choice.Timer]:
    """Returns the backend's relative error against the reference, and a function that times the backend."""

    @functools.cache
    def run_on(target: Target) -> Callable[..., list[Array]]:
        return jax.jit(functools.partial(with_gradients, scanner(backend, shape, target)))

    checked = run_on(choice.as_busy_as_at(shape.length, _CHECKED_LENGTH, target))
    return error(checked, shape), lambda: choice.median_seconds(run_on(target), *sample(shape))


# The shape at which `mxla doctor` checks the installation.
_SMALL = MambaShape(batch=1, length=200, heads=1, groups=1, head_size=64, state=64, chunk=128, dtype="bfloat16")
MAMBA = choice.Operation("mamba", BACKENDS, _measure, small=_SMALL)


def scanner(backend: str, shape: MambaShape, target: Target) -> Scan:
    """Returns the named backend's scan as a function of its five operands alone."""
    return functools.partial(scan, backend=backend, target=target, chunk=shape.chunk)


def sample(shape: MambaShape) -> list[Array]:
    """Returns a random output gradient, then the scan's operands.

    The heads decay at rates from fast to slow, and one token in 300 starts a document.
    """
    generator = np.random.default_rng(0)
    rows = (shape.batch, shape.length)

    def normal(count: int, size: int) -> np.ndarray:
        return generator.standard_normal((*rows, count, size), np.float32).astype(shape.dtype)

    dy = normal(shape.heads, shape.head_size)
    x = normal(shape.heads, shape.head_size)
    b = normal(shape.groups, shape.state)
    c = normal(shape.groups, shape.state)
    rates = np.geomspace(2, 0.002, shape.heads, dtype=np.float32)
    log_decay = -rates * generator.exponential(size=(*rows, shape.heads)).astype(np.float32)
    starts = generator.random(rows) < 1 / 300
    return [jnp.asarray(array) for array in (dy, x, log_decay, b, c, starts)]


def with_gradients(scan: Scan, dy: Array, *operands: Array) -> list[Array]:
    """Returns the output of `scan`, then the gradients of x, the log decay, b and c."""
    x, log_decay, b, c, starts = operands
    y, pullback = jax.vjp(lambda *floats: scan(*floats, starts), x, log_decay, b, c)
    return [y, *pullback(dy)]


def error(run: Callable[..., list[Array]], shape: MambaShape) -> float:
    """Returns the largest relative error of `run`, a jitted `with_gradients`, on the last row's last group."""
    inputs = sample(dataclasses.replace(shape, length=min(shape.length, _CHECKED_LENGTH)))

    def last_group(x: Array) -> Array:
        """Takes from [batch, sequence, heads or groups, ...] the last row, and what belongs to the last group."""
        if x.ndim == 2:  # The documents' starts, which have no heads.
            return x[-1:]
        return x[-1:, :, -(x.shape[2] // shape.groups) :].astype(jnp.float32)

    @jax.jit
    def compare(results: list[Array], inputs: list[Array]) -> Array:
        return choice.worst_error(map(last_group, results), with_gradients(reference.scan, *map(last_group, inputs)))

    return float(compare(choice.compile_and_run(run, *inputs), inputs))
