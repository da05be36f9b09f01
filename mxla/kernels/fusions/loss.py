"""The logits of a chunk of tokens, their cross-entropy and its gradient: the operation `kernels.loss`.

The `pallas` backend corresponds to Megatron's `--cross-entropy-loss-fusion`, and `xla` is plain JAX. A `Target` is the
device. In array names, T is tokens, D the hidden size, and W this tensor-parallel rank's part of the padded vocabulary.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from mxla.kernels.ampere import needs_ampere_or_cpu
from mxla.kernels.fusions import loss_triton, trial
from mxla.kernels.hopper import chip_of
from mxla.kernels.table import Backend, find_backend
from mxla.kernels.target import Target

_TIMED_LOGITS = 2**26
_SAMPLE_WIDTH = 16  # Of the hidden states from which a trial makes its logits.


@dataclasses.dataclass(frozen=True)
class LossShape:
    """The logits of one token. The field names are keys in kernels.json."""

    vocab_size: int
    columns: int  # Of this rank's logits, with any padding.
    dtype: str
    sharded: bool = False  # Whether tensor parallelism splits the vocabulary.
    softcap: float | None = None
    z_loss: float = 0.0


class Chunk(NamedTuple):
    """Tokens whose logits, `x @ table.T`, are held at once."""

    x_TD: Array
    table_WD: Array
    labels_T: Array
    weights_T: Array  # Each token's weight in the loss.


class VocabularyShard(NamedTuple):
    """The part of the vocabulary that this rank's logits cover. The defaults are for a rank that has all of it."""

    vocab_size: int  # Of the whole vocabulary. Larger ids are padding.
    first_id: Array | int = 0
    mesh_axes: tuple[str, ...] = ()  # Those of the ranks that have the other parts, like a process group.
    softcap: float | None = None  # Logits become softcap * tanh(logit / softcap).
    z_loss: float = 0.0  # The gradients include those of this times the square of the logits' log-sum-exp.


def soft_capped(logits: Array, softcap: float | None) -> Array:
    """Returns float32 logits under any soft-cap."""
    logits = logits.astype(jnp.float32)
    return softcap * jnp.tanh(logits / softcap) if softcap else logits


def _label_logits(raw_TW: Array, local_T: Array) -> Array:
    """Returns the float32 logit in column `local_T` of each row, or 0 if this rank has no such column."""
    logit_T = jnp.take_along_axis(raw_TW, local_T[:, None], axis=1, mode="clip")[:, 0].astype(jnp.float32)
    return jnp.where((local_T >= 0) & (local_T < raw_TW.shape[1]), logit_T, 0)


def plain_cross_entropy(
    x_TD: Array, table_WD: Array, labels_T: Array, shard: VocabularyShard
) -> tuple[Array, Array, Array]:
    """Returns each token's loss, that loss's float32 gradient by this rank's logits, and the label's place.

    A label's place is the number of logits that are at least as large as its own, so 1 means the single likeliest
    token.
    """
    ids_W = shard.first_id + jnp.arange(len(table_WD))
    local_T = labels_T - shard.first_id
    raw_TW = jnp.einsum("td,wd->tw", x_TD, table_WD)
    capped_TW = soft_capped(raw_TW, shard.softcap)
    logits_TW = jnp.where(ids_W < shard.vocab_size, capped_TW, -jnp.inf)
    max_T = lax.pmax(logits_TW.max(axis=1), shard.mesh_axes)
    label_logit_T = soft_capped(_label_logits(raw_TW, local_T), shard.softcap)
    sum_exp_T = jnp.exp(logits_TW - max_T[:, None]).sum(axis=1)
    sum_exp_T, label_logit_T = lax.psum((sum_exp_T, label_logit_T), shard.mesh_axes)
    lse_T = max_T + jnp.log(sum_exp_T)
    label_places_T = lax.psum((logits_TW >= label_logit_T[:, None]).sum(axis=1, dtype=jnp.float32), shard.mesh_axes)
    losses_T = lse_T - label_logit_T
    softmax_TW = jnp.exp(logits_TW - lse_T[:, None])
    if shard.z_loss:
        softmax_TW *= 1 + 2 * shard.z_loss * lse_T[:, None]
    d_logits_TW = softmax_TW - (ids_W == labels_T[:, None])
    if shard.softcap:
        d_logits_TW *= 1 - (capped_TW / shard.softcap) ** 2
    return losses_T, d_logits_TW, label_places_T


