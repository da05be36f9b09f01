"""The MoE experts' forward and backward passes as grouped matmuls, on mxla's Pallas kernels for Hopper GPUs.

This is the `pallas` backend of `kernels.moe`, whose counterpart is Megatron's `GroupedMLP`. Widths that are no multiple
of 128 are padded with zeros. For the rows of expert e, it computes:

    up = x @ w_up[e],  hidden = gates * act(up),  y = hidden @ w_down[e]

`ExpertRows` holds the rows x, sorted by expert, their routing weights (`gates`), and the `edges` between the experts'
tiles of rows. `Chip` describes the GPU. `call` runs a kernel on it or, for a CPU, in Pallas's interpreter.

Array names end in their dimensions: R rows (a token's copy for one expert), E experts, E1 one more than E, D the
model's width, F an expert's hidden size, and P parts of the up projection (2 for a GLU, or else 1).
"""

import jax.numpy as jnp
from jax import Array

from mxla.kernels.hopper import Chip, call
from mxla.kernels.moe import hopper_gather
from mxla.kernels.moe.hopper_products import COLUMNS, hidden_gradients, product, up_projection, weight_gradients
from mxla.kernels.moe.rows import ExpertRows, Experts, Gradients


def _padded(x: Array, *, dims: tuple[int, ...]) -> Array:
    """Pads these dimensions with zeros to a multiple of the kernels' 128 columns."""
    return jnp.pad(x, [(0, -size % COLUMNS if dim in dims else 0) for dim, size in enumerate(x.shape)])


def _matrices(experts: Experts) -> tuple[Array, Array]:
    """Returns the padded weights as one matrix for each expert: up [E, D, P x F] and down [E, F, D]."""
    up_EDPF = _padded(experts.up_EDPF, dims=(1, 3))
    return up_EDPF.reshape(*up_EDPF.shape[:2], -1), _padded(experts.down_EFD, dims=(1, 2))


def gather_sum(x_ND: Array, index_MK: Array, *, chip: Chip) -> Array:
    """Returns [M, D], whose row m is the sum of the K rows `x[index[m]]`. A negative index is left out.

    It permutes tokens into rows, and sums rows back into tokens. It adds in float32, and returns the dtype of `x`.
    """
    return call(hopper_gather.gather_sum, chip, _padded(x_ND, dims=(1,)), index_MK)[:, : x_ND.shape[1]]


def forward(work: ExpertRows, experts: Experts, *, activation: str, chip: Chip) -> tuple[Array, Array]:
    """Returns the output [R, D], and the padded up projection [R, P x F] for the backward pass.

    In both, and in the rows' gradients from `backward`, the rows after the last expert's tiles are uninitialised.
    """
    up_EDF, down_EFD = _matrices(experts)
    parts = experts.up_EDPF.shape[2]
    padded = work._replace(x_RD=_padded(work.x_RD, dims=(1,)))
    hidden_RF, up_RF = call(up_projection, chip, padded, up_EDF, activation=activation, parts=parts)
    y_RD = call(product, chip, hidden_RF, down_EFD, work.edges_E1, transposed=False)
    return y_RD[:, : experts.down_EFD.shape[2]], up_RF


def backward(
    work: ExpertRows, experts: Experts, up_RF: Array, dy_RD: Array, *, activation: str, chip: Chip
) -> Gradients:
    """Returns the gradients of the rows, the routing weights and the experts' weights, from four grouped matmuls.

    `up_RF` is the second result of `forward`, and `dy_RD` the output's gradient.
    """
    up_EDF, down_EFD = _matrices(experts)
    expert_count, width, parts, ffn_size = experts.up_EDPF.shape
    x_RD = _padded(work.x_RD, dims=(1,))
    dy_RD = _padded(dy_RD, dims=(1,))
    edges_E1 = work.edges_E1
    # This kernel multiplies the output's gradient by w_down, so that gradient takes the place of the rows x.
    hidden_RF, d_up_RF, d_gates_R = call(
        hidden_gradients, chip, work._replace(x_RD=dy_RD), down_EFD, up_RF, activation=activation
    )
    dx_RD = call(product, chip, d_up_RF, up_EDF, edges_E1, transposed=True)
    d_up_EDPF = call(weight_gradients, chip, x_RD, d_up_RF, edges_E1).reshape(expert_count, x_RD.shape[1], parts, -1)
    d_down_EFD = call(weight_gradients, chip, hidden_RF, dy_RD, edges_E1)
    d_experts = Experts(d_up_EDPF[:, :width, :, :ffn_size], d_down_EFD[:, :ffn_size, :width])
    return Gradients(dx_RD[:, :width], d_gates_R, d_experts)
