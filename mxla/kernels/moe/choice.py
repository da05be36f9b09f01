"""Checks and times the backends of the MoE experts (grouped GEMMs), so that `kernels.moe=auto` can choose one.

`MOE` is the entry that the choice of kernels reads. Its *trial* runs a backend forward and backward on random inputs,
and compares it with a float32 reference. A *row* is one token's copy for one expert. Rows are sorted by expert, and
each expert's are padded to whole *tiles* of `backend.tile` rows. *Gates* are the router's weights.

Array names end in their dimensions: T tokens, R rows, E experts, E1 one more than E, D the model's width, F an
expert's hidden size, and P the parts of the up projection (2 with a gated activation).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.config.activation import Activation
from mxla.kernels import choice
from mxla.kernels.moe import reference
from mxla.kernels.moe.backends import BACKENDS, ExpertKernels, MoeShape, expert_kernels
from mxla.kernels.moe.rows import ExpertRows, Experts
from mxla.kernels.target import Target

_COUNTS = (300, 0, 129)  # Tokens of the checked experts: several tiles, none, and one past a tile.


def _measure(name: str, shape: MoeShape, target: Target) -> tuple[float, choice.Timer]:
    """Returns the named backend's error against the reference, and a function that times it."""
    counts = _COUNTS if target.gpu else (3, 0)  # On a CPU, Pallas kernels run in a slow interpreter.
    backend = expert_kernels(name, target, shape.activation, rows=max(counts), dtype=shape.dtype)
    run = jax.jit(functools.partial(with_gradients, backend))
    inputs = sample(shape, backend.tile, counts)
    results = choice.compile_and_run(run, inputs)
    return error(results, inputs, shape.activation), lambda: choice.median_seconds(run, inputs)


_SMALL = MoeShape(width=128, hidden=128, parts=2, activation="swiglu", dtype="bfloat16")  # For `mxla doctor`.
MOE = choice.Operation("moe", BACKENDS, _measure, small=_SMALL)


class TrialInputs(NamedTuple):
    """Random tokens and experts, with a routing of the tokens to rows that are sorted by expert."""

    x_TD: Array
    dy_TD: Array  # The gradient of the output.
    gates_TE: Array  # Zero where a token does not go to an expert.
    experts: Experts
    rows_TE: Array  # The row of each token for each expert, or -1 if it does not go there.
    sources_R2: Array  # The token and expert of each row, or -1 for padding.
    edges_E1: Array  # Expert e has the tiles from edges[e] to edges[e + 1].


def sample(shape: MoeShape, tile: int, counts: tuple[int, ...]) -> TrialInputs:
    """Returns inputs in which expert e gets `counts[e]` tokens. One unused tile follows the experts' tiles."""
    generator = np.random.default_rng(0)
    tokens = max(counts) + 20  # Any surplus will do, so that no expert gets every token.
    edges = np.cumsum([0, *(-(-count // tile) for count in counts)], dtype=np.int32)
    rows_TE = np.full((tokens, len(counts)), -1, np.int32)
    sources_R2 = np.full(((edges[-1] + 1) * tile, 2), -1, np.int32)
    for expert, count in enumerate(counts):
        chosen = generator.permutation(tokens)[:count]
        rows = edges[expert] * tile + np.arange(count)
        rows_TE[chosen, expert] = rows
        sources_R2[rows, 0] = chosen
        sources_R2[rows, 1] = expert
    keys = iter(jax.random.split(jax.random.key(0), 4))

    def normal(*sizes: int, fan_in: int = 1) -> Array:
        return (jax.random.normal(next(keys), sizes) / fan_in**0.5).astype(shape.dtype)

    experts = Experts(
        up_EDPF=normal(len(counts), shape.width, shape.parts, shape.hidden, fan_in=shape.width),
        down_EFD=normal(len(counts), shape.hidden, shape.width, fan_in=shape.hidden),
    )
    gates_TE = np.where(rows_TE >= 0, generator.random(rows_TE.shape, np.float32), 0)
    return TrialInputs(
        x_TD=normal(tokens, shape.width),
        dy_TD=normal(tokens, shape.width),
        gates_TE=jnp.asarray(gates_TE),
        experts=experts,
        rows_TE=jnp.asarray(rows_TE),
        sources_R2=jnp.asarray(sources_R2),
        edges_E1=jnp.asarray(edges),
    )


def with_gradients(backend: ExpertKernels, inputs: TrialInputs) -> list[Array]:
    """Returns the experts' output, then the gradients of the tokens, the routing weights and both projections.

    `_errors` pairs these with the reference's by position, so the gradients follow the order of `exact`'s arguments.
    """
    tokens_R1 = inputs.sources_R2[:, :1]  # The index of each row's token.
    rows_TE = inputs.rows_TE
    gates_R = jnp.where(tokens_R1[:, 0] < 0, 0, inputs.gates_TE[*inputs.sources_R2.T])
    # `gather_sum(x, indices)` sums the indexed rows of x, skipping -1. It both permutes the tokens and combines them.
    work = ExpertRows(backend.gather_sum(inputs.x_TD, tokens_R1), gates_R, inputs.edges_E1)
    y_RD, up_RF = backend.forward(work, inputs.experts)  # The up projection is kept for the backward pass.
    dy_RD = backend.gather_sum(inputs.dy_TD, tokens_R1)
    dx_RD, d_gates_R, d_experts = backend.backward(work, inputs.experts, up_RF, dy_RD)
    y_TD = backend.gather_sum(y_RD, rows_TE)
    dx_TD = backend.gather_sum(dx_RD, rows_TE)
    return [y_TD, dx_TD, jnp.where(rows_TE < 0, 0, d_gates_R[rows_TE]), *d_experts]


@functools.partial(jax.jit, static_argnums=2, compiler_options=choice.REFERENCE_OPTIONS)
def _errors(results: list[Array], inputs: TrialInputs, activation: Activation) -> Array:
    def exact(x_TD: Array, gates_TE: Array, experts: Experts) -> Array:
        return reference.mixture(x_TD, gates_TE * (inputs.rows_TE >= 0), experts, activation)

    in_float32 = jax.tree.map(lambda x: x.astype(jnp.float32), (inputs.x_TD, inputs.gates_TE, inputs.experts))
    y_TD, pullback = jax.vjp(exact, *in_float32)
    return choice.worst_error(results, jax.tree.leaves((y_TD, pullback(inputs.dy_TD.astype(jnp.float32)))))


def error(results: list[Array], inputs: TrialInputs, activation: Activation) -> float:
    """Returns the largest relative error of the results of `with_gradients`, against the float32 reference."""
    return float(_errors(results, inputs, activation))
