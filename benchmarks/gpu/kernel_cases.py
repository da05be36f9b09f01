"""Each Pallas kernel on its own: inputs that no other kernel made, and its result in plain float32."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks import deltanet
from benchmarks.gpu import fusion_cases
from benchmarks.gpu.case import Case, normal
from mxla.kernels.attention import ampere as ampere_attention
from mxla.kernels.attention import reference as attention_reference
from mxla.kernels.attention.hopper import WIDE, tuning_of
from mxla.kernels.attention.hopper_forward import forward
from mxla.kernels.attention.hopper_keys import key_gradients
from mxla.kernels.attention.hopper_queries import query_gradients
from mxla.kernels.attention.hopper_wide import wide_key_gradients
from mxla.kernels.attention.mask import Intervals, Mask, make_mask
from mxla.kernels.attention.tiles import LOG2_E, Saved
from mxla.kernels.fp8 import hopper as fp8_kernel
from mxla.kernels.fp8 import xla as fp8_reference
from mxla.kernels.fp8.scaling import BLOCK, E4M3, E5M2, by_block
from mxla.kernels.hopper import Chip, call
from mxla.kernels.mamba import backends as scan_backends
from mxla.kernels.mamba.fused import CHANNELS, CHUNK, Direction
from mxla.kernels.moe import ampere, hopper_gather, hopper_products
from mxla.kernels.moe.grouped import TILE
from mxla.kernels.moe.rows import ExpertRows
from mxla.kernels.paged import ampere as ampere_paged
from mxla.kernels.paged import hopper as paged_kernel
from mxla.kernels.paged import reference as paged_reference
from mxla.kernels.paged.pages import PAGE, KVRange, Pages


def build(name: str, chip: Chip, *, toy: bool) -> Case:
    """By a name of `kernel_list.SWEEPS`. The sizes are a real model's, or with `toy` about the least possible."""
    kernel, _, variant = name.partition("/")
    operation, _, which = kernel.partition("_")
    sizes = tuple(map(int, variant.split("x"))) if variant else ()
    builders = {"attention": _attention, "moe": _experts, "mamba": _scan, "fp8": _fp8, "paged": _paged}
    builders["ampere"] = functools.partial(_experts, on_ampere=True)
    builders["ssd"] = functools.partial(_scan, on_ampere=True)
    builders |= {"deltanet": deltanet.hopper_case, "delta2": deltanet.ampere_case}
    builders["flash2"] = functools.partial(_paged if which == "paged" else _attention, on_ampere=True)
    builders |= {
        "norm": fusion_cases.norm,
        "qknorm": fusion_cases.qk_norm,
        "loss": fusion_cases.loss,
        "cast": fusion_cases.cast,
    }
    return builders[operation](which, sizes, chip, toy)


def _einsum(subscripts: str, *operands: Array) -> Array:
    return jnp.einsum(subscripts, *(x.astype(jnp.float32) for x in operands), precision="highest")


