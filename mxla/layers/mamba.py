"""The Mamba-2 block (Dao and Gu, 2024)."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from mxla.config.model import ModelConfig
from mxla.kernels.attention.mask import make_mask
from mxla.kernels.mamba import reference, xla
from mxla.kernels.mamba.backends import scan
from mxla.kernels.remat import save_matmul_output
from mxla.kernels.target import Kernels
from mxla.layers.linear import ColumnLinear, RowLinear
from mxla.layers.mlp import silu
from mxla.layers.residual import Residual
from mxla.runtime.blocks import Arrays, CacheSpec, Context
from mxla.sharding.context import as_chunks, cp_shard
from mxla.sharding.context_scan import carried_in, with_earlier_tokens
from mxla.sharding.layout import Layout

_FASTEST = 60.0  # Of log(A). Far past any memory, and short of an overflow.


def _stored(x: Array, dtype: DTypeLike) -> Array:
    """It and its gradient pass through memory in this type. XLA would keep them in float32, or compute them often."""
    return x if dtype == jnp.float32 else lax.optimization_barrier(x.astype(dtype)).astype(jnp.float32)


class Mamba(Residual):
    """All weights are laid out by group, which tensor parallelism splits. A group's features are z, x, B, C and dt."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config)
        self.sizes = sizes = config.mamba
        heads, groups, bias = sizes.head_count(config.width), sizes.groups, config.biased_mamba
        inner = heads * sizes.head_size
        self.channels = inner // groups  # Of a group's z, and of its x.
        self.convolved = self.channels + 2 * sizes.state

        def uniform(low: float, high: float, *shape: int) -> Array:
            return jax.random.uniform(rngs.params(), shape, jnp.float32, low, high)

        def by_head(values_H: Array) -> nnx.Param:
            return nnx.Param(values_H, role="bias", tensor_dim=0, float32=True)

        features = groups, self.channels + self.convolved + heads // groups
        self.up = ColumnLinear(config.width, features, split=0, bias=bias, std=config.init_std, rngs=rngs)
        bound, shape = sizes.conv_width**-0.5, (groups, self.convolved)
        self.conv = nnx.Param(uniform(-bound, bound, sizes.conv_width, *shape), role="convolution", tensor_dim=1)
        self.conv_bias = (
            nnx.Param(uniform(-bound, bound, *shape), role="bias", tensor_dim=0) if sizes.conv_bias else None
        )
        step_H = jnp.exp(uniform(math.log(sizes.min_step), math.log(sizes.max_step), heads))
        self.dt_bias = by_head(step_H + jnp.log(-jnp.expm1(-step_H)))  # The inverse of softplus.
        self.a_log = by_head(jnp.log(uniform(1, 16, heads)))
        self.skip = by_head(jnp.ones(heads, jnp.float32))
        self.gain = nnx.Param(jnp.ones(inner, jnp.float32), role="norm", tensor_dim=0)
        self.down = RowLinear(inner, config.width, bias=bias, std=0, rngs=rngs)
        self.down.weight.set_value(uniform(-1, 1, inner, config.width) * self.output_scale / math.sqrt(inner))

    def prepare(self, inputs: Arrays, layout: Layout) -> Array:
        """How many tokens of its document come before each one."""
        batch, length = inputs["tokens"].shape
        starts_BS = make_mask(batch, length, documents_BS=inputs.get("documents")).keys.start
        return as_chunks(cp_shard(jnp.arange(length) - starts_BS, layout), layout)

    def branch(self, x_BSD: Array, context: Context) -> Array:
        """Each chunk of a split sequence runs as a row of its own, and then gets what the earlier ones left."""
        layout, kernels, starts_BS = context.layout, context.kernels, context.side == 0
        z_BSGF, new_BSGF, dt_BSH = self._project(x_BSD, layout)
        all_BSGF = with_earlier_tokens(as_chunks(new_BSGF, layout), self.sizes.conv_width - 1, layout)
        x_BSHP, operands = self._operands(all_BSGF, as_chunks(dt_BSH, layout), context.side)
        y_BSHP = scan(*operands, starts_BS, backend=kernels.mamba, target=kernels.target, chunk=self.sizes.chunk)
        if layout.cp_size > 1:
            y_BSHP += carried_in(*operands, starts_BS=starts_BS, layout=layout)
        return self._finish(y_BSHP, x_BSHP, z_BSGF, layout)

    def empty_cache(self, room: CacheSpec, layout: Layout, kernels: Kernels, dtype: DTypeLike) -> Arrays:
        sizes, heads = self.sizes, self.sizes.head_count(self.config.width) // layout.tensor
        recent = room.slots, sizes.conv_width - 1, sizes.groups // layout.tensor, self.convolved
        state = room.slots, heads, sizes.head_size, sizes.state
        return {"recent": jnp.zeros(recent, dtype), "state": jnp.zeros(state, jnp.float32)}

    def decode(self, x_BSD: Array, context: Context) -> tuple[Array, Arrays]:
        """Padding follows a row's real tokens, and leaves both caches as they are. Position 0 empties its slot."""
        z_BSGF, new_BSGF, dt_BSH = self._project(x_BSD, context.layout)
        real_BS, slot_B = ~context.inputs["padding"], context.inputs["slots"]
        goes_on_B111 = context.inputs["positions"][:, :1, None, None] > 0
        recent_BSGF, state_BHPN = (
            jnp.where(goes_on_B111, jnp.take(context.cache[name], slot_B, axis=0, mode="clip"), 0)
            for name in ("recent", "state")
        )
        all_BSGF = jnp.concatenate([recent_BSGF, new_BSGF], axis=1)
        x_BSHP, operands = self._operands(all_BSGF, dt_BSH * real_BS[..., None], None)
        if x_BSHP.shape[1] == 1:
            state_BHPN, y_BHP = reference.step(state_BHPN, *(x[:, 0] for x in operands))
            y_BSHP = y_BHP[:, None]
        else:
            operands += (jnp.zeros_like(real_BS),)
            y_BSHP, state_BHPN = xla.scan(*operands, chunk=self.sizes.chunk, state_BHPN=state_BHPN)
        latest = jax.vmap(lambda x, count: lax.dynamic_slice_in_dim(x, count, self.sizes.conv_width - 1))
        kept = {"recent": latest(all_BSGF, real_BS.sum(axis=1)), "state": state_BHPN}
        cache = {name: context.cache[name].at[slot_B].set(x, mode="drop") for name, x in kept.items()}
        return self._finish(y_BSHP, x_BSHP, z_BSGF, context.layout), cache

    def _project(self, x_BSD: Array, layout: Layout) -> tuple[Array, Array, Array]:
        edges = [self.channels, self.channels + self.convolved]
        z_BSGF, new_BSGF, dt_BSGR = jnp.split(save_matmul_output(self.up(x_BSD, layout)), edges, axis=-1)
        return z_BSGF, new_BSGF, jax.nn.softplus(dt_BSGR.reshape(*dt_BSGR.shape[:2], -1) + self.dt_bias[...])

    def _operands(self, all_BSGF: Array, dt_BSH: Array, before_BS: Array | None) -> tuple[Array, Any]:
        """x, and what the scan takes. `all` has the convolution's earlier tokens in front."""
        dtype, length, taps = all_BSGF.dtype, dt_BSH.shape[1], self.conv[...].astype(jnp.float32)
        total_BSGF: Any = 0 if self.conv_bias is None else self.conv_bias[...]
        for tap, weight_GF in enumerate(taps):
            seen_BSGF, ago = all_BSGF[:, tap : tap + length], len(taps) - 1 - tap
            if before_BS is not None and ago:
                seen_BSGF = jnp.where(before_BS[..., None, None] >= ago, seen_BSGF, 0)
            total_BSGF += weight_GF * seen_BSGF
        x_BSGF, b_BSGN, c_BSGN = jnp.split(
            silu(_stored(total_BSGF, dtype)), [self.channels, -self.sizes.state], axis=-1
        )
        x_BSHP, rate_H = x_BSGF.reshape(*dt_BSH.shape, -1), jnp.exp(jnp.minimum(self.a_log[...], _FASTEST))
        scaled_BSHP = (x_BSHP * dt_BSH[..., None]).astype(dtype)
        return x_BSHP.astype(dtype), (scaled_BSHP, -rate_H * dt_BSH, b_BSGN.astype(dtype), c_BSGN.astype(dtype))

    def _finish(self, y_BSHP: Array, x_BSHP: Array, z_BSGF: Array, layout: Layout) -> Array:
        y_BSGF = (y_BSHP + self.skip[...][:, None] * x_BSHP).reshape(z_BSGF.shape) * silu(z_BSGF.astype(jnp.float32))
        y_BSGF = _stored(y_BSGF, z_BSGF.dtype)
        y_BSGF *= lax.rsqrt(jnp.mean(y_BSGF * y_BSGF, axis=-1, keepdims=True) + self.config.norm_epsilon)
        return self.down((y_BSGF.reshape(*z_BSGF.shape[:2], -1) * self.gain[...]).astype(z_BSGF.dtype), layout)
