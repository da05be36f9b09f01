"""`kernels.attention=auto`: the check and the timing of attention's backends."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.kernels import choice
from mxla.kernels.attention import reference
from mxla.kernels.attention.backends import BACKENDS, AttentionShape, attention, obstacle, redundancy
from mxla.kernels.attention.mask import Mask, make_mask
from mxla.kernels.target import Target

_CHECKED_LENGTH = 4096  # The reference holds the whole score matrix, so it gets a slice.

type Attend = Callable[[Array, Array, Array, Mask], Array]


def _measure(backend: str, problem: AttentionShape, target: Target) -> tuple[float, choice.Timer]:
    attend = functools.partial(attention, backend=backend, target=target)
    return error(attend, problem), lambda: _seconds(attend, problem)


_SMALL = AttentionShape(1, 256, 2, 1, 64, 64, "bfloat16", packed=True)
ATTENTION = choice.Operation("attention", BACKENDS, obstacle, _measure, _SMALL, redundancy)
ENCODER = choice.Operation(
    "encoder", ("pallas", "cudnn", "xla"), obstacle, _measure, dataclasses.replace(_SMALL, causal=False)
)


def sample(problem: AttentionShape, *, mixed: bool = False) -> tuple[Array, Array, Array, Array, Mask]:
    """Random q, k, v and output gradient, and the mask.

    If packed, the documents have 500 to 1,500 tokens, or with `mixed` anything from one token to half a row.
    """
    generator = np.random.default_rng(0)
    shapes = [
        (problem.heads, problem.key_size),
        (problem.groups, problem.key_size),
        (problem.groups, problem.value_size),
        (problem.heads, problem.value_size),
    ]
    rows = (problem.batch, problem.length)
    q, k, v, do = (jnp.asarray(generator.standard_normal(rows + s, np.float32).astype(problem.dtype)) for s in shapes)
    documents = None
    if problem.packed:
        count = problem.batch * problem.length
        lengths = (problem.length / 2) ** generator.random(count) if mixed else generator.integers(500, 1500, count)
        documents = np.searchsorted(np.ceil(lengths).cumsum(), np.arange(count), "right").reshape(rows)
    mask = jax.jit(lambda ids: make_mask(*rows, causal=problem.causal, window=problem.window, documents_BS=ids))(
        documents
    )
    return q, k, v, do, mask


def with_gradients(attend: Attend, q: Array, k: Array, v: Array, do: Array, mask: Mask) -> tuple[Array, ...]:
    """The output, then the gradients of q, k and v."""
    out, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, mask), q, k, v)
    return out, *pullback(do.astype(out.dtype))


def error(attend: Attend, problem: AttentionShape) -> float:
    """The largest relative error of the output and the gradients, on the last row's last group."""
    problem = dataclasses.replace(problem, length=min(problem.length, _CHECKED_LENGTH))
    *arrays, mask = sample(problem, mixed=True)

    def part(x: Array) -> Array:
        return x[-1:, :, -(x.shape[2] // problem.groups) :].astype(jnp.float32)

    def exact(q: Array, k: Array, v: Array, mask: Mask) -> Array:
        return reference.attention(q, k, v, mask, problem.key_size**-0.5)[0]

    @jax.jit
    def compare(results: tuple[Array, ...], arrays: list[Array], mask: Mask) -> Array:
        q, k, v, do = map(part, arrays)
        wanted = with_gradients(exact, q, k, v, do, jax.tree.map(lambda x: x[-1:], mask))
        return choice.worst_error(map(part, results), wanted)

    return float(compare(choice.launched(_compiled(attend), *arrays, mask), arrays, mask))


@functools.lru_cache(maxsize=1)
def _compiled(attend: Attend) -> Callable[..., tuple[Array, ...]]:
    return jax.jit(functools.partial(with_gradients, attend))


def _seconds(attend: Attend, problem: AttentionShape) -> float:
    return choice.seconds(_compiled(attend), *sample(problem))
