"""The vocabulary-parallel embedding, logits and cross-entropy.

They correspond to Megatron's `VocabParallelEmbedding`, its output layer and `vocab_parallel_cross_entropy`. The
cross-entropy never holds all logits. It works through the tokens in chunks, and computes each chunk's gradients in the
forward pass, while it has that chunk's logits.

A `Layout` has the parallel sizes and their collectives. `cp_shard` takes this context-parallel rank's tokens from whole
sequences, and `sp_all_gather` and `sp_reduce_scatter` are the collectives of sequence parallelism. A
`Context` holds the layout and the chosen kernels.

Array names end in their dimensions: B batch, S sequence, T tokens (B x S, or those of a chunk), N chunks, D hidden
size, and W this tensor-parallel rank's part of the vocabulary.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from mxla.config.blocks.embedding_and_heads import VocabularySpec, padded_vocabulary
from mxla.kernels.fusions.loss import (
    Chunk,
    VocabularyShard,
    log_sum_exp,
    loss_and_gradient,
    plain_cross_entropy,
    soft_capped,
)
from mxla.kernels.target import Kernels
from mxla.layers.linear import normal, weight_first
from mxla.runtime.blocks import Context
from mxla.sharding.context import cp_shard
from mxla.sharding.layout import TENSOR, Layout
from mxla.sharding.tensor import sp_all_gather, sp_reduce_scatter

# The most logits in one chunk, which is a gibibyte in bfloat16. `planning/memory.py` has a copy that must match.
LOGITS_AT_ONCE = 2**29
BIAS_CHANNELS = 8  # What a bias adds to the width of the logits' operands.


def _project(x_BSD: Array, table_WD: Array) -> Array:
    """Returns float32 logits. A single token gets company, or XLA would first copy the whole table to float32."""
    project = functools.partial(jnp.einsum, "bsd,wd->bsw", preferred_element_type=jnp.float32)
    if x_BSD.shape[:2] != (1, 1):
        return project(x_BSD, table_WD)
    return lax.optimization_barrier(project(jnp.pad(x_BSD, [(0, 7), (0, 0), (0, 0)]), table_WD))[:1]


class Vocabulary(nnx.Module):
    """A table with a vector for each token, whose rows tensor parallelism splits.

    The rows that pad it for the layout are zero and never reach a softmax.
    """

    def __init__(self, spec: VocabularySpec, layout: Layout, rngs: nnx.Rngs) -> None:
        self.size = spec.vocab_size
        self.embedding_scale = spec.embedding_scale
        self.softcap = spec.softcap
        # A row's random values do not depend on how many rows follow, so the padding changes no initial weight.
        weight_WD = normal(rngs, (padded_vocabulary(self.size, layout.tensor), spec.width), spec.init_std)
        real_W1 = jnp.arange(len(weight_WD))[:, None] < self.size
        # Tensor parallelism splits `tensor_dim`, and `rows` tells checkpoints how many rows are not padding.
        self.weight = nnx.Param(jnp.where(real_W1, weight_WD, 0), role="embedding", tensor_dim=0, rows=self.size)

    def embed(self, tokens_BS: Array, layout: Layout) -> Array:
        """Returns this device's part of the residual stream for whole sequences of ids.

        An id outside the vocabulary gives NaN, since compiled code cannot raise.
        """
        rows = self.weight.shape[0]
        tokens_BS = cp_shard(tokens_BS, layout)
        local_BS = tokens_BS - layout.index(TENSOR) * rows
        is_local_BS1 = ((local_BS >= 0) & (local_BS < rows))[..., None]
        x_BSD = jnp.where(is_local_BS1, look_up(self.weight[...], local_BS), 0)
        if self.embedding_scale != 1:
            x_BSD *= self.embedding_scale
        is_valid_BS1 = ((tokens_BS >= 0) & (tokens_BS < self.size))[..., None]
        return sp_reduce_scatter(jnp.where(is_valid_BS1, x_BSD, jnp.nan), layout)

    def operands(self, x_BSD: Array, bias_W: Array | None, layout: Layout) -> tuple[Array, Array]:
        """Returns the gathered hidden states and the table, whose product is the logits.

        A bias becomes one more channel of the table, which meets a channel of ones in the hidden states. Seven more
        channels of zeros keep the table's rows aligned.
        """
        x_BSD = sp_all_gather(x_BSD, layout)
        table_WD = self.weight[...]
        if bias_W is None:
            return x_BSD, table_WD
        table_WD = jnp.concatenate([table_WD, jnp.pad(bias_W[:, None], [(0, 0), (0, BIAS_CHANNELS - 1)])], axis=1)
        return jnp.pad(x_BSD, [(0, 0), (0, 0), (0, BIAS_CHANNELS)], constant_values=1), table_WD

    def logits(self, x_BSD: Array, layout: Layout, bias_W: Array | None = None) -> Array:
        """Returns float32 logits over the whole unpadded vocabulary, for all tokens of this context-parallel rank.

        `x_BSD` is this device's part of the residual stream, and `bias_W` this tensor-parallel rank's part of the bias.
        """
        x_BSD, table_WD = self.operands(x_BSD, bias_W, layout)
        if layout.weights_first:  # For decoding on a CPU, the matmul is faster with the table as its left operand.
            logits_TW = weight_first(x_BSD.reshape(-1, x_BSD.shape[2]), table_WD, jnp.float32)
            logits_BSW = logits_TW.reshape(*x_BSD.shape[:2], -1)
        else:
            logits_BSW = _project(x_BSD, table_WD)
        return layout.all_gather(soft_capped(logits_BSW, self.softcap), TENSOR, dim=2)[..., : self.size]

    def loss(
        self,
        x_BSD: Array,
        labels_BS: Array,
        weights_BS: Array,
        context: Context,
        bias_W: Array | None = None,
        z_loss: float = 0.0,
    ) -> "Losses":
        """Computes the cross-entropy of this device's hidden states, given whole sequences' labels and loss weights.

        The results cover only this context-parallel rank's tokens. The gradient of `total` includes that of a z-loss
        with the weight `z_loss`.
        """
        layout = context.layout
        labels_BS = cp_shard(labels_BS, layout)
        weights_BS = cp_shard(weights_BS, layout)
        x_BSD, table_WD = self.operands(x_BSD, bias_W, layout)
        x_TD = x_BSD.reshape(labels_BS.size, -1)
        options = LossOptions(self.size, self.softcap, z_loss, layout, context.kernels)
        total, per_token = _cross_entropy(x_TD, table_WD, labels_BS.ravel(), weights_BS.ravel(), options)
        losses_BS, label_places_BS, *squares = (lax.stop_gradient(x_T).reshape(labels_BS.shape) for x_T in per_token)
        return Losses(total, losses_BS, label_places_BS == 1, *squares)


class Losses(NamedTuple):
    """The cross-entropy's results. Losses are this device's shares, to be summed over tensor-parallel ranks."""

    total: Array  # The weighted sum, which alone has a gradient.
    losses_BS: Array  # Unweighted.
    is_correct_BS: Array  # Whether the label is the single likeliest token. All false in a call that is differentiated.
    z_losses_BS: Array | None = None  # With a z-loss: the square of the logits' log-sum-exp, unweighted.


@jax.custom_vjp
def look_up(table_WD: Array, ids_BS: Array) -> Array:
    """Returns the table's rows for these ids, clipped into range. Each row's gradient is summed in float32."""
    return jnp.take(table_WD, ids_BS, axis=0, mode="clip")


def _look_up_forward(table_WD: Array, ids_BS: Array) -> tuple[Array, tuple[Array, Array]]:
    return look_up(table_WD, ids_BS), (table_WD[:, :0], ids_BS)  # The empty slice saves only the number of rows.


def _look_up_backward(saved: tuple[Array, Array], d_BSD: Array) -> tuple[Array, None]:
    """Sums the gradients by id.

    If the table has more rows than there are tokens, each id's sum is kept at its first token. No float32 array of the
    table's size is then written and read.
    """
    empty_W0, ids_BS = saved
    rows = len(empty_W0)
    d_TD = d_BSD.reshape(-1, d_BSD.shape[-1]).astype(jnp.float32)
    ids_T = ids_BS.ravel().clip(0, rows - 1)
    count = len(d_TD)
    if rows <= count:
        return jax.ops.segment_sum(d_TD, ids_T, rows).astype(d_BSD.dtype), None
    first_W = jnp.full(rows, count).at[ids_T].min(jnp.arange(count))
    sums_TD = jax.ops.segment_sum(d_TD, first_W[ids_T], count + 1).astype(d_BSD.dtype)  # The last row stays zero.
    return jnp.take(sums_TD, first_W, axis=0, mode="clip"), None


look_up.defvjp(_look_up_forward, _look_up_backward)


class LossOptions(NamedTuple):
    """The static arguments of the cross-entropy."""

    vocab_size: int
    softcap: float | None
    z_loss: float
    layout: Layout
    kernels: Kernels  # The backend of each operation, of which it reads that of the loss.

    def shard(self, table_WD: Array) -> VocabularyShard:
        """Describes this rank's part of the vocabulary."""
        first_id = self.layout.index(TENSOR) * len(table_WD)
        return VocabularyShard(self.vocab_size, first_id, self.layout.active_axes(TENSOR), self.softcap, self.z_loss)


