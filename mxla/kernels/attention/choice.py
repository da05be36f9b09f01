"""Checks and times attention's backends, so that `kernels.attention=auto` and `kernels.encoder=auto` can choose one.

A backend is one implementation, such as `cudnn`, `pallas` or `xla`. Each runs forward and backward on random inputs,
and is compared with a float32 reference. `kernels/choice.py` then takes the fastest correct one. In a shape, `groups`
is the number of key/value heads, and `packed` means that a row holds several documents. The `target` is the device.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mxla.kernels import choice
from mxla.kernels.attention import reference
from mxla.kernels.attention.backends import BACKENDS, AttentionShape, attention
from mxla.kernels.attention.mask import Mask, make_mask
from mxla.kernels.paged.backends import PagedShape
from mxla.kernels.target import Target

_CHECKED_LENGTH = 4096  # The most tokens in a checked row, since the reference holds the whole score matrix.

type Attend = Callable[[Array, Array, Array, Mask], Array]


def checked_options(shape: AttentionShape | PagedShape, heads: int) -> dict[str, Any]:
    """Returns a soft-cap and the last `heads` sinks, if the shape has those. Both are such as to change the result."""
    sinks_H = np.linspace(0, 5, shape.heads, dtype=np.float32)[-heads:]
    return {"softcap": shape.softcap and 2.0, "sinks_H": sinks_H if shape.sinks else None}


def _measure(backend: str, shape: AttentionShape, target: Target) -> tuple[float, choice.Timer]:
    """Returns the backend's relative error against the reference, and a function that times the backend."""
    attend = functools.partial(attention, backend=backend, target=target, **checked_options(shape, shape.heads))
    checked = attend
    if shape.length > _CHECKED_LENGTH:
        checked = functools.partial(attend, target=choice.as_busy_as_at(shape.length, _CHECKED_LENGTH, target))
    return error(checked, shape), lambda: _seconds(attend, shape)


# The shape at which `mxla doctor` checks the installation.
_SMALL = AttentionShape(
    batch=1, length=256, heads=2, groups=1, key_size=64, value_size=64, dtype="bfloat16", packed=True
)
ATTENTION = choice.Operation("attention", BACKENDS, _measure, small=_SMALL)
# Encoders and cross-attention are not causal, and `cudnn_packed` is only for causal attention.
_ENCODER_BACKENDS = tuple(backend for backend in BACKENDS if backend.name != "cudnn_packed")
ENCODER = choice.Operation("encoder", _ENCODER_BACKENDS, _measure, small=dataclasses.replace(_SMALL, causal=False))


def sample(shape: AttentionShape, *, mixed: bool = False) -> tuple[Array, Array, Array, Array, Mask]:
    """Returns random q, k, v and output gradient, and the mask.

    A packed shape gets documents of 500 to 1,500 tokens or, with `mixed`, of anything from one token to half a row.
    """
    generator = np.random.default_rng(0)
    rows = (shape.batch, shape.length)

    def normal(heads: int, size: int) -> Array:
        return jnp.asarray(generator.standard_normal((*rows, heads, size), np.float32).astype(shape.dtype))

    @jax.jit
    def mask_of(documents_BS: Array | None) -> Mask:
        return make_mask(shape.batch, shape.length, causal=shape.causal, window=shape.window, documents_BS=documents_BS)

    q = normal(shape.heads, shape.key_size)
    k = normal(shape.groups, shape.key_size)
    v = normal(shape.groups, shape.value_size)
    do = normal(shape.heads, shape.value_size)
    documents = None
    if shape.packed:
        count = shape.batch * shape.length
        # One length is drawn for each token, which is always enough. The mixed ones are log-uniform.
        lengths = (shape.length / 2) ** generator.random(count) if mixed else generator.integers(500, 1500, count)
        documents = np.searchsorted(np.ceil(lengths).cumsum(), np.arange(count), "right").reshape(rows)
    return q, k, v, do, mask_of(documents)


def with_gradients(attend: Attend, q: Array, k: Array, v: Array, do: Array, mask: Mask) -> tuple[Array, ...]:
    """Returns the output of `attend`, then the gradients of q, k and v for the output gradient `do`."""
    out, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, mask), q, k, v)
    return out, *pullback(do.astype(out.dtype))


def error(attend: Attend, shape: AttentionShape) -> float:
    """Returns the largest relative error of the output and the gradients, on the last row's last key/value head."""
    length = min(shape.length, _CHECKED_LENGTH)
    # A window that is as long as the checked sequence, or as its documents, would hide no key and so go unchecked.
    window = shape.window and min(shape.window, max(length // 8, 1))
    shape = dataclasses.replace(shape, length=length, window=window)
    *arrays, mask = sample(shape, mixed=True)

    def last_group(x: Array) -> Array:
        """Takes from [batch, sequence, heads, size] the last row, and the heads that use the last key/value head."""
        return x[-1:, :, -(x.shape[2] // shape.groups) :].astype(jnp.float32)

    def exact(q: Array, k: Array, v: Array, mask: Mask) -> Array:
        # This is the default scale of `backends.attention`, which `attend` is left to use.
        out, _ = reference.attention(q, k, v, mask, scale=shape.key_size**-0.5, **checked_options(shape, q.shape[2]))
        return out

    @jax.jit(compiler_options=choice.REFERENCE_OPTIONS)
    def compare(results: tuple[Array, ...], arrays: list[Array], mask: Mask) -> Array:
        q, k, v, do = map(last_group, arrays)
        expected = with_gradients(exact, q, k, v, do, jax.tree.map(lambda x: x[-1:], mask))
        return choice.worst_error(map(last_group, results), expected)

    results = choice.compile_and_run(_compiled(attend), *arrays, mask)  # A kernel that hangs ends the process.
    return float(compare(results, arrays, mask))


@functools.lru_cache(maxsize=1)
def _compiled(attend: Attend) -> Callable[..., tuple[Array, ...]]:
    """Jits both passes of `attend` once, so that the check and the timing share the function."""
    return jax.jit(functools.partial(with_gradients, attend))


def _seconds(attend: Attend, shape: AttentionShape) -> float:
    return choice.median_seconds(_compiled(attend), *sample(shape))
