"""What the LM head offers to a loss other than the cross-entropy: log probabilities, and a divergence from a teacher.

Neither holds all logits. Like the cross-entropy in `vocabulary.py`, they work through the tokens in chunks. Array names
end in their dimensions: B batch, S sequence, T tokens, N chunks, D hidden size, and W this tensor-parallel rank's part
of the vocabulary.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.fusions.loss import VocabularyShard, soft_capped
from mxla.layers import vocabulary
from mxla.layers.vocabulary import LossOptions, Vocabulary, cross_entropy_and_gradients, in_chunks
from mxla.runtime.blocks import Arrays, Context
from mxla.sharding.context import cp_all_gather, cp_shard
from mxla.sharding.layout import CONTEXT, TENSOR

# `Context.head_loss`. Given the microbatch, it returns the loss that is differentiated, and statistics. Both are those
# of this data-parallel rank's whole sequences, and so are the same on all its tensor- and context-parallel ranks.
# With None for the loss, the statistics are passed on as each device has them, and must not be summed.
type HeadLoss = Callable[["Predictions", Arrays], tuple[Array | None, Arrays]]


class Divergence(NamedTuple):
    """The settings of a distillation's loss."""

    reverse: bool
    temperature: float
    cross_entropy: float  # The share of the loss that is the cross-entropy on the labels.
    teacher_size: int  # Of the teacher's vocabulary. Both distributions are over the ids that both models have.
    teacher_softcap: float | None


class Predictions:
    """The LM head's next-token distributions for one microbatch, held as the two factors of their logits."""

    def __init__(self, table: Vocabulary, x_BSD: Array, bias_W: Array | None, context: Context) -> None:
        self.layout = context.layout
        # The hidden states are those of this context-parallel rank's tokens.
        self.x_BSD, self.table_WD = table.operands(x_BSD, bias_W, context.layout)
        self._labels_BS = cp_shard(context.inputs["labels"], context.layout)
        self._options = LossOptions(table.size, table.softcap, 0.0, context.layout, context.kernels)

    def logprobs(self, temperature: float = 1.0) -> Array:
        """Returns the float32 log probability of each label of the whole sequences. It has a gradient."""
        x_TD = self.x_BSD.reshape(self._labels_BS.size, -1)
        logprobs_T = _logprobs(x_TD, self.table_WD, self._labels_BS.ravel(), temperature, self._options)
        return cp_all_gather(logprobs_T.reshape(self._labels_BS.shape), self.layout)

    def distillation(
        self, teacher_BSD: Array, teacher_WD: Array, weights_BS: Array, settings: Divergence
    ) -> tuple[Array, Array, Array]:
        """Returns the weighted sum of the mixed loss, and each token's divergence and cross-entropy.

        The teacher's logits are the product of `teacher_BSD` and `teacher_WD`. Only the sum has a gradient. All arrays
        with an S have whole sequences.
        """
        layout = self.layout
        count = self._labels_BS.size
        constants = (
            cp_shard(teacher_BSD, layout).reshape(count, -1),
            self._labels_BS.ravel(),
            cp_shard(weights_BS, layout).ravel(),
        )
        x_TD = self.x_BSD.reshape(count, -1)
        share, per_token = _distillation(x_TD, self.table_WD, teacher_WD, constants, settings, self._options)
        divergences_BS, losses_BS = (
            cp_all_gather(lax.stop_gradient(x_T).reshape(self._labels_BS.shape), layout) for x_T in per_token
        )
        return layout.all_reduce(share, (CONTEXT, TENSOR)), divergences_BS, losses_BS


def _logits(x_TD: Array, table_WD: Array, softcap: float | None) -> Array:
    """They leave the matmul in float32, as the engine's do. In bfloat16, a logit of 20 would be off by up to 0.06."""
    return soft_capped(jnp.einsum("td,wd->tw", x_TD, table_WD, preferred_element_type=jnp.float32), softcap)


def _ids(logits_TW: Array, shard: VocabularyShard) -> Array:
    return shard.first_id + jnp.arange(logits_TW.shape[1])


def _log_softmax(logits_TW: Array, shard: VocabularyShard) -> Array:
    """Normalizes over all ranks' ids. Padding gets a value whose exponential is 0, but which is finite."""
    logits_TW = jnp.where(_ids(logits_TW, shard) < shard.vocab_size, logits_TW, -1e30)
    logits_TW -= lax.pmax(lax.stop_gradient(logits_TW).max(axis=1, keepdims=True), shard.mesh_axes)
    return logits_TW - jnp.log(lax.psum(jnp.exp(logits_TW).sum(axis=1, keepdims=True), shard.mesh_axes))


