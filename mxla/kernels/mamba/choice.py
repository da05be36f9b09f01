"""`kernels.mamba=auto`: the check and the timing of the scan's backends."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.kernels import choice
from mxla.kernels.mamba import reference
from mxla.kernels.mamba.backends import BACKENDS, MambaShape, obstacle, scan
from mxla.kernels.target import Target

_CHECKED_LENGTH = 640  # The reference keeps a state for each token, so it gets a slice.

type Scan = Callable[..., Array]


def _measure(backend: str, problem: MambaShape, target: Target) -> tuple[float, choice.Timer]:
    run = jax.jit(functools.partial(with_gradients, scanner(backend, problem, target)))
    return error(run, problem), lambda: choice.seconds(run, *sample(problem))


MAMBA = choice.Operation("mamba", BACKENDS, obstacle, _measure, MambaShape(1, 200, 1, 1, 64, 64, 128, "bfloat16"))


def scanner(backend: str, problem: MambaShape, target: Target) -> Scan:
    return functools.partial(scan, backend=backend, target=target, chunk=problem.chunk)


def sample(problem: MambaShape) -> list[Array]:
    """The output's gradient, then the operands: decays from slow to fast, and a document in 300 tokens."""
    generator, rows = np.random.default_rng(0), (problem.batch, problem.length)
    shapes = [(problem.heads, problem.head_size)] * 2 + [(problem.groups, problem.state)] * 2
    dy, x, b, c = (generator.standard_normal(rows + shape, np.float32).astype(problem.dtype) for shape in shapes)
    rates = np.geomspace(2, 0.002, problem.heads, dtype=np.float32)
    log_decay = -rates * generator.exponential(size=(*rows, problem.heads)).astype(np.float32)
    return list(map(jnp.asarray, (dy, x, log_decay, b, c, generator.random(rows) < 1 / 300)))


def with_gradients(scan: Scan, dy: Array, *operands: Array) -> list[Array]:
    """The output, then the gradients of x, the log decay, b and c."""
    y, pullback = jax.vjp(lambda *floats: scan(*floats, operands[-1]), *operands[:-1])
    return [y, *pullback(dy)]


def error(run: Callable[..., list[Array]], problem: MambaShape) -> float:
    """The largest relative error of a jitted `with_gradients`, on the last row's last group."""
    given = sample(dataclasses.replace(problem, length=min(problem.length, _CHECKED_LENGTH)))

    def part(x: Array) -> Array:
        return x[-1:] if x.ndim == 2 else x[-1:, :, -(x.shape[2] // problem.groups) :].astype(jnp.float32)

    @jax.jit
    def compare(results: list[Array], given: list[Array]) -> Array:
        return choice.worst_error(map(part, results), with_gradients(reference.scan, *map(part, given)))

    return float(compare(choice.launched(run, *given), given))
