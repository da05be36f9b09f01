"""The attention backends behind one call, and what each of them cannot do."""

import dataclasses

from jax import Array

from mxla.kernels.attention import cudnn, hopper, xla
from mxla.kernels.attention.mask import Mask
from mxla.kernels.hopper import chip_of
from mxla.kernels.hopper import obstacle as hopper_obstacle
from mxla.kernels.target import Target

BACKENDS = ("pallas", "cudnn", "cudnn_packed", "xla")


@dataclasses.dataclass(frozen=True)
class AttentionShape:
    """The attention that one device computes in one call."""

    batch: int
    length: int
    heads: int
    groups: int
    key_size: int
    value_size: int
    dtype: str
    window: int | None = None
    packed: bool = False
    dropout: bool = False
    in_parts: bool = False  # The keys come a part at a time.
    causal: bool = True
    biased: bool = False  # By relative positions.


def obstacle(backend: str, problem: AttentionShape, target: Target) -> str | None:
    """Why a backend cannot compute this problem here, or None if it can."""
    if backend == "pallas" and (why := hopper_obstacle(target, problem.dtype)):
        return why
    if backend == "cudnn_packed":
        if not cudnn.has_packed_form(target):
            return "it needs an H100, H200 or B200"
        backend = "cudnn"
    sizes = problem.key_size, problem.value_size
    reasons = {
        "xla": {},
        "pallas": {
            "it has no attention dropout": problem.dropout,
            "it has no bias on its scores (model.positions=relative)": problem.biased,
            "its heads have at most 192 key and 128 value channels": hopper.padded_sizes(*sizes) is None,
        },
        "cudnn": {
            "it needs an NVIDIA GPU from Ampere on": target.capability < 8,
            "it needs precision.compute=bfloat16 or float16": problem.dtype == "float32",
            "it has no attention dropout": problem.dropout,
            "it has no bias on its scores (model.positions=relative)": problem.biased,
            "it cannot take the keys in parts (parallel.context_exchange)": problem.in_parts,
            "its gradient is not repeatable (train.deterministic)": target.deterministic,
            "its heads have at most 128 channels, or from Hopper on 192 and 128": not cudnn.takes_heads(*sizes, target),
        },
    }
    return next((reason for reason, holds in reasons[backend].items() if holds), None)


def redundancy(backend: str, problem: AttentionShape) -> str | None:
    """Why `auto` need not try a backend that can run."""
    sizes = problem.batch, problem.length, problem.heads, problem.key_size, problem.value_size
    if backend == "cudnn_packed" and not (problem.packed and problem.causal and cudnn.can_pack(*sizes)):
        return "the same as cudnn here"
    return None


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
) -> Array:
    """softmax(scale q k + bias) v under the mask, as [B, S, H, V]. The default scale is 1 / sqrt(K)."""
    scale = scale or q_BSHK.shape[-1] ** -0.5
    if bias_HN is not None:
        assert backend == "xla", "the backend's choice rules out the others"
        return xla.attention(q_BSHK, k_BSGK, v_BSGV, mask, scale, dropout, None, bias_HN)[0]
    if not backend.startswith("cudnn"):
        return attention_with_lse(q_BSHK, k_BSGK, v_BSGV, mask, scale, dropout, backend=backend, target=target)[0]
    if dropout:
        raise ValueError("cudnn attention has no dropout")
    return cudnn.attention(q_BSHK, k_BSGK, v_BSGV, mask, scale, packed_form=backend == "cudnn_packed")


def attention_with_lse(
    q_BSHK: Array,
    k_BSGK: Array,
    v_BSGV: Array,
    mask: Mask,
    scale: float,
    dropout: xla.Dropout | None,
    known: tuple[Array, Array] | None = None,
    *,
    backend: str,
    target: Target,
) -> tuple[Array, Array]:
    """The output, and the scores' log-sum-exp [B, H, S].

    Given both as `known` over a longer run of keys, it computes nothing, and its gradient is these keys' share.
    """
    if backend == "xla":
        return xla.attention(q_BSHK, k_BSGK, v_BSGV, mask, scale, dropout, known)
    if dropout or backend != "pallas":
        raise ValueError(f"{backend} attention cannot honour this mask or dropout")
    chip = chip_of(target)
    return hopper.attention(q_BSHK, k_BSGK, v_BSGV, mask, scale, known, chip=chip, deterministic=target.deterministic)
