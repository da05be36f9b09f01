"""The embedding and the loss, with the vocabulary split over the tensor-parallel devices."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from mxla.layers.linear import normal, weight_first
from mxla.sharding.context import cp_shard
from mxla.sharding.layout import TENSOR, Layout
from mxla.sharding.tensor import sp_all_gather, sp_reduce_scatter

LOGITS_AT_ONCE = 2**29  # A gibibyte in bfloat16.


class Vocabulary(nnx.Module):
    """A vector for each token. Rows that pad for the layout are zero and never reach a softmax."""

    def __init__(self, size: int, width: int, *, layout: Layout, std: float, rngs: nnx.Rngs) -> None:
        self.size = size
        weight_WD = normal(rngs, (padded_rows(size, layout), width), std)  # A row's draw ignores later rows.
        real_W1 = jnp.arange(len(weight_WD))[:, None] < size
        self.weight = nnx.Param(jnp.where(real_W1, weight_WD, 0), role="embedding", tensor_dim=0, rows=size)

    def embed(self, tokens_BS: Array, layout: Layout) -> Array:
        """An id outside the vocabulary gives NaN, since compiled code cannot raise."""
        rows, tokens_BS = self.weight.shape[0], cp_shard(tokens_BS, layout)
        local_BS = tokens_BS - layout.index(TENSOR) * rows
        x_BSD = jnp.where(((local_BS >= 0) & (local_BS < rows))[..., None], look_up(self.weight[...], local_BS), 0)
        return sp_reduce_scatter(
            jnp.where(((tokens_BS >= 0) & (tokens_BS < self.size))[..., None], x_BSD, jnp.nan), layout
        )

    def _operands(self, x_BSD: Array, bias_W: Array | None, layout: Layout) -> tuple[Array, Array]:
        """A bias is a further channel, among eight that keep the rows aligned."""
        x_BSD, table_WD = sp_all_gather(x_BSD, layout), self.weight[...]
        if bias_W is None:
            return x_BSD, table_WD
        table_WD = jnp.concatenate([table_WD, jnp.pad(bias_W[:, None], [(0, 0), (0, 7)])], axis=1)
        return jnp.pad(x_BSD, [(0, 0), (0, 0), (0, 8)], constant_values=1), table_WD

    def logits(self, x_BSD: Array, layout: Layout, bias_W: Array | None = None) -> Array:
        x_BSD, table_WD = self._operands(x_BSD, bias_W, layout)
        if layout.weights_first:
            logits_TW = weight_first(x_BSD.reshape(-1, x_BSD.shape[2]), table_WD, jnp.float32)
            logits_BSW = logits_TW.reshape(*x_BSD.shape[:2], -1)
        else:
            logits_BSW = jnp.einsum("bsd,wd->bsw", x_BSD, table_WD, preferred_element_type=jnp.float32)
        return layout.all_gather(logits_BSW, TENSOR, 2)[..., : self.size]

    def loss(
        self, x_BSD: Array, labels_BS: Array, weights_BS: Array, layout: Layout, bias_W: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """This device's share of the weighted sum of cross-entropies, and of each of its own tokens'.

        Also whether each of those labels is the one likeliest token.
        """
        labels_BS, weights_BS = cp_shard(labels_BS, layout), cp_shard(weights_BS, layout)
        x_BSD, table_WD = self._operands(x_BSD, bias_W, layout)
        x_TD = x_BSD.reshape(labels_BS.size, -1)
        total, each = _cross_entropy(x_TD, table_WD, labels_BS.ravel(), weights_BS.ravel(), self.size, layout)
        losses_BS, ranks_BS = (lax.stop_gradient(x).reshape(labels_BS.shape) for x in each)
        return total, losses_BS, ranks_BS == 1


def padded_rows(size: int, layout: Layout) -> int:
    alignment = 64 if size >= 4096 else 8  # Matmuls are fastest on aligned rows.
    return size + -size % (alignment * layout.tensor)


@jax.custom_vjp
def look_up(table_WD: Array, ids_BS: Array) -> Array:
    """The gradient of a frequent id is summed in float32."""
    return jnp.take(table_WD, ids_BS, axis=0, mode="clip")


def _table_gradient(saved: tuple[Array, Array], d_BSD: Array) -> tuple[Array, None]:
    """Of a large table, the sums go to each id's first token, so that no float32 table is filled and read."""
    rows, d_TD = len(saved[0]), d_BSD.reshape(-1, d_BSD.shape[-1]).astype(jnp.float32)
    ids_T, count = saved[1].ravel().clip(0, rows - 1), len(d_TD)
    if rows <= count:
        return jax.ops.segment_sum(d_TD, ids_T, rows).astype(d_BSD.dtype), None
    first_W = jnp.full(rows, count).at[ids_T].min(jnp.arange(count))
    sums_TD = jax.ops.segment_sum(d_TD, first_W[ids_T], count + 1).astype(d_BSD.dtype)  # The last row stays zero.
    return jnp.take(sums_TD, first_W, axis=0, mode="clip"), None


