"""Checks and times a backend of a recurrence, such as Mamba's scan or the delta rule, against its reference.

A recurrence takes float operands [batch, sequence, heads or groups, ...] and then `starts` [batch, sequence], which is
true at each document's first token. Its shape is a dataclass with the fields `length` and `groups`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from mxla.kernels import choice
from mxla.kernels.target import Target

_CHECKED_LENGTH = 640  # The most tokens in a checked row, since the reference keeps a state for each token.

type Scan = Callable[..., Array]


def with_gradients(scan: Scan, dy: Array, *operands: Array) -> list[Array]:
    """Returns the output of `scan`, then the gradients of its float operands."""
    *floats, starts = operands
    y, pullback = jax.vjp(lambda *floats: scan(*floats, starts), *floats)
    return [y, *pullback(dy)]


@dataclasses.dataclass(frozen=True)
class ScanTrial:
    """The trial of one recurrence."""

    reference: Scan
    scanner: Callable[[str, Any, Target], Scan]  # Takes a backend's name, a shape and the device.
    sample: Callable[[Any], list[Array]]  # Gives a random output gradient, then the operands.

    def measure(self, backend: str, shape: Any, target: Target) -> tuple[float, choice.Timer]:
        """Returns the backend's relative error against the reference, and a function that times the backend."""

        @functools.cache
        def run_on(target: Target) -> Callable[..., list[Array]]:
            return jax.jit(functools.partial(with_gradients, self.scanner(backend, shape, target)))

        checked = run_on(choice.as_busy_as_at(shape.length, _CHECKED_LENGTH, target))
        return self.error(checked, shape), lambda: choice.median_seconds(run_on(target), *self.sample(shape))

    def error(self, run: Callable[..., list[Array]], shape: Any) -> float:
        """Returns the largest relative error of `run`, a jitted `with_gradients`, on the last row's last group."""
        inputs = self.sample(dataclasses.replace(shape, length=min(shape.length, _CHECKED_LENGTH)))

        def last_group(x: Array) -> Array:
            if x.ndim == 2:  # The documents' starts, which have no heads.
                return x[-1:]
            return x[-1:, :, -(x.shape[2] // shape.groups) :].astype(jnp.float32)

        @jax.jit(compiler_options=choice.REFERENCE_OPTIONS)
        def compare(results: list[Array], inputs: list[Array]) -> Array:
            expected = with_gradients(self.reference, *map(last_group, inputs))
            return choice.worst_error(map(last_group, results), expected)

        return float(compare(choice.compile_and_run(run, *inputs), inputs))
