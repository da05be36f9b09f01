"""The form in which gpu-check and gpu-tune take one Pallas kernel, and its random inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Case(NamedTuple):
    run: Callable[..., Any]  # Launches the kernel on the inputs.
    draw: Callable[[], tuple[tuple, Any]]  # Gives the inputs, and the results that are wanted.
    flops: float = 0
    bytes: float = 0  # Of a kernel that waits for memory.


def normal(*shapes: tuple[int, ...]) -> list[Array]:
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(shapes))
    return [jax.random.normal(key, shape, jnp.bfloat16) for key, shape in zip(keys, shapes, strict=True)]
