"""The QK norm, with the split of the QKV projection before it and RoPE after it: the operation `kernels.qk_norm`.

The `pallas` backend does all three in one pass over memory, and `xla` is plain JAX. A `Target` is the device. Array
names end in their dimensions: B batch, S sequence, H query heads, G key/value heads, Q one such head's queries plus its
key and value, K a head's channels, and P pairs of rotated channels.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from mxla.kernels.ampere import needs_ampere_or_cpu
from mxla.kernels.fusions import qk_norm_triton, trial
from mxla.kernels.fusions.norm import NormWeights, plain_norm
from mxla.kernels.hopper import chip_of
from mxla.kernels.rope import Rotation, rotate
from mxla.kernels.table import Backend, find_backend
from mxla.kernels.target import Target

_TIMED_ELEMENTS = 2**25
_HEAD_SIZES = (32, 64, 128, 256)  # Those that the kernel takes.

type Norms = tuple[NormWeights, NormWeights]  # The queries' and the keys'.
type Heads = tuple[Array, Array, Array]  # The queries [B, S, H, K], the keys and the values [B, S, G, K].


@dataclasses.dataclass(frozen=True)
class QkNormShape:
    """One device's heads. The field names are keys in kernels.json."""

    groups: int  # Key/value heads.
    queries: int  # Query heads for each of those.
    head_size: int
    dtype: str
    centered: bool = False  # The norm is a LayerNorm, and not an RMSNorm.
    rotates_halves: bool = True  # RoPE turns all of a head's channels, and pairs its first half with its second.


def split_heads(qkv_BSGQK: Array) -> Heads:
    """Splits a fused projection, which holds each key/value head's queries, then its key, and then its value."""
    batch, length, _, heads, head_size = qkv_BSGQK.shape
    parts = jnp.split(qkv_BSGQK, [heads - 2, heads - 1], axis=3)
    q_BSHK, k_BSGK, v_BSGK = (part.reshape(batch, length, -1, head_size) for part in parts)
    return q_BSHK, k_BSGK, v_BSGK


type Call = Callable[[Array, Norms, Rotation | None, bool, Target], Heads]


def _call_pallas(qkv_BSGQK: Array, norms: Norms, tables: Rotation | None, interleaved: bool, target: Target) -> Heads:
    assert tables is not None and not interleaved and norms[0].bias_D is None, "the backend's choice rules those out"
    batch, length, groups, heads, head_size = qkv_BSGQK.shape
    cos_TP, sin_TP = (jnp.broadcast_to(x, (batch, length, head_size // 2)).reshape(batch * length, -1) for x in tables)
    scales_2K = jnp.stack([norm.scale() for norm in norms])
    operands = qk_norm_triton.Operands(qkv_BSGQK.reshape(-1, groups, heads, head_size), scales_2K, cos_TP, sin_TP)
    parts = qk_norm_triton.split(operands, norms[0].epsilon, chip_of(target))
    q_BSHK, k_BSGK, v_BSGK = (part.reshape(batch, length, -1, head_size) for part in parts)
    return q_BSHK, k_BSGK, v_BSGK


def _call_xla(qkv_BSGQK: Array, norms: Norms, tables: Rotation | None, interleaved: bool, target: Target) -> Heads:
    q_BSHK, k_BSGK, v_BSGK = split_heads(qkv_BSGQK)
    q_BSHK = plain_norm(q_BSHK, norms[0])
    k_BSGK = plain_norm(k_BSGK, norms[1])
    if tables is None:
        return q_BSHK, k_BSGK, v_BSGK
    return rotate(q_BSHK, tables, interleaved=interleaved), rotate(k_BSGK, tables, interleaved=interleaved), v_BSGK


def _pallas_limits(shape: QkNormShape, target: Target) -> str | None:
    if shape.centered:
        return "it needs model.norm=rms"
    if not shape.rotates_halves:
        return "it needs RoPE on all of a head's channels, not interleaved"
    return None if shape.head_size in _HEAD_SIZES else "it needs heads of 32, 64, 128 or 256 channels"


# Each entry has a name, the call, and any checks that say why it cannot run: first on a device, then at a shape.
BACKENDS: tuple[Backend[QkNormShape, Call], ...] = (
    Backend("pallas", _call_pallas, needs_ampere_or_cpu, _pallas_limits),
    Backend("xla", _call_xla),
)


def normalise_and_rotate(
    qkv_BSGQK: Array, norms: Norms, tables: Rotation | None, *, interleaved: bool, backend: str, target: Target
) -> Heads:
    """Returns `split_heads(qkv_BSGQK)`, with each query and key normalised and then, given `tables`, rotated.

    The two norms must differ only in their parameters.
    """
    return find_backend(BACKENDS, backend, target).call(qkv_BSGQK, norms, tables, interleaved, target)


def sample(shape: QkNormShape, tokens: int) -> list[Array]:
    """Returns a random projection, the two norms' weights, RoPE's angles, and the gradients of the three results."""
    size = shape.head_size
    projection = (1, tokens, shape.groups, shape.queries + 2, size)
    results = [(1, tokens, heads, size) for heads in (shape.groups * shape.queries, shape.groups, shape.groups)]
    return trial.normal((projection, (size,), (size,), (1, tokens, size // 2), *results), shape.dtype)


def with_gradients(backend: str, target: Target, shape: QkNormShape, *inputs: Array) -> list[Array]:
    """Returns the three results for the inputs of `sample`, then the gradients of the projection and the weights."""
    qkv_BSGQK, q_weight_K, k_weight_K, angles_BSP, *cotangents = inputs
    angles_BSP = angles_BSP.astype(jnp.float32)
    tables = Rotation(jnp.cos(angles_BSP), jnp.sin(angles_BSP))

    def forward(qkv_BSGQK: Array, q_weight_K: Array, k_weight_K: Array) -> Heads:
        norms = NormWeights(q_weight_K, None, 1e-6), NormWeights(k_weight_K, None, 1e-6)
        return normalise_and_rotate(qkv_BSGQK, norms, tables, interleaved=False, backend=backend, target=target)

    results, pullback = jax.vjp(forward, qkv_BSGQK, q_weight_K, k_weight_K)
    return [*results, *pullback(tuple(cotangents))]


QK_NORM = trial.operation(
    "qk_norm",
    BACKENDS,
    sample=sample,
    with_gradients=with_gradients,
    timed_tokens=lambda shape: _TIMED_ELEMENTS // (shape.groups * (shape.queries + 2) * shape.head_size),
    small=QkNormShape(groups=2, queries=3, head_size=64, dtype="bfloat16"),
)
