"""Turns a dense model's MLPs into experts (Komatsuzaki et al., 2022; He et al., 2024)."""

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
    """The same function, if a token's weights sum to 1.

    An MLP is cut into as many shards as its width has experts' widths, and copied. A copy's shards start with one
    router column, so a token chooses whole copies. A shared expert starts with no output.
    """
    assert model.moe is not None
    moe, (shards, rest) = model.moe, divmod(dense.hidden, model.expert_width)
    limited = moe.top_groups < moe.groups  # Then no copy may lie in two groups.
    most = math.gcd(dense.hidden, moe.experts // moe.groups if limited else moe.experts, moe.top_k)
    if rest or most % shards:
        widths = [dense.hidden // n for n in range(1, most + 1) if most % n == 0]
        raise InputError(
            f"An MLP of {dense.hidden} cannot be upcycled into model.moe.width={model.expert_width}: its shards must "
            f"divide model.moe.experts={moe.experts}{', those of a group' * limited} and top_k={moe.top_k}. "
            f"Use a width out of {widths}."
        )
    _log.info("upcycling each MLP into %d copies of %d experts", moe.experts // shards, shards)
    if not moe.normalizes or moe.scale != 1:
        _log.warning("a token's routing weights do not sum to 1, so the model does not start at its parent's loss")

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        layer, _, part = name.partition(".moe.")
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])

        def parent(weight: str) -> np.ndarray:
            return weights[f"{layer}.mlp.{weight}"].read()

        if part.startswith("norm."):
            return parent(part)
        if part == "router":
            return model.init_std * generator.standard_normal((shape[0], shape[1] // shards)).repeat(shards, axis=1)
        if part in ("experts.up", "experts.up_bias"):
            copy = np.stack(np.split(parent("up.bias" if "bias" in part else "up.weight"), shards, axis=-1))
        elif part == "experts.down":
            copy = shards * np.stack(np.split(parent("down.weight").astype(np.float32), shards))
        elif part == "experts.down_bias":
            copy = np.stack([parent("down.bias")] * shards)
        else:
            return (
                model.init_std * generator.standard_normal(shape) * (part in ("shared.up.weight", "shared_gate.weight"))
            )
        return np.concatenate([copy] * (moe.experts // shards)).reshape(shape)

    new = {name: shape for name, shape in weight_shapes(model).items() if ".moe." in name}
    replaced = tuple({name.partition(".moe.")[0] + ".mlp." for name in new})
    kept = {name: weight for name, weight in weights.items() if not name.startswith(replaced)}
    return kept | {name: Weight(shape, functools.partial(read, name, shape)) for name, shape in new.items()}
