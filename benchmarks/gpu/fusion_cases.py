"""The fusions' Pallas kernels, each on its own, against plain JAX in float32. `kernel_cases.build` calls these."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.gpu.case import Case, normal
from mxla.kernels.fp8 import cast_triton
from mxla.kernels.fp8.scaling import E4M3, by_block
from mxla.kernels.fusions import loss_triton, norm_triton, qk_norm_triton
from mxla.kernels.fusions.norm import NormWeights, plain_norm
from mxla.kernels.fusions.qk_norm import normalise_and_rotate
from mxla.kernels.hopper import Chip
from mxla.kernels.rope import Rotation
from mxla.kernels.target import Target

_EPSILON = 1e-5


def _wide(*arrays: jax.Array) -> list[jax.Array]:
    return [x.astype(jnp.float32) for x in arrays]


def norm(which: str, _: tuple[int, ...], chip: Chip, toy: bool) -> Case:
    """A LayerNorm, whose kernels do all that an RMSNorm's do, of a width that is no power of two."""
    tokens, width = (37, 96) if toy else (2**17, 768)

    @jax.jit
    def draw() -> tuple[tuple, Any]:
        x, dy, d_residual, scale, bias = normal(*[(tokens, width)] * 3, (width,), (width,))
        dy += (x + 1) * scale  # Or the terms for the mean and the variance would be too small to check.
        y, pullback = jax.vjp(lambda x, *rest: plain_norm(x, NormWeights(*rest, _EPSILON)), *_wide(x, scale, bias))
        if which == "forward":
            return (x, *_wide(scale, bias)), y
        dx, *others = pullback(*_wide(dy))
        return (x, *_wide(scale), dy, d_residual), (dx + d_residual, *others)

    if which == "forward":
        return Case(functools.partial(norm_triton.forward, epsilon=_EPSILON, chip=chip), draw, bytes=4 * tokens * width)
    run = functools.partial(norm_triton.gradients, epsilon=_EPSILON, centered=True, chip=chip)
    return Case(run, draw, bytes=8 * tokens * width)


def qk_norm(which: str, _: tuple[int, ...], chip: Chip, toy: bool) -> Case:
    """The real heads are those of Qwen3-30B-A3B."""
    tokens, groups, queries, size = (21, 2, 2, 64) if toy else (16384, 4, 8, 128)
    projection = (tokens, groups, queries + 2, size)

    @jax.jit
    def draw() -> tuple[tuple, Any]:
        results = [(tokens, groups, heads, size) for heads in (queries, 1, 1)]
        qkv, scales, angles, *cotangents = normal(projection, (2, size), (tokens, size // 2), *results)
        scales, angles = _wide(scales, angles)
        tables = Rotation(jnp.cos(angles)[None], jnp.sin(angles)[None])

        def exact(qkv: jax.Array, scales: jax.Array) -> list[jax.Array]:
            norms = NormWeights(scales[0], None, _EPSILON), NormWeights(scales[1], None, _EPSILON)
            heads = normalise_and_rotate(qkv[None], norms, tables, interleaved=False, backend="xla", target=Target())
            return [x.reshape(shape) for x, shape in zip(heads[:3], results, strict=True)]

        operands = qk_norm_triton.Operands(qkv, scales, tables.cos_BSP[0], tables.sin_BSP[0])
        wanted, pullback = jax.vjp(exact, *_wide(qkv), scales)
        return (
            ((operands,), wanted)
            if which == "forward"
            else ((operands, tuple(cotangents)), pullback(_wide(*cotangents)))
        )

    run = functools.partial(getattr(qk_norm_triton, which), epsilon=_EPSILON, chip=chip)
    if which == "forward":
        run = functools.partial(run, gated=False)
    return Case(run, draw, bytes=(4 if which == "forward" else 6) * tokens * groups * (queries + 2) * size)


def loss(_: str, __: tuple[int, ...], chip: Chip, toy: bool) -> Case:
    """The real vocabulary is GPT-2's. The inputs must survive, so XLA first copies the logits, which `bytes` counts."""
    tokens, vocab_size, columns = (5, 257, 264) if toy else (2048, 50257, 50304)

    @jax.jit
    def draw() -> tuple[tuple, Any]:
        logits, weights = normal((tokens, columns), (tokens,))
        logits *= 4  # So that the softmax weighs as much in the gradient as the label.
        labels = jax.random.randint(jax.random.key(1), (tokens,), 0, vocab_size)
        wide, weights = _wide(logits, weights)

        def losses_of(wide: jax.Array) -> jax.Array:
            return -jax.nn.log_softmax(wide[:, :vocab_size])[jnp.arange(tokens), labels]

        losses, pullback = jax.vjp(losses_of, wide)
        return (logits, labels, wide[jnp.arange(tokens), labels], weights), (losses, *pullback(weights))

    run = functools.partial(loss_triton.cross_entropy, vocab_size=vocab_size, chip=chip)
    return Case(run, draw, bytes=8 * tokens * columns)


def cast(_: str, __: tuple[int, ...], chip: Chip, toy: bool) -> Case:
    """The FP8 cast of an activation by blocks, in both forms."""
    tokens, width = (128, 256) if toy else (16384, 8192)

    @jax.jit
    def draw() -> tuple[tuple, Any]:
        x, rows, columns = normal((tokens, width), (tokens, 1), (1, width))
        x *= rows * columns  # So that the scales differ.
        return (x,), [_wide(*by_block(form, E4M3)) for form in (x, x.T)]

    def run(x: jax.Array) -> Any:
        return cast_triton.operand(x, None, None, dtype=E4M3, square=False, chip=chip)[:2]

    return Case(run, draw, bytes=4 * tokens * width)
