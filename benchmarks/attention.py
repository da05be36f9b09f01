"""The Pallas attention kernels against cuDNN."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from benchmarks.measure import Row, median_seconds
from mxla.kernels.attention import choice
from mxla.kernels.attention.backends import AttentionShape, attention
from mxla.kernels.choice import TOLERANCE
from mxla.kernels.target import Target

LLAMA3_8B = AttentionShape(batch=2, length=8192, heads=32, groups=8, key_size=128, value_size=128, dtype="bfloat16")


def _passes(backend: str, problem: AttentionShape, *, deterministic: bool = False) -> list[Callable[[], Any]]:
    """The forward pass, with what it saves, and the backward pass alone."""
    attend = functools.partial(
        attention, backend=backend, target=Target.of(jax.devices()[0], deterministic=deterministic)
    )
    if not (wrong := choice.error(attend, problem)) < TOLERANCE:
        raise AssertionError(f"{backend} attention is wrong by {wrong}")
    q, k, v, do, mask = choice.sample(problem)
    # Outside the jit, vjp hands the inputs on to the backward pass without copying them.
    jitted = jax.jit(attend)
    _, pullback = jax.vjp(lambda *qkv: jitted(*qkv, mask), q, k, v)
    backward = jax.jit(lambda pullback, do: pullback(do))
    return [lambda: jitted(q, k, v, mask), lambda: backward(pullback, do)]


def against_cudnn(**sizes: int) -> Iterator[Row]:
    """A CPU has no cuDNN, and rehearses with XLA in its place."""
    problem = dataclasses.replace(LLAMA3_8B, **sizes)
    packed = dataclasses.replace(problem, packed=True)
    peer, packed_peer = ("xla", "xla") if jax.default_backend() == "cpu" else ("cudnn", "cudnn_packed")
    tflop = 2 * problem.batch * problem.length**2 * problem.heads * problem.key_size / 1e12
    tokens = problem.batch * problem.length

    plain = _passes(peer, problem)
    peer_forward, peer_backward, forward, backward = median_seconds(*plain, *_passes("pallas", problem), calls=20)
    name = f"causal attention, {problem.batch} x {problem.length:,} tokens, heads of {problem.key_size}"
    yield Row(f"{name}, forward", "TFLOP/s", tflop / forward, peer, tflop / peer_forward, 1)
    yield Row(f"{name}, backward", "TFLOP/s", 2.5 * tflop / backward, peer, 2.5 * tflop / peer_backward, 0.95)
    if problem.key_size <= 128:  # Larger heads have only the repeatable kernels.
        theirs, ours = median_seconds(plain[1], _passes("pallas", problem, deterministic=True)[1], calls=20)
        yield Row(f"{name}, deterministic backward", "TFLOP/s", 2.5 * tflop / ours, peer, 2.5 * tflop / theirs)

    name = f"heads of {problem.key_size}, documents of about 1,000, both passes"
    kernels = _passes("pallas", packed)

    def against(rival: str, passes: list[Callable[[], Any]], target: float | None = None) -> Row:
        times = median_seconds(*kernels, *passes, calls=20)
        return Row(name, "tokens/s", tokens / sum(times[:2]), rival, tokens / sum(times[2:]), target)

    yield against(f"{peer}, plain causal", plain, 3)
    for rival in dict.fromkeys((peer, packed_peer)):
        yield against(rival, _passes(rival, packed))
