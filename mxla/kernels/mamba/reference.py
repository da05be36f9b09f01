"""The reference for Mamba-2's scan, against which the kernels are checked: one token at a time, in float32.

The recurrence is state = exp(log_decay) * state + outer(x, b), and y = state @ c. In the paper's terms, `log_decay` is
dt * A, and `x` is already multiplied by dt.

Array names end in their dimensions: B batch, S sequence, H heads, P a head's channels, N the state's size, and G the
groups of heads that share b and c.
"""

import jax.numpy as jnp
from jax import Array, lax


def step(state_BHPN: Array, x_BHP: Array, log_decay_BH: Array, b_BGN: Array, c_BGN: Array) -> tuple[Array, Array]:
    """Advances the state by one token, and returns the new state and y."""
    heads_per_group = x_BHP.shape[1] // b_BGN.shape[1]
    b_BH1N = b_BGN.astype(jnp.float32).repeat(heads_per_group, 1)[:, :, None]
    c_BH1N = c_BGN.astype(jnp.float32).repeat(heads_per_group, 1)[:, :, None]
    state_BHPN = jnp.exp(log_decay_BH)[..., None, None] * state_BHPN + x_BHP[..., None] * b_BH1N
    return state_BHPN, (state_BHPN * c_BH1N).sum(axis=-1).astype(x_BHP.dtype)


def scan(x_BSHP: Array, log_decay_BSH: Array, b_BSGN: Array, c_BSGN: Array, starts_BS: Array) -> Array:
    """Returns y [B, S, H, P]. The state is reset before each token where `starts_BS` is true."""
    log_decay_BSH = jnp.where(starts_BS[..., None], -jnp.inf, log_decay_BSH)
    tokens = [x.swapaxes(0, 1) for x in (x_BSHP, log_decay_BSH, b_BSGN, c_BSGN)]
    empty_BHPN = jnp.zeros((*tokens[0].shape[1:], b_BSGN.shape[-1]), jnp.float32)
    _, y_SBHP = lax.scan(lambda state, token: step(state, *token), empty_BHPN, tokens)
    return y_SBHP.swapaxes(0, 1)