look_up.defvjp(lambda table_WD, ids_BS: (look_up(table_WD, ids_BS), (table_WD[:, :0], ids_BS)), _table_gradient)


def _chunk_losses(x_TD: Array, table_WD: Array, labels_T: Array, size: int, layout: Layout) -> tuple[Array, ...]:
    """Each token's loss, its gradient with respect to this device's logits, and its label's rank among all."""
    rows = table_WD.shape[0]
    first = layout.index(TENSOR) * rows
    ids_W, local_T = first + jnp.arange(rows), labels_T - first
    raw_TW = jnp.einsum("td,wd->tw", x_TD, table_WD)
    logits_TW = jnp.where(ids_W < size, raw_TW.astype(jnp.float32), -jnp.inf)
    peak_T = logits_TW.max(axis=1)
    if layout.tensor > 1:
        peak_T = lax.pmax(peak_T, layout.active_axes(TENSOR))
    picked_T = jnp.take_along_axis(raw_TW, local_T[:, None], axis=1, mode="clip")[:, 0].astype(jnp.float32)
    picked_T = jnp.where((local_T >= 0) & (local_T < rows), picked_T, 0)
    total_T, picked_T = layout.all_reduce((jnp.exp(logits_TW - peak_T[:, None]).sum(axis=1), picked_T), [TENSOR])
    lse_T = peak_T + jnp.log(total_T)
    ranks_T = layout.all_reduce((logits_TW >= picked_T[:, None]).sum(axis=1, dtype=jnp.float32), [TENSOR])
    return lse_T - picked_T, jnp.exp(logits_TW - lse_T[:, None]) - (ids_W == labels_T[:, None]), ranks_T


def _forward(
    x_TD: Array, table_WD: Array, labels_T: Array, weights_T: Array, size: int, layout: Layout, gradients: bool = True
) -> tuple[tuple[Array, tuple[Array, Array]], tuple[Array, Array]]:
    """Works through the tokens in chunks, and takes each chunk's gradients while it has its logits."""
    count = len(x_TD)
    chunks = -(-count * len(table_WD) // LOGITS_AT_ONCE)
    chunk = count if chunks == 1 else -(-count // (chunks * 8)) * 8

    def chunked(x: Array) -> Array:
        return jnp.pad(x, [(0, -count % chunk)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, chunk, *x.shape[1:])

    def step(d_table_WD: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
        x_TD, labels_T, weights_T = inputs
        losses_T, d_logits_TW, ranks_T = _chunk_losses(x_TD, table_WD, labels_T, size, layout)
        if not gradients:
            return d_table_WD, (losses_T, ranks_T, x_TD)
        d_logits_TW = (d_logits_TW * weights_T[:, None]).astype(x_TD.dtype)
        d_table_WD += jnp.einsum("tw,td->wd", d_logits_TW, x_TD, preferred_element_type=jnp.float32)
        return d_table_WD, (losses_T, jnp.zeros_like(losses_T), d_logits_TW @ table_WD)

    inputs = tuple(map(chunked, (x_TD, labels_T, weights_T)))
    d_table_WD, stacks = lax.scan(step, jnp.zeros(table_WD.shape, jnp.float32), inputs)
    losses_NT, ranks_NT, dx_NTD = stacks
    losses_T = losses_NT.ravel()[:count] / layout.tensor
    each = losses_T, ranks_NT.ravel()[:count]
    return (jnp.sum(losses_T * weights_T), each), (dx_NTD.reshape(-1, x_TD.shape[1])[:count], d_table_WD)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _cross_entropy(
    x_TD: Array, table_WD: Array, labels_T: Array, weights_T: Array, size: int, layout: Layout
) -> tuple[Array, tuple[Array, Array]]:
    return _forward(x_TD, table_WD, labels_T, weights_T, size, layout, gradients=False)[0]


def _backward(size: int, layout: Layout, saved: tuple[Array, Array], cotangents: tuple) -> tuple:
    dx_TD, d_table_WD = saved
    factor = layout.all_reduce(cotangents[0], [TENSOR]) / layout.tensor
    return (factor * dx_TD).astype(dx_TD.dtype), (factor * d_table_WD).astype(dx_TD.dtype), None, None


_cross_entropy.defvjp(_forward, _backward)
