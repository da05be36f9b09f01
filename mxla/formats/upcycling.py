"""Turns a dense model's MLPs into experts (Komatsuzaki et al., 2022; He et al., 2024).

It is the counterpart of Megatron's `--moe-use-upcycling`, and is applied when an MoE run starts from a dense model.

`Weights` maps each weight's name to its shape and a function that reads it. Matrices are stored as [inputs, outputs],
so an MLP's hidden units are the last dimension of `up` and the first of `down`. The experts' weights are stacked along
a new first dimension, and the router has a column for each expert.
"""

import functools
import logging
import math
import zlib

import numpy as np

from mxla.checkpoint.source import Weight, Weights, weight_shapes
from mxla.config.model import ModelConfig
from mxla.errors import InputError

_log = logging.getLogger(__name__)


def upcycled(weights: Weights, dense: ModelConfig, model: ModelConfig, seed: int) -> Weights:
    """Returns the weights of the MoE `model`, made from those of the model `dense`.

    Both compute the same function if a token's routing weights sum to 1. Each MLP is cut into shards of an expert's
    width, and the set of shards is copied to fill all experts. The shards of one copy start with equal router columns,
    so a token chooses whole copies. A shared expert starts with no output. A shard here is a slice of the MLP's hidden
    units, and has nothing to do with devices.

    `seed` draws the new weights, such as the routers. Raises `InputError` unless an MLP divides into whole shards whose
    number divides both `top_k` and the number of experts (of one group, with group-limited routing).
    """
    assert model.moe is not None
    moe = model.moe
    shards, remainder = divmod(dense.ffn_dim, model.expert_width)
    is_group_limited = moe.top_groups < moe.groups  # Then the shards of a copy must all lie in one expert group.
    experts_to_fill = moe.experts // moe.groups if is_group_limited else moe.experts
    max_shards = math.gcd(dense.ffn_dim, experts_to_fill, moe.top_k)
    if remainder or max_shards % shards:
        widths = [dense.ffn_dim // count for count in range(1, max_shards + 1) if max_shards % count == 0]
        per_group = ", those of a group" if is_group_limited else ""
        raise InputError(
            f"An MLP of {dense.ffn_dim} cannot be upcycled into model.moe.width={model.expert_width}: its shards must "
            f"divide model.moe.experts={moe.experts}{per_group} and top_k={moe.top_k}. "
            f"Use a width out of {widths}."
        )
    _log.info("upcycling each MLP into %d copies of %d experts", moe.experts // shards, shards)
    if not moe.normalizes or moe.scale != 1:
        _log.warning("a token's routing weights do not sum to 1, so the model does not start at its parent's loss")

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Computes the MoE weight of this name, such as `layers.3.moe.experts.up`."""
        layer, _, part = name.partition(".moe.")
        # Seeded by the name, so that every process draws the same values, in whatever order it reads the weights.
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])

        def dense_weight(weight: str) -> np.ndarray:
            return weights[f"{layer}.mlp.{weight}"].read()

        if part.startswith("norm."):
            return dense_weight(part)
        if part == "router":
            return model.init_std * generator.standard_normal((shape[0], shape[1] // shards)).repeat(shards, axis=1)
        if part in ("experts.up", "experts.up_bias"):
            copy = np.stack(np.split(dense_weight("up.bias" if "bias" in part else "up.weight"), shards, axis=-1))
        elif part == "experts.down":
            # Each shard gets only its share of the routing weight, so its output is scaled up by as much.
            copy = shards * np.stack(np.split(dense_weight("down.weight").astype(np.float32), shards))
        elif part == "experts.down_bias":
            copy = np.stack([dense_weight("down.bias")] * shards)
        else:  # Any other weight starts as zeros, except for the shared expert's input projections.
            std = model.init_std if part in ("shared.up.weight", "shared_gate.weight") else 0.0
            return std * generator.standard_normal(shape)
        return np.concatenate([copy] * (moe.experts // shards)).reshape(shape)

    moe_shapes = {name: shape for name, shape in weight_shapes(model).items() if ".moe." in name}
    replaced = tuple({name.partition(".moe.")[0] + ".mlp." for name in moe_shapes})
    kept = {name: weight for name, weight in weights.items() if not name.startswith(replaced)}
    return kept | {name: Weight(shape, functools.partial(read, name, shape)) for name, shape in moe_shapes.items()}
