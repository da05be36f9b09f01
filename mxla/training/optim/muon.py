"""Muon's orthogonal updates (Jordan et al., 2024), at AdamW's size (Liu et al., 2025)."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from mxla.config.training import MuonConfig
from mxla.runtime.param_specs import ParamSpec

_QUINTIC = 3.4445, -4.7750, 2.0315


def _newton_schulz(x_NRC: Array, config: MuonConfig) -> Array:
    if x_NRC.shape[1] > x_NRC.shape[2]:
        return _newton_schulz(x_NRC.mT, config).mT
    a, b, c = _QUINTIC

    def iterate(_: Array, x_NRC: Array) -> Array:
        gram_NRR = x_NRC @ x_NRC.mT
        return a * x_NRC + (b * gram_NRR + c * (gram_NRR @ gram_NRR)) @ x_NRC

    norm_N11 = jnp.linalg.vector_norm(x_NRC.astype(jnp.float32), axis=(1, 2), keepdims=True)
    x_NRC = lax.fori_loop(0, config.iterations, iterate, (x_NRC / jnp.maximum(norm_N11, 1e-15)).astype(x_NRC.dtype))
    return x_NRC * (config.rms * math.sqrt(x_NRC.shape[2]))


def orthogonal(step: Array, slot: ParamSpec, config: MuonConfig, dtype: DTypeLike) -> Array:
    """Each matrix on its own: a layer's, an expert's, and each of those that one weight fuses.

    The devices trade their shards of all matrices for whole ones, so none repeats another's work.
    """
    splits = {1 + dim - slot.expert: axes for dim, axes in slot.splits.items() if dim >= slot.expert}
    devices = math.prod(slot.layout.mesh_axes[axis] for axes in splits.values() for axis in axes)
    fused, edges = 1 + slot.fused[0] - slot.expert, list(slot.fused[1])

    @jax.shard_map(in_specs=slot.spec, out_specs=slot.spec, check_vma=False)
    def run(shard: Array) -> Array:
        x = shard.astype(dtype).reshape(-1, *shard.shape[slot.stacked + slot.expert :])
        count = len(x)
        x = jnp.pad(x, [(0, -count % devices)] + [(0, 0)] * (x.ndim - 1))
        for dim, axes in splits.items():
            x = lax.all_to_all(x, axes, 0, dim, tiled=True)
        parts = [
            _newton_schulz(part.reshape(*part.shape[:2], -1), config).reshape(part.shape)
            for part in jnp.split(x, edges, axis=fused)
        ]
        x = jnp.concatenate(parts, axis=fused)
        for dim, axes in reversed(splits.items()):
            x = lax.all_to_all(x, axes, dim, 0, tiled=True)
        return x[:count].reshape(shard.shape).astype(shard.dtype)

    return run(step)