def _at_labels(values_TW: Array, labels_T: Array, shard: VocabularyShard) -> Array:
    return lax.psum(jnp.where(_ids(values_TW, shard) == labels_T[:, None], values_TW, 0).sum(axis=1), shard.mesh_axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _logprobs(x_TD: Array, table_WD: Array, labels_T: Array, temperature: float, options: LossOptions) -> Array:
    """Returns each label's log probability. The backward pass makes the logits again, in the cross-entropy's kernel."""

    def of_chunk(chunk: tuple[Array, ...]) -> Array:
        x_TD, labels_T = chunk
        shard = options.shard(table_WD)
        return _at_labels(_log_softmax(_logits(x_TD, table_WD, shard.softcap) / temperature, shard), labels_T, shard)

    chunks = in_chunks((x_TD, labels_T), vocabulary.LOGITS_AT_ONCE // 2, len(table_WD))
    return lax.map(of_chunk, chunks).ravel()[: len(x_TD)]


def _logprobs_forward(
    x_TD: Array, table_WD: Array, labels_T: Array, temperature: float, options: LossOptions
) -> tuple[Array, tuple[Array, ...]]:
    return _logprobs(x_TD, table_WD, labels_T, temperature, options), (x_TD, table_WD, labels_T)


def _logprobs_backward(temperature: float, options: LossOptions, saved: tuple[Array, ...], d_T: Array) -> tuple:
    x_TD, table_WD, labels_T = saved
    weights_T = -options.layout.all_reduce(d_T, TENSOR)  # Each tensor-parallel rank has a share of the loss.
    # Dividing a capped logit is the same as dividing both the logit and the cap.
    options = options._replace(softcap=options.softcap and options.softcap / temperature)
    _, (dx_TD, d_table_WD) = cross_entropy_and_gradients(x_TD / temperature, table_WD, labels_T, weights_T, options)
    return dx_TD / temperature, d_table_WD, None


_logprobs.defvjp(_logprobs_forward, _logprobs_backward)


def _distillation_of_chunk(
    raw_TW: Array, teacher_WD: Array, constants: tuple[Array, ...], settings: Divergence, options: LossOptions
) -> tuple[Array, tuple[Array, Array]]:
    """Returns this tensor-parallel rank's share of the weighted loss, given the student's logits before any cap."""
    teacher_TD, labels_T, weights_T = constants
    shard = options.shard(teacher_WD)
    common = shard._replace(vocab_size=min(shard.vocab_size, settings.teacher_size))
    logits_TW = soft_capped(raw_TW, shard.softcap)
    student_TW = _log_softmax(logits_TW / settings.temperature, common)
    teacher_TW = _log_softmax(_logits(teacher_TD, teacher_WD, settings.teacher_softcap) / settings.temperature, common)
    first_TW, second_TW = (student_TW, teacher_TW) if settings.reverse else (teacher_TW, student_TW)
    divergences_T = lax.psum((jnp.exp(first_TW) * (first_TW - second_TW)).sum(axis=1), shard.mesh_axes)
    losses_T = -_at_labels(_log_softmax(logits_TW, shard), labels_T, shard)
    mixed_T = divergences_T
    if settings.cross_entropy:
        mixed_T = (1 - settings.cross_entropy) * divergences_T + settings.cross_entropy * losses_T
    return (mixed_T * weights_T).sum() / options.layout.tensor, (divergences_T, losses_T)


def _distillation_forward(
    x_TD: Array,
    table_WD: Array,
    teacher_WD: Array,
    constants: tuple[Array, ...],
    settings: Divergence,
    options: LossOptions,
) -> tuple[tuple[Array, tuple[Array, ...]], tuple[Array, Array]]:
    """Returns `_distillation`'s results, and its gradients, which are taken while each chunk's logits are at hand."""

    def step(d_table_WD: Array, chunk: tuple[Array, ...]) -> tuple[Array, tuple]:
        x_TD, *constants = chunk
        (share, per_token), d_raw_TW = jax.value_and_grad(_distillation_of_chunk, has_aux=True)(
            _logits(x_TD, table_WD, None), teacher_WD, constants, settings, options
        )
        d_raw_TW = d_raw_TW.astype(x_TD.dtype)
        d_table_WD += jnp.einsum("tw,td->wd", d_raw_TW, x_TD, preferred_element_type=jnp.float32)
        return d_table_WD, (share, per_token, d_raw_TW @ table_WD)

    count = len(x_TD)
    chunks = in_chunks((x_TD, *constants), vocabulary.LOGITS_AT_ONCE // 4, len(table_WD))
    d_table_WD, (shares_N, per_token, dx_NTD) = lax.scan(step, jnp.zeros(table_WD.shape, jnp.float32), chunks)
    results = shares_N.sum(), tuple(x_NT.ravel()[:count] for x_NT in per_token)
    return results, (dx_NTD.reshape(-1, x_TD.shape[1])[:count], d_table_WD.astype(table_WD.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _distillation(
    x_TD: Array,
    table_WD: Array,
    teacher_WD: Array,
    constants: tuple[Array, ...],
    settings: Divergence,
    options: LossOptions,
) -> tuple[Array, tuple[Array, ...]]:
    """Returns this device's share of the weighted loss, and each token's divergence and cross-entropy.

    `constants` are each token's hidden state in the teacher, its label and its weight.
    """
    results, _ = _distillation_forward(x_TD, table_WD, teacher_WD, constants, settings, options)
    return results


def _distillation_backward(
    settings: Divergence, options: LossOptions, saved: tuple[Array, Array], cotangents: tuple
) -> tuple:
    d_share, _ = cotangents  # It is the same on all tensor-parallel ranks, since their shares are summed.
    return *((d_share * gradient).astype(gradient.dtype) for gradient in saved), None, None


_distillation.defvjp(_distillation_forward, _distillation_backward)
