"""Muon's orthogonalization of an update (Jordan et al., 2024), on any layout, and the choice of its weights.

By default the result is scaled to the size of AdamW's update (Liu et al., 2025). In the shapes, N counts matrices,
R their rows and C their columns. A weight's rows are its inputs.

`check_vma=False` turns off `shard_map`'s check of which values differ between devices, since the collectives are
written by hand.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from mxla.config.training import MuonCoefficients, MuonConfig
from mxla.errors import InputError
from mxla.runtime.param_specs import ParamSpec

type _Polynomial = tuple[float, float, float]  # The factors of s, s^3 and s^5, for a singular value s.

_JORDANS: _Polynomial = 3.4445, -4.7750, 2.0315
# Each iteration's polynomial, under the names and with the rounding of NVIDIA's Emerging Optimizers.
_POLYNOMIALS: dict[MuonCoefficients, list[_Polynomial]] = {
    "simple": [_JORDANS],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ],
    "cans": [
        (8.4703, -25.1081, 18.6293),
        (4.1828, -3.1087, 0.5806),
        (3.9619, -2.9541, 0.5630),
        (3.2866, -2.4647, 0.5074),
        (2.2737, -1.6447, 0.4162),
    ],
    "aol": [(4.0098, -7.0585, 2.4635), (3.4585, -5.5479, 2.5959), (2.7573, -3.2939, 1.4254), (2.7215, -3.0494, 1.3169)],
    "deepseekv4": [*[_JORDANS] * 8, (2.0, -1.5, 0.5)],
}
_CYCLING = "quintic", "aol"  # With more iterations than polynomials these start over. The others repeat their last.


def muon_keys(param_specs: Mapping[str, ParamSpec], config: MuonConfig) -> set[str]:
    """Returns the keys of the weights that Muon updates. Refuses an entry of `exclude` that names none."""
    matrices = {key: max(spec.names) for key, spec in param_specs.items() if spec.role == "matrix"}
    keys = set(matrices)
    for ending in config.exclude:
        excluded = {key for key, name in matrices.items() if name.endswith(f".{ending}")}
        if not excluded or any(part.isdecimal() for part in ending.split(".")):
            example = max(matrices.values()).split(".", 2)[-1]
            raise InputError(f"optimizer.muon.exclude: {ending} names no matrix of all layers, as {example} does.")
        keys -= excluded
    return keys


def _newton_schulz(x_NRC: Array, config: MuonConfig) -> Array:
    """Brings each matrix's singular values near 1."""
    if x_NRC.shape[1] > x_NRC.shape[2]:
        return _newton_schulz(x_NRC.mT, config).mT
    polynomials = jnp.array(_POLYNOMIALS[config.coefficients])
    past_the_end = "wrap" if config.coefficients in _CYCLING else "clip"

    def iterate(index: Array, x_NRC: Array) -> Array:
        a, b, c = polynomials.take(index, axis=0, mode=past_the_end)
        gram_NRR = x_NRC @ x_NRC.mT
        # The factors are not rounded to bfloat16, since the polynomial's large terms nearly cancel.
        factor_NRR = (b * gram_NRR + c * (gram_NRR @ gram_NRR)).astype(x_NRC.dtype)
        return (a * x_NRC + factor_NRR @ x_NRC).astype(x_NRC.dtype)

    norm_N11 = jnp.linalg.vector_norm(x_NRC.astype(jnp.float32), axis=(1, 2), keepdims=True)
    x_NRC = (x_NRC / jnp.maximum(norm_N11, 1e-15)).astype(x_NRC.dtype)
    return lax.fori_loop(0, config.iterations, iterate, x_NRC)


def _update(x_NRC: Array, config: MuonConfig) -> Array:
    """Orthogonalizes each matrix, and scales it by its shape."""
    _, inputs, outputs = x_NRC.shape
    squared_scales = {
        "spectral": max(inputs, outputs),
        "unit_rms_norm": outputs / inputs,
        "shape_scaling": max(1, outputs / inputs),
    }
    return _newton_schulz(x_NRC, config) * (config.rms * math.sqrt(squared_scales[config.scale]))


def orthogonalize(direction: Array, spec: ParamSpec, config: MuonConfig, dtype: DTypeLike) -> Array:
    """Orthogonalizes a weight's update, matrix by matrix: each layer's, each expert's, and each part of a fused one.

    The devices trade their shards of all matrices for some whole ones by all-to-all, so none repeats another's work.
    A matrix's rows are the weight's first dimension after those of layers and experts, and all others are its columns.
    `direction` and the result are global arrays, sharded like the weight.
    """
    # Below, the axes of layers and experts become one axis of matrices, and a matrix's own dimensions follow it.
    expert_axes = int(spec.expert)
    leading_axes = int(spec.stacked) + expert_axes
    # The mesh axes that shard each dimension of a matrix. `spec.splits` and `spec.fused` number the dimensions of one
    # layer's weight, so they count the axis of experts, but not that of layers.
    splits = {1 + dim - expert_axes: axes for dim, axes in spec.splits.items() if dim >= expert_axes}
    devices = math.prod(spec.layout.mesh_axes[axis] for axes in splits.values() for axis in axes)
    # A fused weight, such as QKV, is several matrices side by side: `fused` has the dimension and their boundaries.
    fused_dim = 1 + spec.fused[0] - expert_axes
    is_split = config.split == "all" or (config.split == "qkv" and max(spec.names).endswith(".qkv.weight"))
    part_boundaries = list(spec.fused[1]) if is_split else []

    @jax.shard_map(in_specs=spec.spec, out_specs=spec.spec, check_vma=False)
    def run(shard: Array) -> Array:
        matrices = shard.astype(dtype).reshape(-1, *shard.shape[leading_axes:])
        count = len(matrices)
        matrices = jnp.pad(matrices, [(0, -count % devices)] + [(0, 0)] * (matrices.ndim - 1))
        for dim, axes in splits.items():
            matrices = lax.all_to_all(matrices, axes, 0, dim, tiled=True)
        parts = [
            _update(part.reshape(*part.shape[:2], -1), config).reshape(part.shape)
            for part in jnp.split(matrices, part_boundaries, axis=fused_dim)
        ]
        matrices = jnp.concatenate(parts, axis=fused_dim)
        for dim, axes in reversed(splits.items()):
            matrices = lax.all_to_all(matrices, axes, dim, 0, tiled=True)
        return matrices[:count].reshape(shard.shape).astype(shard.dtype)

    return run(direction)
