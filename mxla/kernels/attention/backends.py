"""Attention's table of backends, what each of them cannot do, and the calls that layers make.

`attention` is the counterpart of `scaled_dot_product_attention`. The caller names the backend, which was chosen
beforehand with the checks here: each returns the reason why a backend cannot be used, or None. A `Target` describes the
device. "pallas" is mxla's own kernel for it, and "cudnn_packed" is cuDNN's form for packed sequences.

In array names B is the batch, S the sequence, H the query heads, G the key/value heads, K the key size, V the value
size, and N the distances from a query to a key.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from mxla.kernels.ampere import needs_16_bits, needs_ampere
from mxla.kernels.attention import ampere, cudnn, flash, hopper, xla
from mxla.kernels.attention.mask import Mask
from mxla.kernels.hopper import chip_of, needs_bfloat16, needs_hopper
from mxla.kernels.table import Backend, find_backend
from mxla.kernels.target import Target


@dataclasses.dataclass(frozen=True)
class AttentionShape:
    """The attention that one device computes in one call. The field names are keys in kernels.json."""

    batch: int
    length: int
    heads: int  # Query heads.
    groups: int  # Key/value heads. Fewer than `heads` is grouped-query attention (GQA).
    key_size: int
    value_size: int
    dtype: str
    window: int | None = None  # Sliding window, in tokens.
    packed: bool = False  # A row holds several documents, or padding.
    dropout: bool = False
    in_parts: bool = False  # Context parallelism supplies the keys a part at a time.
    causal: bool = True
    biased: bool = False  # The scores get a relative position bias.
    softcap: float | None = None
    sinks: bool = False


class Operands(NamedTuple):
    """What every backend is called with. `attention` and `attention_with_lse` describe the fields.

    They are passed on by position, and must be in the order of the parameters of `xla.attention`.
    """

    q_BSHK: Array
    k_BSGK: Array
    v_BSGV: Array
    mask: Mask
    scale: float
    dropout: xla.Dropout | None = None
    merged: tuple[Array, Array] | None = None
    bias_HN: Array | None = None
    softcap: float | None = None
    sinks_H: Array | None = None


# Returns the output, and the scores' log-sum-exp if the backend can give it.
type Call = Callable[[Operands, Target], tuple[Array, Array | None]]


def _call_pallas(operands: Operands, kernels: Callable[[int, int], flash.FlashKernels]) -> tuple[Array, Array]:
    _refuse_dropout_and_bias("pallas", operands)
    q, k, v, mask, scale, _, merged, _, softcap, sinks_H = operands
    return flash.attention(q, k, v, mask, scale, merged, kernels=kernels, softcap=softcap, sinks_H=sinks_H)


def _call_hopper(operands: Operands, target: Target) -> tuple[Array, Array]:
    # With documents or a window, the fused backward kernel's sums of dq miss L2, and the repeatable kernels are faster.
    is_sparse = operands.mask.packed or operands.mask.window is not None
    kernels = functools.partial(hopper.kernels, chip=chip_of(target), deterministic=target.deterministic or is_sparse)
    return _call_pallas(operands, kernels)


def _call_ampere(operands: Operands, target: Target) -> tuple[Array, Array]:
    return _call_pallas(operands, functools.partial(ampere.kernels, chip=chip_of(target)))


def _call_cudnn(operands: Operands, target: Target, *, packed_form: bool = False) -> tuple[Array, None]:
    _refuse_dropout_and_bias("cudnn", operands)
    assert operands.softcap is None and operands.sinks_H is None, "the backend's choice rules those out"
    q, k, v, mask, scale, *_ = operands
    return cudnn.attention(q, k, v, mask, scale, packed_form=packed_form), None


def _call_xla(operands: Operands, target: Target) -> tuple[Array, Array]:
    return xla.attention(*operands)


def _refuse_dropout_and_bias(backend: str, operands: Operands) -> None:
    if operands.dropout:
        raise ValueError(f"{backend} attention has no dropout")
    assert operands.bias_HN is None, "the backend's choice rules out a bias"


def _dropout_or_bias_reason(shape: AttentionShape) -> str | None:
    """Returns why no fused kernel can take this shape, if it has attention dropout or a bias on the scores."""
    if shape.dropout:
        return "it has no attention dropout"
    if shape.biased:
        return "it has no bias on its scores (model.positions=relative)"
    return None


def _size_limit(shape: AttentionShape) -> str | None:
    if max(shape.key_size, shape.value_size) > ampere.LARGEST_HEAD:
        return f"its heads have at most {ampere.LARGEST_HEAD} channels"
    return None


def _hopper_limits(shape: AttentionShape, target: Target) -> str | None:
    return needs_bfloat16(shape.dtype, target) or _dropout_or_bias_reason(shape) or _size_limit(shape)


def _needs_mma(target: Target) -> str | None:
    """Accepts the GPUs whose fastest matmul instruction is Ampere's: all from Ampere on but Hopper and the B200.

    It only orders the table. A B200 gets the same kernels from a later entry, so no user sees this reason.
    """
    return needs_ampere(target) or ("it suits Ampere, Ada and RTX cards" if 9 <= target.capability < 12 else None)


def _ampere_limits(shape: AttentionShape, target: Target) -> str | None:
    return needs_16_bits(shape.dtype) or _dropout_or_bias_reason(shape) or _size_limit(shape)


def _needs_packed_form(target: Target) -> str | None:
    return None if cudnn.has_packed_form(target) else "it needs an H100, H200 or B200"


def _cudnn_limits(shape: AttentionShape, target: Target) -> str | None:
    if reason := needs_16_bits(shape.dtype) or _dropout_or_bias_reason(shape):
        return reason
    if shape.softcap or shape.sinks:
        return "it has no soft-cap and no sinks"
    if shape.in_parts:
        return "it cannot take the keys in parts (parallel.context_exchange)"
    if target.deterministic:
        return "its gradient is not repeatable (train.deterministic)"
    if not cudnn.takes_heads(shape.key_size, shape.value_size, target):
        return "its heads have at most 128 channels, or from Hopper on 192 and 128"
    return None


def _same_as_cudnn(shape: AttentionShape) -> str | None:
    """Returns a reason not to try `cudnn_packed` if it would make the same calls as `cudnn` for this shape."""
    can_pack = cudnn.can_pack(shape.batch, shape.length, shape.heads, shape.key_size, shape.value_size)
    return None if shape.packed and shape.causal and can_pack else "the same as cudnn here"


_call_cudnn_packed = functools.partial(_call_cudnn, packed_form=True)

# Each has its name, its call, and its checks of the device, of the shape, and of whether trying it is redundant.
BACKENDS: tuple[Backend[AttentionShape, Call], ...] = (
    Backend("pallas", _call_hopper, needs_hopper, _hopper_limits),
    Backend("pallas", _call_ampere, _needs_mma, _ampere_limits),
    Backend("cudnn", _call_cudnn, needs_ampere, _cudnn_limits),
    Backend("cudnn_packed", _call_cudnn_packed, _needs_packed_form, _cudnn_limits, _same_as_cudnn),
    Backend("pallas", _call_ampere, needs_ampere, _ampere_limits),  # On a B200, cuDNN is likelier to be faster.
    Backend("xla", _call_xla),
)


def attention(
    q_BSHK: Array,
    k_BSGK: Array,
    v_BSGV: Array,
    mask: Mask,
    *,
    backend: str,
    target: Target,
    dropout: xla.Dropout | None = None,
    scale: float | None = None,
    bias_HN: Array | None = None,
    softcap: float | None = None,
    sinks_H: Array | None = None,
) -> Array:
    """Returns softmax(scale q k + bias) v under the mask, as [B, S, H, V].

    The default scale is 1 / sqrt(K). The bias has an entry for each distance from a query to a key. Only `xla` takes
    dropout or a bias: the other backends raise an error, and do not fall back to it.

    With a `softcap`, a score s becomes softcap * tanh(s / softcap). A float32 sink is one more score in its head's
    softmax, which has no value. cuDNN takes neither.
    """
    scale = scale or q_BSHK.shape[-1] ** -0.5
    operands = Operands(q_BSHK, k_BSGK, v_BSGV, mask, scale, dropout, bias_HN=bias_HN, softcap=softcap, sinks_H=sinks_H)
    out_BSHV, _ = find_backend(BACKENDS, backend, target).call(operands, target)
    return out_BSHV


def attention_with_lse(
    q_BSHK: Array,
    k_BSGK: Array,
    v_BSGV: Array,
    mask: Mask,
    scale: float,
    dropout: xla.Dropout | None,
    merged: tuple[Array, Array] | None = None,
    *,
    backend: str,
    target: Target,
    softcap: float | None = None,
) -> tuple[Array, Array]:
    """Returns the output [B, S, H, V] and the scores' log-sum-exp [B, H, S], for context parallelism to merge.

    Only a backward pass gives `merged`: the output and the log-sum-exp over all keys, of which `k_BSGK` are a part.
    With it the forward pass computes nothing, and the gradient is these keys' share of the whole.

    Raises ValueError for the cuDNN backends, which give no log-sum-exp, and for dropout with any backend but `xla`.
    """
    operands = Operands(q_BSHK, k_BSGK, v_BSGV, mask, scale, dropout, merged, softcap=softcap)
    out_BSHV, lse_BHS = find_backend(BACKENDS, backend, target).call(operands, target)
    if lse_BHS is None:
        raise ValueError(f"{backend} attention gives no log-sum-exp")
    return out_BSHV, lse_BHS