def in_chunks(arrays: tuple[Array, ...], logits_at_once: int, columns: int) -> tuple[Array, ...]:
    """Pads arrays [T, ...] and cuts them into [N, T, ...], so that a chunk has at most about so many logits."""
    count = len(arrays[0])
    num_chunks = -(-count * columns // logits_at_once)  # Rounded up.
    size = count if num_chunks == 1 else -(-count // (num_chunks * 8)) * 8  # Rounded up to a multiple of 8.
    return tuple(
        jnp.pad(x, [(0, -count % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:]) for x in arrays
    )


def cross_entropy_and_gradients(
    x_TD: Array,
    table_WD: Array,
    labels_T: Array,
    loss_weights_T: Array,
    options: LossOptions,
    gradients: bool = True,
) -> tuple[tuple[Array, tuple[Array, ...]], tuple[Array, Array]]:
    """Returns `_cross_entropy`'s results, and then its gradients by the hidden states and by the table.

    With `gradients`, the labels' places are left at zero, since training does not need them. Without, the second pair
    is only a placeholder.
    """
    _, _, z_loss, layout, kernels = options
    count = len(x_TD)

    def step(d_table_WD: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
        x_TD, labels_T, loss_weights_T = inputs
        shard = options.shard(table_WD)
        if not gradients:
            losses_T, _, label_places_T = plain_cross_entropy(x_TD, table_WD, labels_T, shard)
            return d_table_WD, (losses_T, label_places_T, x_TD)
        chunk = Chunk(x_TD, table_WD, labels_T, loss_weights_T)
        losses_T, d_logits_TW = loss_and_gradient(chunk, shard, backend=kernels.loss, target=kernels.target)
        d_table_WD += jnp.einsum("tw,td->wd", d_logits_TW, x_TD, preferred_element_type=jnp.float32)
        return d_table_WD, (losses_T, jnp.zeros_like(losses_T), d_logits_TW @ table_WD)

    inputs = in_chunks((x_TD, labels_T, loss_weights_T), LOGITS_AT_ONCE, len(table_WD))
    d_table_WD, stacks = lax.scan(step, jnp.zeros(table_WD.shape, jnp.float32), inputs)
    losses_NT, label_places_NT, dx_NTD = stacks
    losses_T = losses_NT.ravel()[:count] / layout.tensor  # Every tensor-parallel rank has the same losses.
    label_places_T = label_places_NT.ravel()[:count]
    total = jnp.sum(losses_T * loss_weights_T)
    dx_TD = dx_NTD.reshape(-1, x_TD.shape[1])[:count]
    per_token: tuple[Array, ...] = losses_T, label_places_T
    if z_loss:
        chunk = Chunk(x_TD, table_WD, labels_T, loss_weights_T)
        z_losses_T = log_sum_exp(chunk, losses_T * layout.tensor, options.shard(table_WD)) ** 2 / layout.tensor
        total += z_loss * jnp.sum(z_losses_T * loss_weights_T)
        per_token += (z_losses_T,)
    return (total, per_token), (dx_TD, d_table_WD.astype(dx_TD.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _cross_entropy(
    x_TD: Array, table_WD: Array, labels_T: Array, loss_weights_T: Array, options: LossOptions
) -> tuple[Array, tuple[Array, ...]]:
    """Returns this device's share of the weighted loss, and then per token its share of the loss and the label's place.

    A label's place is 1 if it is the single likeliest token. With a z-loss, each token's share of that follows.

    This body runs only when no gradient is taken. Under differentiation, JAX calls `cross_entropy_and_gradients`
    and `_backward` instead.
    """
    results, _ = cross_entropy_and_gradients(x_TD, table_WD, labels_T, loss_weights_T, options, gradients=False)
    return results


def _backward(options: LossOptions, saved: tuple[Array, Array], cotangents: tuple) -> tuple:
    """Scales the gradients that the forward pass has already computed."""
    dx_TD, d_table_WD = saved
    d_total, _ = cotangents
    layout = options.layout
    # The saved gradients are those of the whole loss, of which each tensor-parallel rank returned an equal share.
    factor = layout.all_reduce(d_total, [TENSOR]) / layout.tensor
    return (factor * dx_TD).astype(dx_TD.dtype), (factor * d_table_WD).astype(dx_TD.dtype), None, None


_cross_entropy.defvjp(cross_entropy_and_gradients, _backward)
