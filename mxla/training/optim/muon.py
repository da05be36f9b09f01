"""Muon's orthogonalized updates (Jordan et al., 2024), scaled to the size of AdamW's (Liu et al., 2025).

In the shapes here, N counts matrices, R their rows and C their columns.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from mxla.config.training import MuonConfig
from mxla.runtime.param_specs import ParamSpec

_QUINTIC = 3.4445, -4.7750, 2.0315  # The coefficients of the Newton-Schulz iteration.


def _newton_schulz(x_NRC: Array, config: MuonConfig) -> Array:
    """Brings each matrix's singular values near 1, and scales it to entries with an RMS of about `config.rms`."""
    if x_NRC.shape[1] > x_NRC.shape[2]:
        return _newton_schulz(x_NRC.mT, config).mT
    a, b, c = _QUINTIC

    def iterate(_: Array, x_NRC: Array) -> Array:
        gram_NRR = x_NRC @ x_NRC.mT
        return a * x_NRC + (b * gram_NRR + c * (gram_NRR @ gram_NRR)) @ x_NRC

    norm_N11 = jnp.linalg.vector_norm(x_NRC.astype(jnp.float32), axis=(1, 2), keepdims=True)
    x_NRC = (x_NRC / jnp.maximum(norm_N11, 1e-15)).astype(x_NRC.dtype)
    x_NRC = lax.fori_loop(0, config.iterations, iterate, x_NRC)
    return x_NRC * (config.rms * math.sqrt(x_NRC.shape[2]))


def orthogonalize(direction: Array, spec: ParamSpec, config: MuonConfig, dtype: DTypeLike) -> Array:
    """Orthogonalizes a weight's update, matrix by matrix: each layer's, each expert's, and each part of a fused one.

    The devices trade their shards of all matrices for some whole ones by all-to-all, so none repeats another's work.
    """
    # Below, the axes of layers and experts become one axis of matrices, and a matrix's own dimensions follow it.
    expert_axes = int(spec.expert)
    leading_axes = int(spec.stacked) + expert_axes
    splits = {1 + dim - expert_axes: axes for dim, axes in spec.splits.items() if dim >= expert_axes}
    devices = math.prod(spec.layout.mesh_axes[axis] for axes in splits.values() for axis in axes)
    fused_dim = 1 + spec.fused[0] - expert_axes
    part_boundaries = list(spec.fused[1])

    @jax.shard_map(in_specs=spec.spec, out_specs=spec.spec, check_vma=False)
    def run(shard: Array) -> Array:
        matrices = shard.astype(dtype).reshape(-1, *shard.shape[leading_axes:])
        count = len(matrices)
        matrices = jnp.pad(matrices, [(0, -count % devices)] + [(0, 0)] * (matrices.ndim - 1))
        for dim, axes in splits.items():
            matrices = lax.all_to_all(matrices, axes, 0, dim, tiled=True)
        parts = [
            _newton_schulz(part.reshape(*part.shape[:2], -1), config).reshape(part.shape)
            for part in jnp.split(matrices, part_boundaries, axis=fused_dim)
        ]
        matrices = jnp.concatenate(parts, axis=fused_dim)
        for dim, axes in reversed(splits.items()):
            matrices = lax.all_to_all(matrices, axes, dim, 0, tiled=True)
        return matrices[:count].reshape(shard.shape).astype(shard.dtype)

    return run(direction)
