"""cuDNN's fused attention, under any combination of a causal mask, a sliding window and document boundaries.

cuDNN knows causality and a left window by itself. Any other mask becomes a bias on the scores, which skips no tile
between documents. From Hopper on it also has a packed form (THD), which takes each document as a sequence of its own.

`jax.nn.dot_product_attention` offers neither the packed form nor unequal key and value sizes, so this module calls the
private function behind it.

A mask's `keys` are `Intervals`: for each query, the keys start <= p < stop that it sees. `mask.packed` says that the
intervals hold more than causality and a window, such as document boundaries. A row is one sequence of the batch, and
the `Target` is the GPU. The `save_*` functions mark values that activation recomputation may keep.

A *tile* is 128 tokens. Where a dense mask would be too large, the queries are cut into *pieces*. The packed form cuts
a row into at most 16 *blocks* of whole tiles, and a *segment* is what cuDNN takes as one sequence.

Array names end in their dimensions: B batch, S sequence, H query heads, G key/value heads, K key size, V value size,
and N segments or blocks.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

from mxla.kernels.attention.mask import Intervals, Mask
from mxla.kernels.remat import save_matmul_output, save_mixer_output
from mxla.kernels.target import Target

MOST_MASK_ENTRIES = 2**30  # In one call: 2 GiB of bias. The planner's estimates use it too.
# With a bias, lengths are padded to a multiple of this. cuDNN refuses odd ones, and some others give NaN gradients.
_TILE = 128
_MAX_HEAD_SIZE = 128
_MAX_SEGMENTS = 16  # In one row of the packed form. cuDNN's softmax statistics and workspace grow with their number.


def has_packed_form(target: Target) -> bool:
    """Whether cuDNN has its packed (THD) form on this GPU: Hopper and data-centre Blackwell."""
    return int(target.capability) in (9, 10)


def takes_heads(key_size: int, value_size: int, target: Target) -> bool:
    """Whether cuDNN has a kernel for heads of these sizes on this GPU."""
    is_mla = (key_size, value_size) == (192, 128)  # The heads of DeepSeek's multi-head latent attention.
    return max(key_size, value_size) <= _MAX_HEAD_SIZE or (is_mla and has_packed_form(target))


def can_pack(batch: int, length: int, heads: int, key_size: int, value_size: int) -> bool:
    """Whether the packed form is possible and useful at these sizes.

    Short rows have no tile to skip. XLA gives keys and values the same offsets, which count elements in 32 bits.
    """
    head_size = max(key_size, value_size)
    elements = batch * (length + _block_size(length)) * heads * _round_up(head_size, 8)
    return length >= 8 * _TILE and head_size <= _MAX_HEAD_SIZE and elements < 2**31


def attention(
    q_BSHK: Array, k_BSGK: Array, v_BSGV: Array, mask: Mask, scale: float, *, packed_form: bool = False
) -> Array:
    """Returns the output [B, S, H, V]. A query that sees no key gets zeros.

    With `packed_form`, causal attention within documents uses the packed form where `can_pack` allows it.
    """
    batch, length, heads, key_size = q_BSHK.shape
    value_size = v_BSGV.shape[-1]
    packs = packed_form and mask.packed and mask.causal and can_pack(batch, length, heads, key_size, value_size)
    q, k, v = map(save_matmul_output, (q_BSHK, k_BSGK, v_BSGV))
    head_size = max(key_size, value_size)
    if head_size <= _MAX_HEAD_SIZE:  # cuDNN needs a multiple of 8 channels.
        q, k, v = (_pad_to(x, axis=3, size=_round_up(head_size, 8)) for x in (q, k, v))
    window = mask.window if mask.window and mask.window < length else None
    if packs:
        out = _attend_packed(q, k, v, mask.keys, scale, window)
    elif mask.packed or (window and not mask.causal):
        out = _attend_masked_in_pieces(q, k, v, mask.keys, scale, causal=mask.causal, window=window)
    else:
        mask_type = MaskType.CAUSAL if mask.causal else MaskType.NO_MASK
        out = dot_product_attention(q, k, v, scale=scale, mask_type=mask_type, sliding_window_length=window)
    return out[..., :value_size]


def _attend_masked(
    q_BSHK: Array,
    k_BSGK: Array,
    v_BSGV: Array,
    keys: Intervals,
    scale: float,
    *,
    causal: bool,
    window: int | None = None,
) -> Array:
    """Calls cuDNN once, with the intervals as a dense mask. `causal` and `window` only let it skip tiles."""
    length = q_BSHK.shape[1]
    q, k, v, start_BS, stop_BS = (
        _pad_to(x, axis=1, size=_round_up(x.shape[1], _TILE)) for x in (q_BSHK, k_BSGK, v_BSGV, *keys)
    )
    key_S = jnp.arange(k.shape[1])
    sees_BSS = (start_BS[..., None] <= key_S) & (key_S < stop_BS[..., None])
    # cuDNN masks by a large negative bias, under which a row with no key has no sound softmax. It sees all instead.
    sees_none_BS = stop_BS <= start_BS
    out_BSHV = dot_product_attention(
        q,
        k,
        v,
        mask=(sees_BSS | sees_none_BS[..., None])[:, None],
        scale=scale,
        mask_type=MaskType.CAUSAL if causal else MaskType.NO_MASK,
        sliding_window_length=window if causal else None,
    )[:, :length]
    # Under a causal mask every real query sees itself.
    return out_BSHV if causal else jnp.where(sees_none_BS[:, :length, None, None], 0, out_BSHV)


def _attend_masked_in_pieces(
    q_BSHK: Array, k_BSGK: Array, v_BSGV: Array, keys: Intervals, scale: float, *, causal: bool, window: int | None
) -> Array:
    """Attends under a dense mask, a piece of the queries at a time if the whole mask would be too large."""
    batch, length = q_BSHK.shape[:2]
    queries_per_piece = max(MOST_MASK_ENTRIES // (batch * k_BSGK.shape[1] * _TILE), 1) * _TILE
    if queries_per_piece >= length:
        return _attend_masked(q_BSHK, k_BSGK, v_BSGV, keys, scale, causal=causal, window=window)
    # `remat.policy` keeps a plain call's output by matching cuDNN's operation. Here the joined output needs a mark.
    return save_mixer_output(_in_pieces(_Pieces(queries_per_piece, causal, scale), q_BSHK, k_BSGK, v_BSGV, keys))


class _Pieces(NamedTuple):
    """How the queries are cut into pieces that each get a call of cuDNN.

    In both passes a barrier makes each piece wait for the one before, or XLA would hold all their masks at once.
    """

    num_queries: int  # In one piece.
    causal: bool
    scale: float

    def spans(self, length: int) -> Iterator[tuple[slice, slice]]:
        """Yields each piece's queries, and the keys that they may see."""
        for first in range(0, length, self.num_queries):
            stop = first + self.num_queries
            yield slice(first, stop), slice(stop if self.causal else None)

    def attend(self, keys: Intervals, q: Array, k: Array, v: Array) -> Array:
        """Attends for one piece. Its queries do not start at position 0, so the intervals alone make it causal."""
        return _attend_masked(q, k, v, keys, self.scale, causal=False)


