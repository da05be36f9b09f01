"""A decode step's attention for rows of one token: RoPE, the write to the KV cache and Flash-Decoding, in one kernel.

At this size most of a kernel's time is its launch, and the general path takes up to seven where this takes one or two.
It is written in Pallas for its Triton backend, and serves every GPU from Ampere on, Hopper included.

A thread block takes the queries of one key/value head of one sequence, and one *split* of that sequence's cached pages.
The block of the first split starts its online softmax from the new token and any sink, and stores the new key and
value. No block needs that store, so none waits for it. With several splits, a second kernel merges their outputs.

Array names end in their dimensions: B batch, H query heads, G key/value heads, Q one such head's queries, its key and
its value, R a tile's rows of queries, N splits, C a page's tokens and K a head's channels. `Pages` is the KV cache, and
`KVRange` has each sequence's page table and the positions that it sees. A `Ref` points to global memory, and a `Chip`
has the GPU's number of SMs, or says that the kernel runs in the interpreter.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from mxla.kernels import ampere
from mxla.kernels.ampere import load, store
from mxla.kernels.attention.tiles import LOG2_E, NO_MAX, Scoring
from mxla.kernels.hopper import Chip, Ref, divide, remainder
from mxla.kernels.paged.pages import PAGE, KVRange, Pages
from mxla.kernels.paged.splits import split_count
from mxla.kernels.rope import Rotation

ROWS = 16  # The most query heads for each key/value head. It is the fewest rows of a matmul on the tensor cores.
HEAD_SIZES = (64, 128)


@functools.partial(jax.jit, static_argnames=("scale", "interleaved", "softcap", "chip"))
def append_and_attend(
    qkv_BGQK: Array,
    pages: Pages,
    kv_range: KVRange,
    scale: float,
    *,
    chip: Chip,
    rotation: Rotation | None = None,
    interleaved: bool = False,
    softcap: float | None = None,
    sinks_H: Array | None = None,
) -> tuple[Array, Pages]:
    """Returns the output [B, 1, H, K], and the cache with each row's key and value at the position `stop - 1`.

    With a `rotation`, it first applies RoPE to the queries and the key. A new key or value that is not finite is
    stored as 0, and makes its row's output NaN.
    """
    batch, groups, parts, channels = qkv_BGQK.shape
    queries = parts - 2
    dtype = qkv_BGQK.dtype
    columns = kv_range.table_BP.shape[1]
    splits = split_count(batch * groups, columns, chip)
    scoring = Scoring(scale, softcap)

    def one_token_attention(
        qkv: Ref,
        keys: Ref,
        values: Ref,
        kv_range: KVRange,
        rotation: Rotation | None,
        sinks: Ref | None,
        new_keys: Ref,
        new_values: Ref,
        out: Ref,
        lse: Ref,
    ) -> None:
        # The block's number runs over (sequence, split, key/value head), with the last fastest.
        block, group = divide(pl.program_id(0), groups)
        sequence, split = divide(block, splits)
        start = kv_range.start_BS[sequence, 0]
        position = kv_range.stop_BS[sequence, 0] - 1  # The new token's, or -1 for padding.
        has_new_token = (split == 0) & (position >= 0)
        row_R = jnp.arange(ROWS)
        channel_K = jnp.arange(channels)
        is_query_R = row_R < queries
        is_query_RK = jnp.broadcast_to(is_query_R[:, None], (ROWS, channels))

        def queries_and_key(channel_K: Array) -> tuple[Array, Array]:
            q_RK = load(qkv, (sequence, group, row_R[:, None], channel_K[None]), is_query_RK)
            return q_RK, qkv[sequence, group, queries, channel_K].astype(jnp.float32)

        def page_at(logical_page: Array) -> Array:
            return kv_range.table_BP[sequence, remainder(logical_page, columns)]

        q_RK, k_K = queries_and_key(channel_K)
        v_K = qkv[sequence, group, queries + 1, :].astype(jnp.float32)
        if rotation is not None:
            partner_K, cos_K, sin_K = _rope_terms(rotation, sequence, channel_K, interleaved=interleaved)
            partner_q_RK, partner_k_K = queries_and_key(partner_K)
            q_RK = q_RK * cos_K[None] + partner_q_RK * sin_K[None]
            k_K = (k_K * cos_K + partner_k_K * sin_K).astype(dtype).astype(jnp.float32)
        q_RK = q_RK.astype(dtype)
        is_finite_K = (jnp.abs(k_K) < jnp.inf) & (jnp.abs(v_K) < jnp.inf)

        # The online softmax begins with the new token and the sink, or in the other splits with nothing.
        s_R = scoring.squashed((q_RK.astype(jnp.float32) * k_K[None]).sum(axis=1)) * scoring.factor
        s_R = jnp.where(has_new_token, s_R, -jnp.inf)
        sink_R = jnp.full(ROWS, -jnp.inf, jnp.float32)
        if sinks is not None:
            sink_R = jnp.where(has_new_token, load(sinks, (group * queries + row_R,), is_query_R) * LOG2_E, sink_R)
        max_R = jnp.maximum(jnp.maximum(s_R, sink_R), NO_MAX)
        p_R = jnp.exp2(s_R - max_R)
        o_RK = p_R[:, None] * jnp.where(has_new_token, jnp.where(is_finite_K, v_K, jnp.nan), 0.0)[None]
        sum_R = p_R + jnp.exp2(sink_R - max_R)

        def advance(logical_page: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            """Adds a page's tokens from before the new one to the online softmax."""
            o_RK, old_max_R, sum_R = carry
            page = page_at(logical_page)
            s_RC = scoring.squashed(ampere.dot_transposed(q_RK, keys[page, group])) * scoring.factor
            position_1C = (logical_page * PAGE + jnp.arange(PAGE))[None]
            s_RC = jnp.where((start <= position_1C) & (position_1C < position), s_RC, -jnp.inf)
            max_R = jnp.maximum(old_max_R, s_RC.max(axis=1))
            p_RC = jnp.exp2(s_RC - max_R[:, None])
            rescale_R = jnp.exp2(old_max_R - max_R)
            o_RK = o_RK * rescale_R[:, None] + ampere.dot(p_RC.astype(dtype), values[page, group])
            return o_RK, max_R, sum_R * rescale_R + p_RC.sum(axis=1)

        first = lax.div(start, PAGE)
        count = lax.div(position + PAGE - 1, PAGE) - first
        begin, end = (first + lax.div(count * (split + n), splits) for n in (0, 1))
        o_RK, max_R, sum_R = lax.fori_loop(begin, end, advance, (o_RK, max_R, sum_R))
        sum_R = jnp.maximum(sum_R, 1e-30)  # Padding sees no key, and a split may have no page.
        store(out, (split, sequence, group, row_R[:, None], channel_K[None]), is_query_RK, o_RK * (1 / sum_R)[:, None])
        store(lse, (split, sequence, group, row_R), is_query_R, max_R + jnp.log(sum_R) * LOG2_E)

        @pl.when(has_new_token)
        def _() -> None:
            logical_page, place = divide(position, PAGE)
            page = page_at(logical_page)
            for cache, x_K in ((new_keys, k_K), (new_values, v_K)):
                cache[page, group, place, :] = jnp.where(is_finite_K, x_K, 0.0).astype(dtype)

    outputs = (
        *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(pages)),
        jax.ShapeDtypeStruct((splits, batch, groups, queries, channels), jnp.float32 if splits > 1 else dtype),
        jax.ShapeDtypeStruct((splits, batch, groups, queries), jnp.float32),
    )
    kernel = ampere.launch(
        chip,
        one_token_attention,
        outputs,
        blocks=batch * splits * groups,
        warps=4,
        stages=3,
        input_output_aliases={1: 0, 2: 1},
    )
    *caches, o_NBGRK, lse_NBGR = kernel(qkv_BGQK, *pages, kv_range, rotation, sinks_H)
    if splits > 1:
        o_NBGRK = _merged(o_NBGRK.reshape(splits, -1, channels), lse_NBGR.reshape(splits, -1), dtype, chip)
    return o_NBGRK.reshape(batch, 1, -1, channels), Pages(*caches)


