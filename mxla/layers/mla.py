"""Multi-head latent attention (MLA), from DeepSeek-V2.

It corresponds to Megatron's `MLASelfAttention`. The base class `SelfAttention` calls `project_qkv` for whole sequences,
and does the attention itself and the output projection. `decode` is for generation with a KV cache.

In array names, H is heads, L a latent's channels, N a head's channels without RoPE, P those with RoPE, K all channels
of a query or key, and V those of a value. B, S and D are the batch, the sequence and the hidden size.

The attributes' names, such as `kv_down`, are the weights' names in checkpoints and in the tables of `formats/`.

A `Context` is what each block is called with: the microbatch, the dropout key, the mode, the parallel layout and the
chosen kernels.

`save_matmul_output` only marks a value, so that selective activation recomputation keeps it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from mxla.config.blocks.attention import MlaSpec
from mxla.kernels.fusions.qk_norm import Heads
from mxla.kernels.paged.pages import Pages
from mxla.kernels.remat import save_matmul_output
from mxla.layers.adapters import adapted
from mxla.layers.attention import SelfAttention, output_projection
from mxla.layers.linear import ColumnLinear, Linear
from mxla.layers.norms import Norm
from mxla.layers.rotary import yarn_gain
from mxla.runtime.blocks import Arrays, Context
from mxla.sharding.tensor import sp_all_gather


class _Projected(NamedTuple):
    """The queries, and the keys and values while they are still compressed."""

    q_nope_BSHN: Array
    q_rope_BSHP: Array
    latent_BSL: Array
    k_rope_BS1P: Array  # All heads share it.


class LatentAttention(SelfAttention):
    """MLA. The down projections act on the sequence-parallel stream, so only the small latents are all-gathered."""

    spec: MlaSpec

    def __init__(self, spec: MlaSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec)
        assert spec.rotary is not None, "the settings allow MLA only with RoPE"
        # With YaRN, DeepSeek multiplies the softmax scale by the square of its `mscale`.
        self.scale *= yarn_gain(spec.rotary, spec.rotary.mscale_all_dim) ** 2

        def down(rank: int) -> Linear:
            return Linear(spec.width, rank, std=spec.init_std, rngs=rngs)

        def up(inputs: int, head_dim: int) -> ColumnLinear:
            """Returns a projection to all heads, which tensor parallelism splits by head (`split=0`)."""
            return ColumnLinear(inputs, (spec.num_heads, head_dim), split=0, bias=False, std=spec.init_std, rngs=rngs)

        def norm(rank: int) -> Norm | None:
            return Norm(rank, spec.latent_norm) if spec.latent_norm else None

        # Without `q_rank` (`q_lora_rank`), the queries have one projection and no latent.
        self.q = None if spec.q_rank else up(spec.width, spec.key_dim)
        if spec.q_rank:
            self.q_down = down(spec.q_rank)
            self.q_norm = norm(spec.q_rank)
            self.q_up = up(spec.q_rank, spec.key_dim)
        self.kv_down = down(spec.kv_rank + spec.rope_dim)
        self.kv_norm = norm(spec.kv_rank)
        self.kv_up = up(spec.kv_rank, spec.nope_dim + spec.value_dim)
        self.out = output_projection(spec, rngs)

    def _project(self, x_BSD: Array, context: Context) -> _Projected:
        """Projects to the queries, the normalised key/value latent and the shared RoPE key, and applies RoPE.

        Under sequence parallelism the latent has only this rank's tokens, until `kv_up` all-gathers it. The RoPE key
        passes through no such layer, so it is all-gathered here.
        """
        layout = context.layout
        if self.q is None:
            q_latent_BSL = save_matmul_output(self.q_down(x_BSD))
            if self.q_norm is not None:
                q_latent_BSL = self.q_norm(q_latent_BSL)
            q_BSHK = self.q_up(q_latent_BSL, layout)
        else:
            q_BSHK = self.q(x_BSD, layout)
        latent_BSL, k_rope_BSP = jnp.split(save_matmul_output(self.kv_down(x_BSD)), [self.spec.kv_rank], axis=-1)
        q_nope_BSHN, q_rope_BSHP = jnp.split(q_BSHK, [self.spec.nope_dim], axis=-1)
        k_rope_BS1P = sp_all_gather(k_rope_BSP, layout)[:, :, None]
        q_rope_BSHP = self.apply_rope(q_rope_BSHP, context)
        k_rope_BS1P = self.apply_rope(k_rope_BS1P, context)
        if self.kv_norm is not None:
            latent_BSL = self.kv_norm(latent_BSL)
        return _Projected(q_nope_BSHN, q_rope_BSHP, latent_BSL, k_rope_BS1P)

    def project_qkv(self, x_BSD: Array, context: Context) -> Heads:
        """Returns the queries, keys and values of this device's heads after RoPE, with the latent expanded."""
        q_nope_BSHN, q_rope_BSHP, latent_BSL, k_rope_BS1P = self._project(x_BSD, context)
        k_nope_BSHN, v_BSHV = jnp.split(self.kv_up(latent_BSL, context.layout), [self.spec.nope_dim], axis=-1)
        k_BSHK = jnp.concatenate([k_nope_BSHN, jnp.broadcast_to(k_rope_BS1P, q_rope_BSHP.shape)], axis=-1)
        q_BSHK = jnp.concatenate([q_nope_BSHN, q_rope_BSHP], axis=-1)
        return Heads(q_BSHK, k_BSHK, v_BSHV)

    def logit_factors(self, factors_H: Array, alpha: float | None) -> Arrays:
        """The channels without RoPE share a head's factor. All heads use one RoPE key, so there the query takes it."""
        spec = self.spec
        factors_H1 = factors_H[:, None]
        alpha = alpha or 0.5
        query_HK = jnp.where(jnp.arange(spec.key_dim) < spec.nope_dim, factors_H1**alpha, factors_H1)
        kv_HN = jnp.where(jnp.arange(spec.nope_dim + spec.value_dim) < spec.nope_dim, factors_H1 ** (1 - alpha), 1)
        return {"q.weight": query_HK, "q_up.weight": query_HK, "kv_up.weight": kv_HN}

    def decode(self, x_BSD: Array, context: Context) -> tuple[Array, Arrays]:
        """Attends to a KV cache of latents, and returns the output and the updated cache.

        The up projection is absorbed into the queries and into the output. So there is one key head, of the latent and
        the RoPE key, and its latent channels are the values too.
        """
        q_nope_BSHN, q_rope_BSHP, latent_BSL, k_rope_BS1P = self._project(x_BSD, context)
        kv_up = adapted(self.kv_up.weight, self.kv_up.adapter)
        key_up_LHN, value_up_LHV = jnp.split(kv_up, [self.spec.nope_dim], axis=-1)
        # Here K is L + P.
        q_BSHK = jnp.concatenate([jnp.einsum("bshn,lhn->bshl", q_nope_BSHN, key_up_LHN), q_rope_BSHP], axis=-1)
        k_BS1K = jnp.concatenate([latent_BSL[:, :, None], k_rope_BS1P], axis=-1)
        # `Pages` without values makes the kernel take the keys' first L channels as the values, so the latent is first.
        out_BSHL, cache = self.attend_with_kv_cache(q_BSHK, Pages(k_BS1K), context)
        out_BSHV = jnp.einsum("bshl,lhv->bshv", out_BSHL, value_up_LHV)
        return self.project_out(out_BSHV, context.layout), cache