def _forward(pieces: _Pieces, q: Array, k: Array, v: Array, keys: Intervals) -> tuple[Array, tuple]:
    """Attends piece by piece, and saves only the inputs for the backward pass."""
    outputs: list[Array] = []
    for queries, visible in pieces.spans(q.shape[1]):
        intervals, outputs = lax.optimization_barrier((Intervals(*(x[:, queries] for x in keys)), outputs))
        outputs.append(pieces.attend(intervals, q[:, queries], k[:, visible], v[:, visible]))
    return jnp.concatenate(outputs, axis=1), (q, k, v, keys)


def _backward(pieces: _Pieces, saved: tuple, do: Array) -> tuple:
    """Returns the gradients of q, k and v, and None for the intervals.

    It computes each piece's forward pass again, since what cuDNN would save for its own backward pass holds the mask.
    """
    q, k, v, keys = saved
    dq: list[Array] = []
    dk = jnp.zeros(k.shape, jnp.float32)
    dv = jnp.zeros(v.shape, jnp.float32)
    for queries, visible in pieces.spans(q.shape[1]):
        intervals, do, dk, dv = lax.optimization_barrier((Intervals(*(x[:, queries] for x in keys)), do, dk, dv))
        _, pullback = jax.vjp(functools.partial(pieces.attend, intervals), q[:, queries], k[:, visible], v[:, visible])
        piece_dq, piece_dk, piece_dv = pullback(do[:, queries])
        dq.append(piece_dq)
        dk = dk.at[:, visible].add(piece_dk)
        dv = dv.at[:, visible].add(piece_dv)
    return jnp.concatenate(dq, axis=1), dk.astype(k.dtype), dv.astype(v.dtype), None


# Like a `torch.autograd.Function`. It takes the arguments of `_forward`, and returns the output alone.
_in_pieces = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0,))
_in_pieces.defvjp(_forward, _backward)


