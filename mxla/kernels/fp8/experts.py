"""The forward and backward passes of MoE experts, with all six grouped matmuls in FP8.

They are the forward, dgrad and wgrad matmuls of the up and the down projection, as in Transformer Engine's
`GroupedLinear`. `sharding/experts.py` switches to them with `in_fp8`.

A row is a token's copy for one expert, and each expert's rows fill whole tiles of `tile` rows. `ExpertRows` holds the
rows x, sorted by expert, their routing weights (`gates`), and the `edges` between the experts, counted in tiles.
An FP8 `Operand` has a `plain` and a `transposed` form, since every matmul contracts the last dimension of both sides.
The matmul `by_rows` multiplies each row by its expert's matrix, and `by_experts` sums over each expert's rows.
Under delayed scaling, a matmul's amax history is a table [3, 256] by operand and float32 exponent. Its "gradient"
(`counts`) marks this call's three exponents, and the train step updates the history from the sum of those marks.

Array names end in their dimensions: R rows, E experts, E1 one more than E, D the model's width, F an expert's hidden
size, and P parts of the up projection (2 for a GLU, or else 1). In `up_RF` and its gradient, F stands for P x F.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from mxla.config.activation import Activation
from mxla.kernels.fp8.backends import Matmuls, matmuls_of
from mxla.kernels.fp8.recipe import GRADIENT, INPUT, WEIGHT, Recipe, counts
from mxla.kernels.fp8.scaling import BLOCK, Operand
from mxla.kernels.moe.backends import ExpertKernels
from mxla.kernels.moe.rows import ExpertRows, Gradients, hidden_units, with_gradients

_UP, _DOWN = 0, 1  # Each projection's index in `Fp8Experts.histories`.


class Fp8Experts(NamedTuple):
    """The experts' weights, with the amax histories of their two projections under delayed scaling."""

    up_EDPF: Array
    down_EFD: Array
    histories: Array | None  # None under the current and the blockwise scaling recipe.


@dataclasses.dataclass(frozen=True)
class _Passes:
    """The experts' forward and backward pass. XLA applies the activation between the FP8 matmuls."""

    recipe: Recipe
    activation: Activation
    tile: int
    matmuls: Matmuls

    def _operand(self, x: Array, role: int, projection: int, work: ExpertRows, experts: Fp8Experts) -> Operand:
        """Casts `x` to FP8. `role` is INPUT, WEIGHT or GRADIENT (of the output), and `projection` is _UP or _DOWN."""
        history = None if experts.histories is None else experts.histories[projection]
        if role == WEIGHT:
            return self.recipe.operand(x.reshape(*x.shape[:2], -1), role, history)
        # No kernel has written the rows past the last expert's, and they must not affect the scales.
        used_rows = work.edges_E1[-1] * self.tile
        return self.recipe.operand(x.astype(work.x_RD.dtype), role, history, min(self.tile, BLOCK), used_rows=used_rows)

    def forward(self, work: ExpertRows, experts: Fp8Experts) -> tuple[Array, Array]:
        """Returns the output [R, D], and the up projection [R, P x F] for the backward pass."""

        def project(x: Array, w: Array, projection: int) -> Array:
            x_fp8 = self._operand(x, INPUT, projection, work, experts)
            w_fp8 = self._operand(w, WEIGHT, projection, work, experts)
            return self.matmuls.by_rows(x_fp8.plain, w_fp8.transposed, work.edges_E1, work.x_RD.dtype)

        up_RF = project(work.x_RD, experts.up_EDPF, _UP)
        hidden_RF = hidden_units(self.activation, jnp.split(up_RF, experts.up_EDPF.shape[2], axis=1))
        return project(hidden_RF * work.gates_R[:, None], experts.down_EFD, _DOWN), up_RF

    def backward(self, work: ExpertRows, experts: Fp8Experts, up_RF: Array, dy_RD: Array) -> Gradients:
        """Returns the gradients of the rows, the routing weights, the experts' weights and their amax histories.

        A history's "gradient" is its update: `counts` marks the exponent of each operand's amax in this call. It takes
        the operands in the order of a history's rows: INPUT, WEIGHT, GRADIENT.
        """

        def gradients(x: Array, w: Array, dy: Array, projection: int) -> tuple[Array, Array, Any]:
            x_fp8 = self._operand(x, INPUT, projection, work, experts)
            w_fp8 = self._operand(w, WEIGHT, projection, work, experts)
            dy_fp8 = self._operand(dy, GRADIENT, projection, work, experts)
            dx = self.matmuls.by_rows(dy_fp8.plain, w_fp8.plain, work.edges_E1, work.x_RD.dtype)
            dw = self.matmuls.by_experts(x_fp8.transposed, dy_fp8.transposed, work.edges_E1, w.dtype)
            return dx, dw.reshape(w.shape), counts(experts.histories, x_fp8, w_fp8, dy_fp8)

        parts = jnp.split(up_RF, experts.up_EDPF.shape[2], axis=1)
        gates_R1 = work.gates_R[:, None]
        hidden_RF = hidden_units(self.activation, parts)
        d_hidden_RF, d_down_EFD, down_counts = gradients(hidden_RF * gates_R1, experts.down_EFD, dy_RD, _DOWN)
        _, d_parts = with_gradients(self.activation, parts, d_hidden_RF * gates_R1)
        d_up_RF = jnp.concatenate(d_parts, axis=1)
        dx_RD, d_up_EDPF, up_counts = gradients(work.x_RD, experts.up_EDPF, d_up_RF, _UP)
        d_histories = None if up_counts is None else jnp.stack([up_counts, down_counts])
        d_experts: Any = Fp8Experts(d_up_EDPF, d_down_EFD, d_histories)
        return Gradients(dx_RD, (d_hidden_RF * hidden_RF).sum(axis=1), d_experts)


def in_fp8(backend: ExpertKernels, name: str, recipe: Recipe, activation: Activation) -> ExpertKernels:
    """Returns `backend` with FP8 forward and backward passes. Its token permutation stays as it is.

    `name` is the backend's name in `kernels.moe`, such as "pallas" or "xla", and selects the FP8 matmuls. The new
    passes take their weights as `Fp8Experts`. Raises InputError for "xla" with the blockwise recipe on a GPU, where XLA
    would not use the FP8 tensor cores.
    """
    recipe.check_experts(name)
    matmuls = matmuls_of(name, recipe.target, tile=backend.tile)
    passes: Any = _Passes(recipe, activation, backend.tile, matmuls)
    return backend._replace(forward=passes.forward, backward=passes.backward)
