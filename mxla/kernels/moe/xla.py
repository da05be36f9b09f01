"""The experts tile by tile, at the cost of the rows that there are. `lax.ragged_dot` costs that for each expert."""

import contextlib

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.moe.rows import Experts, Gradients, Work, hidden_units, owners, with_gradients


def gather_sum(x_ND: Array, index_MK: Array, *, float64: bool = False) -> Array:
    """Row m is the sum of the rows `index[m]`, of which a negative one is left out."""
    with jax.enable_x64() if float64 else contextlib.nullcontext():
        rows_MKD = jnp.where(index_MK[..., None] < 0, 0, jnp.take(x_ND, index_MK, axis=0, mode="clip"))
        return rows_MKD.sum(axis=1, dtype=jnp.float64 if float64 else jnp.float32).astype(x_ND.dtype)


def tile_size(rows: int) -> int:
    """Half the rows that an expert can expect, so that a quarter at most is lost to padding on average."""
    return min(max(1 << max(rows.bit_length() - 2, 0), 8), 512)


def _tiled(x: Array, tile: int) -> Array:
    return x.reshape(-1, tile, *x.shape[1:])


def forward(work: Work, experts: Experts, *, activation: str, tile: int) -> tuple[Array, Array]:
    """The output [R, D], and the up projection [R, P x F] for the backward pass."""
    x_NRD, gates_NR, (_, width, parts, size) = _tiled(work.x_RD, tile), _tiled(work.gates_R, tile), experts[0].shape
    owner_N, up_EDF = owners(work.edges_E1, len(x_NRD)), experts.up_EDPF.reshape(-1, width, parts * size)

    def step(n: Array, outputs: tuple[Array, Array]) -> tuple[Array, Array]:
        up_RF = x_NRD[n] @ up_EDF[owner_N[n]]
        hidden_RF = hidden_units(activation, jnp.split(up_RF, parts, axis=1)) * gates_NR[n][:, None]
        y_RD = hidden_RF.astype(up_RF.dtype) @ experts.down_EFD[owner_N[n]]
        return _put(outputs[0], y_RD, n), _put(outputs[1], up_RF, n)

    empty = jnp.zeros_like(x_NRD), jnp.zeros((*gates_NR.shape, parts * size), x_NRD.dtype)
    y_NRD, up_NRF = lax.fori_loop(0, work.edges_E1[-1], step, empty)
    return y_NRD.reshape(-1, width), up_NRF.reshape(-1, parts * size)


def backward(work: Work, experts: Experts, up_RF: Array, dy_RD: Array, *, activation: str, tile: int) -> Gradients:
    x_NRD, gates_NR, up_NRF, dy_NRD = (_tiled(x, tile) for x in (work.x_RD, work.gates_R, up_RF, dy_RD))
    (_, width, parts, size), dtype = experts.up_EDPF.shape, x_NRD.dtype

    def expert(rows: tuple[Array, Array], own: tuple[Array, ...]) -> tuple[tuple[Array, Array], Experts]:
        first, stop, up_DF, down_FD = own

        def step(n: Array, totals: tuple[Array, ...]) -> tuple[Array, ...]:
            dx_NRD, d_gates_NR, d_up_DF, d_down_FD = totals
            d_hidden_RF, gate_R1 = _dot("rd,fd->rf", dy_NRD[n], down_FD), gates_NR[n][:, None]
            hidden_RF, d_parts = with_gradients(activation, jnp.split(up_NRF[n], parts, axis=1), d_hidden_RF * gate_R1)
            d_up_RF = jnp.concatenate(d_parts, axis=1).astype(dtype)
            return (
                _put(dx_NRD, jnp.einsum("rf,df->rd", d_up_RF, up_DF), n),
                _put(d_gates_NR, jnp.sum(d_hidden_RF * hidden_RF, axis=1), n),
                d_up_DF + _dot("rd,rf->df", x_NRD[n], d_up_RF),
                d_down_FD + _dot("rf,rd->fd", (hidden_RF * gate_R1).astype(dtype), dy_NRD[n]),
            )

        zeros = (jnp.zeros(x.shape, jnp.float32) for x in (up_DF, down_FD))
        dx_NRD, d_gates_NR, d_up_DF, d_down_FD = lax.fori_loop(first, stop, step, (*rows, *zeros))
        return (dx_NRD, d_gates_NR), Experts(d_up_DF.astype(dtype).reshape(width, parts, size), d_down_FD.astype(dtype))

    each = work.edges_E1[:-1], work.edges_E1[1:], experts.up_EDPF.reshape(-1, width, parts * size), experts.down_EFD
    (dx_NRD, d_gates_NR), d_experts = lax.scan(expert, (jnp.zeros_like(x_NRD), jnp.zeros_like(gates_NR)), each)
    return Gradients(dx_NRD.reshape(-1, width), d_gates_NR.ravel(), d_experts)


def _dot(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _put(stack: Array, x: Array, n: Array) -> Array:
    return lax.dynamic_update_index_in_dim(stack, x, n, 0)
