"""`kernels.attention=auto` in generation: the check and the timing of the backends."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.kernels import choice
from mxla.kernels.paged import reference
from mxla.kernels.paged.backends import PagedShape, attention, obstacle
from mxla.kernels.paged.pages import PAGE, KVRange, Pages, widened
from mxla.kernels.target import Target

_LENGTHS = 1000, 1, 0, 129, 640, 64, 777, 300


def sample(
    problem: PagedShape, backend: str, lengths: Sequence[int], queries: int = 1, window: int | None = None
) -> tuple[Array, Pages, KVRange]:
    """Random queries for the last positions of rows of these lengths, in shuffled pages."""
    generator, longest = np.random.default_rng(0), max(lengths)
    columns = -(-min(longest, (window or longest) + queries + PAGE) // PAGE)

    def draw(*shape: int) -> Array:
        return jnp.asarray(generator.standard_normal(shape, np.float32).astype(problem.dtype))

    empty = jax.eval_shape(lambda: problem.empty(len(lengths) * columns, PAGE, backend))
    sizes = zip(empty, (problem.key_size, problem.value_size), strict=True)
    pages = Pages(*(widened(draw(*x.shape[:3], size), x.shape[3]) for x, size in sizes if x is not None))
    table_BP = generator.permutation(len(lengths) * columns).reshape(-1, columns)
    stop_BS = np.maximum(np.array(lengths)[:, None] + np.arange(1 - queries, 1), 0)
    reach = table_BP, np.maximum(stop_BS - (window or longest), 0), stop_BS
    q_BSHK = draw(len(lengths), queries, problem.heads, problem.key_size)
    return q_BSHK, pages, KVRange(*(jnp.asarray(x, jnp.int32) for x in reach))


def _measure(backend: str, problem: PagedShape, target: Target) -> tuple[float, choice.Timer]:
    sizes = {"scale": problem.key_size**-0.5, "value_size": problem.value_size}
    attend = jax.jit(functools.partial(attention, **sizes, backend=backend, target=target))
    exact = jax.jit(functools.partial(reference.attention, **sizes, length=max(_LENGTHS)))
    cases = sample(problem, backend, _LENGTHS), sample(problem, backend, _LENGTHS[:1], queries=100, window=500)
    error = choice.worst_error((choice.launched(attend, *case) for case in cases), (exact(*case) for case in cases))
    return float(error), lambda: choice.seconds(attend, *cases[0])


PAGED = choice.Operation(
    "attention", ("pallas", "cudnn", "xla"), obstacle, _measure, PagedShape(2, 1, 64, 64, "bfloat16")
)
