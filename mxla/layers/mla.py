"""Multi-head latent attention (DeepSeek-V2)."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.model import ModelConfig
from mxla.kernels.paged.pages import Pages
from mxla.kernels.remat import save_matmul_output
from mxla.layers.attention import SelfAttention
from mxla.layers.linear import ColumnLinear, Linear
from mxla.layers.norms import Norm
from mxla.layers.rotary import rotate, yarn_gain
from mxla.runtime.blocks import Arrays, Context
from mxla.sharding.tensor import sp_all_gather


class LatentAttention(SelfAttention):
    """The down projections act on the residual stream as it is split, so only the latents are gathered."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config)
        assert config.latent is not None
        self.latent = latent = config.latent
        self.scale *= yarn_gain(config.rotary, config.rotary.mscale_all_dim) ** 2
        self.plain = config.nope_dim

        def down(size: int) -> Linear:
            return Linear(config.width, size, std=config.init_std, rngs=rngs)

        def up(inputs: int, size: int) -> ColumnLinear:
            return ColumnLinear(inputs, (config.heads, size), split=0, bias=False, std=config.init_std, rngs=rngs)

        def norm(size: int) -> Norm | None:
            return Norm(size, config, latent.norm_epsilon) if config.qk_norm else None

        self.q = None if latent.q_rank else up(config.width, config.key_size)
        if latent.q_rank:
            self.q_down, self.q_norm = down(latent.q_rank), norm(latent.q_rank)
            self.q_up = up(latent.q_rank, config.key_size)
        self.kv_down = down(latent.kv_rank + latent.rotary_size)
        self.kv_norm, self.kv_up = norm(latent.kv_rank), up(latent.kv_rank, self.plain + config.value_size)
        self.out = self.output_projection(rngs)

    def _parts(self, x_BSD: Array, context: Context) -> tuple[Array, Array, Array, Array]:
        """The queries' plain and turned channels, the latents, and the turned key that all heads share."""
        layout, (_, tables) = context.layout, context.side
        if self.q is None:
            q_BSN = save_matmul_output(self.q_down(x_BSD))
            q_BSHK = self.q_up(q_BSN if self.q_norm is None else self.q_norm(q_BSN), layout)
        else:
            q_BSHK = self.q(x_BSD, layout)
        kv_BSN, k_BSP = jnp.split(save_matmul_output(self.kv_down(x_BSD)), [self.latent.kv_rank], axis=-1)
        q_BSHN, q_BSHP = jnp.split(q_BSHK, [self.plain], axis=-1)
        q_BSHP, k_BS1P = (
            rotate(x, tables, interleaved=self.config.rotary.interleaved)
            for x in (q_BSHP, sp_all_gather(k_BSP, layout)[:, :, None])
        )
        return q_BSHN, q_BSHP, kv_BSN if self.kv_norm is None else self.kv_norm(kv_BSN), k_BS1P

    def heads(self, x_BSD: Array, context: Context) -> tuple[Array, Array, Array]:
        q_BSHN, q_BSHP, kv_BSN, k_BS1P = self._parts(x_BSD, context)
        k_BSHN, v_BSHV = jnp.split(self.kv_up(kv_BSN, context.layout), [self.plain], axis=-1)
        k_BSHK = jnp.concatenate([k_BSHN, jnp.broadcast_to(k_BS1P, q_BSHP.shape)], axis=-1)
        return jnp.concatenate([q_BSHN, q_BSHP], axis=-1), k_BSHK, v_BSHV

    def decode(self, x_BSD: Array, context: Context) -> tuple[Array, Arrays]:
        """The cache holds only latents. Their up projection moves to the queries and to the output."""
        q_BSHN, q_BSHP, kv_BSN, k_BS1P = self._parts(x_BSD, context)
        keys_LHN, values_LHV = jnp.split(self.kv_up.weight[...], [self.plain], axis=-1)
        q_BSHK = jnp.concatenate([jnp.einsum("bshn,lhn->bshl", q_BSHN, keys_LHN), q_BSHP], axis=-1)
        out_BSHL, cache = self.recall(q_BSHK, Pages(jnp.concatenate([kv_BSN[:, :, None], k_BS1P], axis=-1)), context)
        out_BSHV = jnp.einsum("bshl,lhv->bshv", out_BSHL, values_LHV)
        return self.out(out_BSHV.reshape(*out_BSHV.shape[:2], -1), context.layout), cache
