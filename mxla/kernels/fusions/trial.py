"""The trial of a fusion's backends, with which `auto` takes the Pallas kernel only if it is right and beats XLA.

A backend is one implementation of an operation: `pallas`, or `xla`, which is plain JAX. Each runs forward and backward
on random inputs, and is compared with `xla` in float32. The `target` is the device, and a `Shape` describes one call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mxla.kernels import choice
from mxla.kernels.table import Backend
from mxla.kernels.target import Target
from mxla.kernels.tuning import table_for

_INTERPRETED_TOKENS = 37


def operation[Shape](
    name: str,
    table: tuple[Backend[Shape, Any], ...],
    *,
    sample: Callable[[Shape, int], Sequence[Array]],
    with_gradients: Callable[..., Sequence[Array]],
    timed_tokens: Callable[[Shape], int],
    small: Shape,
) -> choice.Operation[Shape]:
    """Returns the operation that `kernels.NAME` chooses a backend for.

    `sample(shape, tokens)` draws inputs, and `with_gradients(backend, target, shape, *inputs)` returns the outputs and
    gradients. `timed_tokens(shape)` must be so many that a call takes far longer than its launch. `small` is the shape
    at which `mxla doctor` checks it.
    """

    def measure(backend: str, shape: Shape, target: Target) -> tuple[float, choice.Timer]:
        options = dict(table_for(target).xla_options)
        run = jax.jit(functools.partial(with_gradients, backend, target, shape), compiler_options=options)

        @jax.jit(compiler_options=choice.REFERENCE_OPTIONS)
        def error(results: Sequence[Array], inputs: Sequence[Array]) -> Array:
            wide = [x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in inputs]
            with jax.default_matmul_precision("highest"):
                return choice.worst_error(results, with_gradients("xla", target, shape, *wide))

        def timer() -> float:
            return choice.median_seconds(run, *sample(shape, timed_tokens(shape)))

        # On a GPU: more tokens than its thread blocks take at once, in an odd number, which leaves a ragged tile.
        tokens = 2 * (timed_tokens(shape) // 8) + 1 if target.gpu else _INTERPRETED_TOKENS
        inputs = sample(shape, tokens)
        return float(error(choice.compile_and_run(run, *inputs), inputs)), timer

    return choice.Operation(name, table, measure, small)


@functools.partial(jax.jit, static_argnums=(0, 1))
def normal(shapes: tuple[tuple[int, ...], ...], dtype: str) -> list[Array]:
    """Returns an array of each shape, drawn on the device from the standard normal distribution with a fixed seed."""
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(shapes))
    return [jax.random.normal(key, shape).astype(dtype) for key, shape in zip(keys, shapes, strict=True)]