def _attention(which: str, sizes: tuple[int, ...], chip: Chip, toy: bool, *, on_ampere: bool = False) -> Case:
    """Every other row is one document, and the rest have documents of about an eighth of a row.

    The fused kernel gets whole rows only, as it does in a model.
    """
    key_size, value_size = sizes
    real = {64: (4, 4096, 32, 8), 128: (2, 8192, 32, 8), 192: (2, 4096, 32, 32), 256: (2, 4096, 16, 8)}[key_size]
    batch, length, heads, groups = (2, 128, 2, 1) if toy else real
    documents = (np.random.default_rng(0).random((batch, length)) < 8 / length).cumsum(axis=1)
    documents[:: 1 if which == "fused_gradients" and not toy else 2] = 0
    scale = key_size**-0.5
    tuning = tuning_of((key_size, value_size), chip)

    def run(saved: Saved, keys: Intervals, queries: Intervals) -> Any:
        if on_ampere:
            operands = saved[:3] if which == "forward" else [saved]
            visible = queries if which == "key_gradients" else keys
            tiling = ampere_attention.tiling_of(which, sizes, chip)
            return getattr(ampere_attention, which)(*operands, visible, scale=scale, tiling=tiling, chip=chip)
        if which == "forward":
            return call(forward, chip, *saved[:3], keys, scale=scale, tiling=tuning.forward)
        if which == "query_gradients":
            return call(query_gradients, chip, saved, keys, scale=scale, tiling=tuning.queries)
        if sizes == WIDE:
            return call(wide_key_gradients, chip, saved, queries, scale=scale, tiling=tuning.keys)
        fused = which == "fused_gradients"
        tiling = tuning.fused if fused else tuning.keys
        return call(key_gradients, chip, saved, queries, scale=scale, tiling=tiling, with_queries=fused)

    @jax.jit
    def draw() -> tuple[tuple, Any]:
        mask = make_mask(batch, length, documents_BS=documents)
        widths = (heads, key_size), (groups, key_size), (groups, value_size), (heads, value_size)
        q, k, v, do = normal(*((batch, length, *width) for width in widths))
        out, lse, dq, dk, dv = (x.reshape(-1, *x.shape[2:]) for x in _exact_attention(q, k, v, do, mask, scale))
        q, k, v, do = (x.reshape(-1, *x.shape[2:]) for x in (q, k, v, do))
        saved = Saved(q, k, v, do, lse.T * LOG2_E, (out * do).sum(axis=-1).T)
        offset_B1 = length * jnp.arange(batch, dtype=jnp.int32)[:, None]
        intervals = jax.tree.map(lambda x: (x + offset_B1).ravel(), (mask.keys, mask.queries))
        wanted = {
            "forward": (out, saved.lse_HT),
            "query_gradients": dq,
            "key_gradients": (dk, dv),
            "fused_gradients": (dq, dk, dv),
        }
        return (saved, *intervals), wanted[which]

    scores = heads * sum((np.bincount(row) ** 2).sum() / 2 for row in documents)
    products = {"forward": (1, 1), "query_gradients": (2, 1), "key_gradients": (2, 2), "fused_gradients": (3, 2)}
    return Case(run, draw, 2 * scores * np.dot(products[which], sizes))