def _rope_terms(rotation: Rotation, sequence: Array, channel_K: Array, *, interleaved: bool) -> tuple[Array, ...]:
    """Returns each channel's partner, and the factors with which RoPE is `x * cos + x[partner] * sin`."""
    pairs = rotation.cos_BSP.shape[2]
    is_rotated_K = channel_K < 2 * pairs
    is_first_K = (channel_K & 1) == 0 if interleaved else channel_K < pairs
    distance = 1 if interleaved else pairs
    partner_K = jnp.where(is_rotated_K, jnp.where(is_first_K, channel_K + distance, channel_K - distance), channel_K)
    pair_K = channel_K >> 1 if interleaved else jnp.minimum(channel_K, partner_K)
    cos_K, sin_K = (load(table, (sequence, 0, pair_K), is_rotated_K) for table in rotation)
    return partner_K, jnp.where(is_rotated_K, cos_K, 1.0), jnp.where(is_first_K, -sin_K, sin_K)


def _merged(o_NRK: Array, lse_NR: Array, dtype: jnp.dtype, chip: Chip) -> Array:
    """Returns the mean of the splits' outputs, weighted by the softmax of their base-2 log-sum-exps."""
    splits, rows, channels = o_NRK.shape

    def merge_splits(o: Ref, lse: Ref, out: Ref) -> None:
        row = pl.program_id(0)
        split_N = jnp.arange(pl.next_power_of_2(splits))
        exists_N = split_N < splits
        exists_NK = jnp.broadcast_to(exists_N[:, None], (len(split_N), channels))
        o_NK = load(o, (split_N[:, None], row, jnp.arange(channels)[None]), exists_NK)
        lse_N = jnp.where(exists_N, load(lse, (split_N, row), exists_N), -jnp.inf)
        weight_N = jnp.exp2(lse_N - lse_N.max())
        out[row, :] = ((o_NK * weight_N[:, None]).sum(axis=0) / weight_N.sum()).astype(dtype)

    output = jax.ShapeDtypeStruct((rows, channels), dtype)
    return ampere.launch(chip, merge_splits, output, blocks=rows, warps=2)(o_NRK, lse_NR)
