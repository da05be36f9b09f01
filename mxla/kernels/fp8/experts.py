"""The experts' two passes, with all six matmuls in FP8."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from mxla.kernels.fp8 import hopper, xla
from mxla.kernels.fp8.scaling import BLOCK, GRADIENT, INPUT, WEIGHT, Operand, Recipe, counts
from mxla.kernels.hopper import chip_of
from mxla.kernels.moe.backends import Backend
from mxla.kernels.moe.rows import Gradients, Work, hidden_units, with_gradients

_UP, _DOWN = 0, 1


class Fp8Experts(NamedTuple):
    up_EDPF: Array
    down_EFD: Array
    histories: Array | None  # Of the two projections.


@dataclasses.dataclass(frozen=True)
class _Passes:
    recipe: Recipe
    activation: str
    tile: int
    by_rows: Callable[..., Array]
    by_experts: Callable[..., Array]

    def _operand(self, x: Array, kind: int, projection: int, work: Work, experts: Fp8Experts) -> Operand:
        history = None if experts.histories is None else experts.histories[projection]
        if kind == WEIGHT:
            return self.recipe.operand(x.reshape(*x.shape[:2], -1), kind, history)
        used_R1 = jnp.arange(len(x))[:, None] < work.edges_E1[-1] * self.tile  # No kernel has written the others.
        x = jnp.where(used_R1, x, 0).astype(work.x_RD.dtype)
        return self.recipe.operand(x, kind, history, min(self.tile, BLOCK))

    def forward(self, work: Work, experts: Fp8Experts) -> tuple[Array, Array]:
        def project(x: Array, w: Array, projection: int) -> Array:
            left, right = (self._operand(*pair, projection, work, experts) for pair in ((x, INPUT), (w, WEIGHT)))
            return self.by_rows(left.plain, right.transposed, work.edges_E1, work.x_RD.dtype)

        up_RF = project(work.x_RD, experts.up_EDPF, _UP)
        hidden_RF = hidden_units(self.activation, jnp.split(up_RF, experts.up_EDPF.shape[2], axis=1))
        return project(hidden_RF * work.gates_R[:, None], experts.down_EFD, _DOWN), up_RF

    def backward(self, work: Work, experts: Fp8Experts, up_RF: Array, dy_RD: Array) -> Gradients:
        def gradients(x: Array, w: Array, dy: Array, projection: int) -> tuple[Array, Array, Any]:
            pairs = (x, INPUT), (w, WEIGHT), (dy, GRADIENT)
            left, right, out = (self._operand(*pair, projection, work, experts) for pair in pairs)
            return (
                self.by_rows(out.plain, right.plain, work.edges_E1, work.x_RD.dtype),
                self.by_experts(left.transposed, out.transposed, work.edges_E1, w.dtype).reshape(w.shape),
                counts(experts.histories, left, right, out),
            )

        parts, gates_R1 = jnp.split(up_RF, experts.up_EDPF.shape[2], axis=1), work.gates_R[:, None]
        hidden_RF = hidden_units(self.activation, parts)
        d_hidden_RF, d_down_EFD, of_down = gradients(hidden_RF * gates_R1, experts.down_EFD, dy_RD, _DOWN)
        d_up_RF = jnp.concatenate(with_gradients(self.activation, parts, d_hidden_RF * gates_R1)[1], axis=1)
        dx_RD, d_up_EDPF, of_up = gradients(work.x_RD, experts.up_EDPF, d_up_RF, _UP)
        d_experts: Any = Fp8Experts(d_up_EDPF, d_down_EFD, None if of_up is None else jnp.stack([of_up, of_down]))
        return Gradients(dx_RD, (d_hidden_RF * hidden_RF).sum(axis=1), d_experts)


def in_fp8(backend: Backend, name: str, recipe: Recipe, activation: str) -> Backend:
    """The backend of this name, with its rows moved as before."""
    recipe.check_experts(name)
    module, options = (xla, {"tile": backend.tile}) if name == "xla" else (hopper, {"chip": chip_of(recipe.target)})
    products = (functools.partial(function, **options) for function in (module.by_rows, module.by_experts))
    passes: Any = _Passes(recipe, activation, backend.tile, *products)
    return backend._replace(forward=passes.forward, backward=passes.backward)
