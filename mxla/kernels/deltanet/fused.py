"""The four kernels of `programs.py` as one differentiable function, like fla's `chunk_gated_delta_rule`.

Array names end in their dimensions: B batch, S sequence, T tokens of the flattened batch, C chunks, Q a chunk's tokens,
H value heads, G key heads, K a key's channels, V a value's, N the pieces of all value heads, and P a piece's channels.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mxla.kernels.deltanet.programs import Operands
from mxla.kernels.deltanet.tiles import SIZE
from mxla.kernels.mamba.chunks import chunked, decays
from mxla.kernels.remat import save_matmul_output

LARGEST_KEY = 128
_MIN_LOG_BETA = -30.0  # Beta's gradient is found by a division, which a smaller beta would make 0 / 0.

type Run = Callable[..., dict[str, Array]]  # Runs a program, as `run(*arguments, name=...)`, on one GPU generation.


def scan(
    q_BSGK: Array,
    k_BSGK: Array,
    v_BSHV: Array,
    log_decay_BSH: Array,
    log_beta_BSH: Array,
    starts_BS: Array,
    *,
    run: Run,
) -> Array:
    """Returns the output [B, S, H, V]. The state is reset where `starts_BS` is true.

    Sequences are padded to whole chunks, and keys and values to whole pieces.
    """
    batch, length, heads, value_size = v_BSHV.shape

    def flat(x_BS: Array) -> Array:
        x_BS = jnp.pad(x_BS, [(0, 0), (0, -length % SIZE), (0, 0), (0, -x_BS.shape[3] % SIZE)])
        return x_BS.reshape(-1, *x_BS.shape[2:])

    def by_head(x_BCHQ: Array) -> Array:
        return jnp.moveaxis(x_BCHQ, 2, 0).reshape(heads, -1)

    decay = decays(log_decay_BSH, starts_BS, SIZE)
    # Only the sums' differences matter, so they are centred on zero, where float32 is most precise.
    sums_BCHQ = (decay.coarse_BCHQ - decay.coarse_BCHQ.min(axis=-1, keepdims=True) / 2) + decay.fine_BCHQ
    beta_BCQH = jnp.exp(chunked(jnp.maximum(log_beta_BSH, _MIN_LOG_BETA), SIZE))
    v_THV = flat(v_BSHV)
    operands = Operands(
        q_TGK=flat(q_BSGK),
        k_TGK=flat(k_BSGK),
        v_TNP=v_THV.reshape(len(v_THV), -1, SIZE),
        beta_HT=by_head(beta_BCQH.swapaxes(2, 3)),
        sums_HT=by_head(sums_BCHQ) * math.log2(math.e),
        entering_HT=by_head(decay.entering_BCHQ),
        leaving_HT=by_head(decay.leaving_BCHQ),
        across_HT=by_head(jnp.broadcast_to(decay.entering_BCHQ[..., -1:], sums_BCHQ.shape)),
        documents_T=chunked(starts_BS, SIZE).cumsum(axis=-1).astype(jnp.float32).ravel(),
    )
    return _scan(run, batch, operands).reshape(batch, -1, *v_THV.shape[1:])[:, :length, :, :value_size]


def _forward(run: Run, rows: int, x: Operands) -> tuple[Array, tuple]:
    """Returns the output, and what `_backward` needs."""
    within = run(x, name="matrices")
    matrices = within["solver"], within["scores"]
    results = run(x, *matrices, name="forward", rows=rows)
    return results["o"], (x, *map(save_matmul_output, (*matrices, results["u"], results["states"])))


def _backward(run: Run, rows: int, saved: tuple, do_TNP: Array) -> tuple[Operands]:
    x, solver_CHQQ, scores_CHQQ, u_TNP, states_CNPK = saved
    carried = run(x, solver_CHQQ, scores_CHQQ, do_TNP, name="backward", rows=rows)
    results = run(x, u_TNP, states_CNPK, do_TNP, carried["dv"], carried["states"], name="gradients")
    heads, length = x.beta_HT.shape

    def summed(shares: Array) -> Array:
        return shares.reshape(len(shares), heads, -1, length).sum(axis=(0, 2))

    do_dot_u_TG1 = results["do_dot_u"][0].reshape(x.k_TGK.shape[1], -1, length).sum(axis=1).T[..., None]
    gradients = Operands(
        q_TGK=(results["dq"] + do_dot_u_TG1 * x.k_TGK).astype(x.q_TGK.dtype),
        k_TGK=(results["dk"] + do_dot_u_TG1 * x.q_TGK).astype(x.k_TGK.dtype),
        v_TNP=carried["dv"],
        beta_HT=summed(results["dv_dot_u"][:1]) / x.beta_HT**2,
        sums_HT=summed(results["d_sums_at_i"] - results["d_sums_at_j"]) * math.log(2),
        entering_HT=summed(results["d_entering"]),
        leaving_HT=summed(results["d_leaving"]),
        across_HT=summed(results["d_across"]),
        documents_T=jnp.zeros_like(x.documents_T),
    )
    return (gradients,)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scan(run: Run, rows: int, operands: Operands) -> Array:
    o_TNP, _ = _forward(run, rows, operands)
    return o_TNP


_scan.defvjp(_forward, _backward)