def log_sum_exp(chunk: Chunk, losses_T: Array, shard: VocabularyShard) -> Array:
    """Returns the log-sum-exp of each token's logits, given its loss, without making the logits again."""
    local_T = chunk.labels_T - shard.first_id
    rows_TD = chunk.table_WD.at[local_T].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    label_logit_T = lax.psum(jnp.einsum("td,td->t", chunk.x_TD, rows_TD).astype(jnp.float32), shard.mesh_axes)
    return losses_T + soft_capped(label_logit_T, shard.softcap)


type Call = Callable[[Chunk, VocabularyShard, Target], tuple[Array, Array]]


def _call_pallas(chunk: Chunk, shard: VocabularyShard, target: Target) -> tuple[Array, Array]:
    assert not shard.mesh_axes, "the backend's choice rules out a split vocabulary"
    logits_TW = jnp.einsum("td,wd->tw", chunk.x_TD, chunk.table_WD)
    label_logit_T = _label_logits(logits_TW, chunk.labels_T)  # Read beforehand, since the kernel overwrites the logits.
    return loss_triton.cross_entropy(
        logits_TW,
        chunk.labels_T,
        label_logit_T,
        chunk.weights_T,
        vocab_size=shard.vocab_size,
        softcap=shard.softcap,
        z_loss=shard.z_loss,
        chip=chip_of(target),
    )


def _call_xla(chunk: Chunk, shard: VocabularyShard, target: Target) -> tuple[Array, Array]:
    losses_T, d_logits_TW, _ = plain_cross_entropy(chunk.x_TD, chunk.table_WD, chunk.labels_T, shard)
    return losses_T, (d_logits_TW * chunk.weights_T[:, None]).astype(chunk.x_TD.dtype)


def _pallas_limits(shape: LossShape, target: Target) -> str | None:
    return "it needs the whole vocabulary, which parallel.tensor splits" if shape.sharded else None


# Each entry has a name, the call, and any checks that say why it cannot run: first on a device, then at a shape.
BACKENDS: tuple[Backend[LossShape, Call], ...] = (
    Backend("pallas", _call_pallas, needs_ampere_or_cpu, _pallas_limits),
    Backend("xla", _call_xla),
)


def loss_and_gradient(chunk: Chunk, shard: VocabularyShard, *, backend: str, target: Target) -> tuple[Array, Array]:
    """Returns each token's unweighted loss, and the gradient of the weighted sum by the logits, in their dtype."""
    return find_backend(BACKENDS, backend, target).call(chunk, shard, target)


def sample(shape: LossShape, tokens: int) -> Chunk:
    """Returns a random chunk. Its logits are small integers, exact in every dtype, and a few dominate each softmax."""
    x_TD, table_WD = trial.normal(((tokens, _SAMPLE_WIDTH), (shape.columns, _SAMPLE_WIDTH)), shape.dtype)
    labels_T = jnp.linspace(0, shape.vocab_size - 1, tokens).astype(jnp.int32)
    weights_T = (jnp.arange(tokens) % 3).astype(jnp.float32)
    return Chunk(2 * x_TD.round().clip(-1, 1), table_WD.round().clip(-2, 2), labels_T, weights_T)


def with_gradients(backend: str, target: Target, shape: LossShape, *chunk: Array) -> tuple[Array, Array]:
    """Returns `loss_and_gradient` for the fields of a chunk."""
    shard = VocabularyShard(shape.vocab_size, softcap=shape.softcap, z_loss=shape.z_loss)
    return loss_and_gradient(Chunk(*chunk), shard, backend=backend, target=target)


def _timed_tokens(shape: LossShape) -> int:
    """XLA would pad an odd number of tokens for cuBLAS, and then copy the logits for the kernel, as no step does."""
    return max(_TIMED_LOGITS // shape.columns // 128, 1) * 128


LOSS = trial.operation(
    "loss",
    BACKENDS,
    sample=sample,
    with_gradients=with_gradients,
    timed_tokens=_timed_tokens,
    small=LossShape(vocab_size=257, columns=264, dtype="bfloat16"),
)