def _exact_attention(q: Array, k: Array, v: Array, do: Array, mask: Mask, scale: float) -> list[Array]:
    """The output, the log-sum-exp [B, S, H] and three gradients. A head at a time, so that its scores fit."""
    batch, length, heads, _ = q.shape
    share = heads // k.shape[2]

    def of_head(index: Array) -> tuple[Array, ...]:
        row, head = jnp.divmod(index, heads)
        places = (q, head), (k, head // share), (v, head // share), (do, head)
        *qkv, own_do = (x[row, :, n][None, :, None].astype(jnp.float32) for x, n in places)
        own_mask = jax.tree.map(lambda x: x[row][None], mask)
        out, pullback, lse = jax.vjp(lambda *x: attention_reference.attention(*x, own_mask, scale), *qkv, has_aux=True)
        return out[0, :, 0], lse[0, 0], *(x[0, :, 0] for x in pullback(own_do))

    found = lax.map(of_head, jnp.arange(batch * heads))
    out, lse, dq, dk, dv = (x.reshape(batch, heads, *x.shape[1:]).swapaxes(1, 2) for x in found)
    return [out, lse, dq, *(x.reshape(batch, length, -1, share, x.shape[-1]).sum(axis=3) for x in (dk, dv))]


def _edges(tiles: int, experts: int) -> np.ndarray:
    """Uneven groups that use every tile. The second expert gets none."""
    shares = np.arange(experts) != 1
    return np.cumsum([0, *np.random.default_rng(0).multinomial(tiles, shares / shares.sum())], dtype=np.int32)


def _experts(which: str, _: tuple[int, ...], chip: Chip, toy: bool, *, on_ampere: bool = False) -> Case:
    tiles, experts, width, hidden = (2, 3, 128, 128) if toy else (256, 16, 4096, 2048)
    rows = tiles * TILE
    edges = _edges(tiles, experts)
    owner_N = np.repeat(np.arange(experts), np.diff(edges))
    shapes = {
        "x": (rows, width),
        "gates": (rows,),
        "up": (rows, 2 * hidden),
        "w_up": (experts, width, 2 * hidden),
        "w_down": (experts, hidden, width),
    }

    def grouped(subscripts: str, a: Array, w: Array) -> Array:
        tiled = a.reshape(tiles, TILE, -1), jnp.asarray(owner_N)
        return lax.map(lambda own: _einsum(subscripts, own[0], w[own[1]]), tiled).reshape(rows, -1)

    def gated(up: Array, gates: Array) -> Array:
        gate, value = jnp.split(up.astype(jnp.float32), 2, axis=1)
        return jax.nn.silu(gate) * value * gates[:, None]

    @jax.jit
    def draw() -> tuple[tuple, Any]:
        x, gates, up, w_up, w_down = normal(*shapes.values())
        work, w_up = ExpertRows(x, gates.astype(jnp.float32), jnp.asarray(edges)), w_up * width**-0.5
        if which == "gather_sum":
            index = jax.random.randint(jax.random.key(1), (rows // 4, 4), -rows // 16, rows)
            return (x, index), _einsum("mkd,mk->md", x[index], index >= 0)
        if which == "product":
            return (up[:, :hidden], w_down, work.edges_E1), grouped("rf,fd->rd", up[:, :hidden], w_down)
        if which == "up_projection":
            projected = grouped("rd,df->rf", x, w_up)
            return (work, w_up), (gated(projected, work.gates_R), projected)
        if which == "hidden_gradients":
            units, pullback = jax.vjp(gated, up.astype(jnp.float32), work.gates_R)
            return (work, w_down, up), (units, *pullback(grouped("rd,fd->rf", x, w_down)))
        owner_R1 = jnp.asarray(owner_N).repeat(TILE)[:, None]
        a = up[:, :hidden]
        sums = lax.map(lambda n: _einsum("rf,rd->fd", a * (owner_R1 == n), x), jnp.arange(experts))
        return (a, x, work.edges_E1), sums

    if which == "gather_sum":
        return Case(functools.partial(call, hopper_gather.gather_sum, chip), draw, bytes=2.5 * rows * width)
    options = {
        "product": {"transposed": False},
        "up_projection": {"activation": "swiglu", "parts": 2},
        "hidden_gradients": {"activation": "swiglu"},
        "weight_gradients": {},
    }
    if on_ampere:
        run = functools.partial(getattr(ampere, which), chip=chip, **options[which])
    else:
        run = functools.partial(call, getattr(hopper_products, which), chip, **options[which])
    return Case(run, draw, 2 * rows * width * hidden * (2 if which == "up_projection" else 1))


def _scan(which: str, _: tuple[int, ...], chip: Chip, toy: bool, *, on_ampere: bool = False) -> Case:
    chunks, heads, groups, size = (2, 2, 1, 64) if toy else (64, 128, 8, 128)
    length = chunks * CHUNK

    def by_head(x_TGN: Array) -> Array:
        """[C, Q, H, N]."""
        return x_TGN.reshape(chunks, CHUNK, *x_TGN.shape[1:]).repeat(heads // x_TGN.shape[1], axis=2)

    def outputs(given: Direction, v_THP: Array, q_TGN: Array, edge_HT: Array, at_i_HT: Array) -> Array:
        sums_HCQ, edge_HCQ, at_i_HCQ = (x.reshape(heads, chunks, CHUNK) for x in (given.sums_HT, edge_HT, at_i_HT))
        between_HCQQ = math.log(2) * (sums_HCQ[..., None] - sums_HCQ[..., None, :]) + at_i_HCQ[..., None]
        decay_HCQQ = jnp.exp(jnp.where(given.sees_TQ.reshape(chunks, CHUNK, CHUNK) > 0, between_HCQQ, -jnp.inf))
        scores_HCQQ = _einsum("cihn,cjhn->hcij", by_head(q_TGN), by_head(given.k_TGN))
        within = _einsum("hcij,cjhp->cihp", decay_HCQQ * scores_HCQQ, by_head(v_THP))
        carried = _einsum("chpn,cihn->cihp", given.states_CHPN, by_head(q_TGN)) * edge_HCQ.transpose(1, 2, 0)[..., None]
        return (within + carried).reshape(v_THP.shape)

    @jax.jit
    def draw() -> tuple[tuple, Any]:
        shapes = [(length, groups, size)] * 2 + [(length, heads, CHANNELS)] * 2 + [(chunks, heads, CHANNELS, size)]
        q, k, v, dy, states = normal(*shapes)
        edge_HT, steps_HT = jax.random.uniform(jax.random.key(1), (2, heads, length))
        if which == "states":
            across_HC = steps_HT[:, :chunks]
            weighted = by_head(v) * edge_HT.T.reshape(chunks, CHUNK, heads, 1)
            added = _einsum("cjhp,cjhn->chpn", weighted, by_head(k))
            own = across_HC.T[..., None, None], added
            before = lax.scan(lambda state, x: (x[0] * state + x[1], state), jnp.zeros_like(added[0]), own)[1]
            return (v, k, edge_HT, across_HC), before
        sums_HT = (-0.05 * steps_HT).reshape(heads, chunks, CHUNK).cumsum(axis=2).reshape(heads, length)
        sees_TQ = jnp.tile(jnp.tri(CHUNK, dtype=q.dtype), (chunks, 1))
        given = Direction(q, k, sees_TQ, states, sums_HT, edge_HT)
        varied = q.astype(jnp.float32), edge_HT, jnp.zeros_like(edge_HT)
        y, pullback = jax.vjp(functools.partial(outputs, given, v), *varied)
        if which == "outputs":
            return (given, v), y
        return (given, v, dy), (*pullback(dy.astype(jnp.float32)), _einsum("thp,thp->ht", dy, v))

    moved = 2 * heads * CHANNELS * (chunks * size + length * (1 if which == "states" else 2))
    kernel = getattr((scan_backends.ampere_kernels if on_ampere else scan_backends.hopper_kernels)(chip), which)
    return Case(functools.partial(kernel, rows=1, reverse=False) if which == "states" else kernel, draw, bytes=moved)


def _fp8(_: str, sizes: tuple[int, ...], chip: Chip, toy: bool) -> Case:
    """Tiles of 256 columns serve the products by rows, and those of 128 the weights' gradients."""
    tiles, experts, width, hidden = (2, 3, 256, 256) if toy else (128, 4, 7168, 2048)
    name = "by_rows" if sizes == (256,) else "by_experts"
    rows = tiles * BLOCK

    @jax.jit
    def draw() -> tuple[tuple, Any]:
        x, w, dy = normal((rows, width), (experts, hidden, width), (rows, hidden))
        if name == "by_rows":
            operands = by_block(x, E4M3), by_block(w, E4M3, square=True)
        else:
            operands = by_block(x.T, E4M3), by_block(dy.T, E5M2)
        inputs = *operands, jnp.asarray(_edges(tiles, experts))
        return inputs, getattr(fp8_reference, name)(*inputs, jnp.float32, tile=BLOCK)

    return Case(lambda *x: getattr(fp8_kernel, name)(*x, jnp.bfloat16, chip=chip), draw, 2 * rows * width * hidden)


def _paged(_: str, sizes: tuple[int, ...], chip: Chip, toy: bool, *, on_ampere: bool = False) -> Case:
    """A step of decoding, of about 1 GB so that the host's share of the time is small. One size is a latent's."""
    heads, groups = ((4, 1) if toy else (128, 1)) if len(sizes) == 1 else ((2, 1) if toy else (32, 8))
    options = {"scale": sizes[0] ** -0.5, "value_size": 512 if len(sizes) == 1 else sizes[1]}
    lengths = np.array([130, 7]) if toy else np.linspace(3072, 5120, 2**17 // (groups * sum(sizes)), dtype=np.int32)
    rows = len(lengths)
    columns = -(-lengths.max() // PAGE)

    @jax.jit
    def draw() -> tuple[tuple, Any]:
        q, *caches = normal((rows, 1, heads, sizes[0]), *((rows * columns, groups, PAGE, size) for size in sizes))
        table_BP = np.random.default_rng(0).permutation(rows * columns).reshape(rows, columns)
        pages = Pages(*caches)
        stop_B1 = lengths[:, None]
        reach = KVRange(*(jnp.asarray(x, jnp.int32) for x in (table_BP, 0 * stop_B1, stop_B1)))
        exact = functools.partial(paged_reference.attention, **options, length=lengths.max())
        by_row = jax.tree.map(lambda x: x[:, None], (q, reach))
        return (q, pages, reach), lax.map(lambda row: exact(row[0], pages, row[1])[0], by_row)

    run = functools.partial((ampere_paged if on_ampere else paged_kernel).attention, **options, chip=chip)
    return Case(run, draw, bytes=2.0 * lengths.sum() * groups * sum(sizes))