def _attend_packed(
    q_BSHK: Array, k_BSGK: Array, v_BSGV: Array, keys: Intervals, scale: float, window: int | None
) -> Array:
    """Computes causal attention within documents, however many they are.

    The packed form needs a static bound on a row's documents, and only the long ones can be bounded. So a query that
    looks back a block or more goes through the packed form, and any other through a mask over two blocks of keys.
    """
    length = q_BSHK.shape[1]
    block = _block_size(length)  # In tokens. A document is long if it is longer than this.
    q, k, v = (_pad_to(x, axis=1, size=_round_up(length, block)) for x in (q_BSHK, k_BSGK, v_BSGV))
    position_S = jnp.arange(q.shape[1], dtype=jnp.int32)
    # Padding sees only itself.
    start_BS = jnp.where(position_S < length, _pad_to(keys.start, axis=1, size=len(position_S)), position_S)
    far_BS = position_S - start_BS >= block
    far_BSHV = _by_long_documents(q, k, v, start_BS == position_S, far_BS, scale, window, block)
    near_BSHV = _by_blocks(q, k, v, start_BS, scale, block)
    return jnp.where(far_BS[..., None, None], far_BSHV, near_BSHV)[:, :length]


def _by_long_documents(
    q: Array, k: Array, v: Array, is_first_BS: Array, far_BS: Array, scale: float, window: int | None, block: int
) -> Array:
    """Attends through the packed form. The result is right only in documents longer than a block.

    Each long document opens a segment, and the short ones behind it stay in that segment, where causality hides them
    from it. So the segments cover the row, and cuDNN leaves no output or gradient unwritten.

    `is_first_BS` marks each document's first token, and `far_BS` the queries that look back `block` tokens or more.
    """
    batch, length = is_first_BS.shape
    position_S = jnp.arange(length, dtype=jnp.int32)
    num_blocks = length // block
    # A document is long if the token one block after its first still looks back that far.
    starts_long_BS = is_first_BS & _pad_to(far_BS[:, block:], axis=1, size=length)
    # A block holds the start of at most one long document, and the last block of none. The row's start is an edge too.
    starts_BS = jnp.where(starts_long_BS & (position_S > 0), position_S, length)
    starts_BN = starts_BS.reshape(batch, num_blocks, block).min(axis=2)
    edges_BN = jnp.pad(jnp.sort(starts_BN, axis=1), [(0, 0), (1, 0)])
    used_BN = edges_BN < length
    offsets_BN = jnp.where(used_BN, edges_BN, -1)  # -1 marks an unused segment.
    lengths_BN = jnp.where(used_BN[:, :-1], jnp.diff(edges_BN, axis=1), -1)
    return dot_product_attention(
        q,
        k,
        v,
        q_seqlen=lengths_BN,
        kv_seqlen=lengths_BN,
        q_offsets=offsets_BN,
        kv_offsets=offsets_BN,
        scale=scale,
        mask_type=MaskType.PADDING_CAUSAL,
        sliding_window_length=window,
    )


def _by_blocks(q: Array, k: Array, v: Array, start_BS: Array, scale: float, block: int) -> Array:
    """Lets each block of queries attend to its own block of keys and the one before.

    The result is right only for queries that look back less than a block.
    """

    def blocks(x_BS: Array) -> Array:
        return x_BS.reshape(-1, block, *x_BS.shape[2:])

    def with_previous(x_BS: Array) -> Array:
        return jnp.concatenate([blocks(jnp.roll(x_BS, block, axis=1)), blocks(x_BS)], axis=1)

    position_S = jnp.arange(q.shape[1], dtype=jnp.int32)
    origin_S = (position_S // block - 1) * block  # Where each query's two blocks of keys begin.
    local_start_BS, local_stop_BS = jnp.broadcast_arrays(start_BS - origin_S, position_S + 1 - origin_S)
    keys = Intervals(blocks(local_start_BS), blocks(local_stop_BS))
    return _attend_masked(blocks(q), with_previous(k), with_previous(v), keys, scale, causal=False).reshape(q.shape)


def _block_size(length: int) -> int:
    """Returns the length that separates long documents from short: a sixteenth of the row, in whole tiles."""
    return _round_up(-(-length // _MAX_SEGMENTS), _TILE)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _pad_to(x: Array, axis: int, size: int) -> Array:
    return jnp.pad(x, [(0, size - x.shape[axis]) if n == axis else (0, 0) for n in range(x.ndim)])
