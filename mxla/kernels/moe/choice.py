"""`kernels.moe=auto`: the check and the timing of the experts' backends."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.kernels import choice
from mxla.kernels.moe import reference
from mxla.kernels.moe.backends import BACKENDS, Backend, MoeShape, backend_of, obstacle
from mxla.kernels.moe.rows import Experts, Work
from mxla.kernels.target import Target

_COUNTS = (300, 0, 129)  # Tokens of the checked experts: several tiles, none, and one past a tile.


def _measure(name: str, problem: MoeShape, target: Target) -> tuple[float, choice.Timer]:
    counts = _COUNTS if target.gpu else (3, 0)  # The interpreter is slow.
    backend = backend_of(name, target, problem.activation, max(counts))
    run, given = jax.jit(functools.partial(with_gradients, backend)), sample(problem, backend.tile, counts)
    return error(choice.launched(run, given), given, problem.activation), lambda: choice.seconds(run, given)


MOE = choice.Operation("moe", BACKENDS, obstacle, _measure, MoeShape(128, 128, 2, "swiglu", "bfloat16"))


class Sample(NamedTuple):
    x_TD: Array
    dy_TD: Array
    gates_TE: Array  # Zero where a token does not go to an expert.
    experts: Experts
    places_TE: Array  # The row of each choice, or -1.
    sources_R2: Array  # The token and expert of each row, or -1.
    edges_E1: Array


def sample(problem: MoeShape, tile: int, counts: tuple[int, ...]) -> Sample:
    """One unused tile follows the experts' own."""
    generator, tokens = np.random.default_rng(0), max(counts) + 20
    edges = np.cumsum([0, *(-(-count // tile) for count in counts)], dtype=np.int32)
    places, sources = np.full((tokens, len(counts)), -1, np.int32), np.full(((edges[-1] + 1) * tile, 2), -1, np.int32)
    for expert, count in enumerate(counts):
        chosen, rows = generator.permutation(tokens)[:count], edges[expert] * tile + np.arange(count)
        places[chosen, expert], sources[rows, 0], sources[rows, 1] = rows, chosen, expert
    keys, width, hidden = iter(jax.random.split(jax.random.key(0), 4)), problem.width, problem.hidden

    def normal(inputs: int, *shape: int) -> Array:
        return (jax.random.normal(next(keys), shape) / inputs**0.5).astype(problem.dtype)

    experts = Experts(
        normal(width, len(counts), width, problem.parts, hidden), normal(hidden, len(counts), hidden, width)
    )
    gates = generator.random(places.shape, np.float32) * (places >= 0)
    x, dy = normal(1, tokens, width), normal(1, tokens, width)
    return Sample(x, dy, jnp.asarray(gates), experts, *map(jnp.asarray, (places, sources, edges)))


def with_gradients(backend: Backend, given: Sample) -> list[Array]:
    """The output, then the gradients of the tokens, the gates and the two weights."""
    tokens_R1, places_TE = given.sources_R2[:, :1], given.places_TE
    gates_R = jnp.where(tokens_R1[:, 0] < 0, 0, given.gates_TE[*given.sources_R2.T])
    work = Work(backend.gather_sum(given.x_TD, tokens_R1), gates_R, given.edges_E1)
    y_RD, up_RF = backend.forward(work, given.experts)
    dx_RD, d_gates_R, d_experts = backend.backward(
        work, given.experts, up_RF, backend.gather_sum(given.dy_TD, tokens_R1)
    )
    y_TD, dx_TD = (backend.gather_sum(x, places_TE) for x in (y_RD, dx_RD))
    return [y_TD, dx_TD, jnp.where(places_TE < 0, 0, d_gates_R[places_TE]), *d_experts]


@functools.partial(jax.jit, static_argnums=2)
def _errors(results: list[Array], given: Sample, activation: str) -> Array:
    def exact(x_TD: Array, gates_TE: Array, experts: Experts) -> Array:
        return reference.mixture(x_TD, gates_TE * (given.places_TE >= 0), experts, activation)

    inputs = jax.tree.map(lambda x: x.astype(jnp.float32), (given.x_TD, given.gates_TE, given.experts))
    y_TD, pullback = jax.vjp(exact, *inputs)
    return choice.worst_error(results, jax.tree.leaves((y_TD, pullback(given.dy_TD.astype(jnp.float32)))))


def error(results: list[Array], given: Sample, activation: str) -> float:
    return float(_errors(results, given, activation))
