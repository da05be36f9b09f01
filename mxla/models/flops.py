"""FLOP counts in Megatron's convention: causal attention halved, recomputation not counted."""

from typing import TYPE_CHECKING

from mxla.config.families import part_of
from mxla.config.hybrid import OWN
from mxla.config.model import ModelConfig

if TYPE_CHECKING:  # The planner counts without Flax.
    from mxla.runtime.sharded_model import ShardedModel


def _attention_weights(config: ModelConfig) -> int:
    width, heads, latent = config.width, config.heads, config.latent
    if latent is None:
        return 2 * width * config.key_size * (heads + config.groups)
    rank, per_query = latent.q_rank, heads * config.key_size
    queries = rank * (width + per_query + 1) if rank else width * per_query
    keys = latent.kv_rank * (width + heads * (config.nope_dim + config.value_size) + 1) + width * latent.rotary_size
    return queries + keys + heads * config.value_size * width


def _mamba_weights(config: ModelConfig) -> int:
    mamba, heads = config.mamba, config.mamba.head_count(config.width)
    return config.width * (3 * heads * mamba.head_size + 2 * mamba.groups * mamba.state + heads)


def _block_weights(config: ModelConfig) -> dict[str, int]:
    moe, unit = config.moe, (2 + config.gated) * config.width
    active = moe.top_k * config.expert_width + (moe.shared_width or 0) if moe else 0
    weights = {"*": _attention_weights(config), "M": _mamba_weights(config), "-": unit * config.hidden}
    return weights | {"E": unit * active, OWN: 0}  # Only the network knows the weights of a user's block.


def _key_flops(config: ModelConfig) -> int:
    """Of one query and one key."""
    return 6 * config.heads * (config.key_size + config.value_size)


def encoder_sizes(config: ModelConfig, length: int) -> tuple[int, int]:
    """The encoder's tokens for one of the decoder's sequences, and the length of its own sequences."""
    if vision := config.vision:
        return vision.slots * vision.length, vision.length
    if retro := config.retro:
        return 2 * retro.neighbours * length, 2 * retro.chunk
    return (config.encoder.seq_len,) * 2 if config.encoder else (0, 1)


def _cross_flops(config: ModelConfig, queries: float, keys: float, seen: int) -> float:
    """Of so many queries and keys, if a query sees `seen` of those."""
    projections = 12 * config.width * config.key_size * (queries * config.heads + keys * config.groups)
    return projections + queries * seen * _key_flops(config)


def _encoder_flops(config: ModelConfig, length: int) -> tuple[list[float], float, float]:
    """For each of the decoder's tokens: those of each encoder layer, of one cross-attention, and of a ViT's ends."""
    tokens, own_length = encoder_sizes(config, length)
    if not tokens:
        return [], 0, 0
    own, share, retro, vision = config.of_encoder, tokens / length, config.retro, config.vision
    weights = _block_weights(own)
    layer = share * (6 * (weights["*"] + weights["-"]) + _key_flops(own) * own_length)
    if vision:
        projector = vision.tile_tokens * config.width * (vision.joined * vision.width + config.width)
        ends = projector + vision.side**2 * 3 * vision.patch**2 * vision.width
        return [layer] * own.layers, 0, 6 * ends * vision.slots / length
    layer += _cross_flops(config, share, 1, retro.chunk) if retro else 0
    return [layer] * own.layers, _cross_flops(config, 1, share, own_length * (retro.neighbours if retro else 1)), 0


def mixing_flops(config: ModelConfig, length: int) -> dict[str, float]:
    """A window shortens the count of keys; document boundaries, as in Megatron, do not."""
    window, mamba = min(config.window or length, length), config.mamba
    return {
        "*": _key_flops(config) * (length if config.bert else window - window**2 / (2 * length)),
        "M": 21 * mamba.head_count(config.width) * mamba.head_size * mamba.state,
    }


def matmul_flops(config: ModelConfig) -> int:
    """Forward and backward FLOPs of one token, outside attention's scores and Mamba's scan. Routers are not counted."""
    width, layers = config.width, sum(map(_block_weights(config).__getitem__, config.trained_blocks))
    layers += width**2 * bool(config.bert)
    return 6 * (
        layers + (1 + config.mtp_layers) * width * config.vocabulary + config.mtp_layers * width * (3 + 2 * width)
    )


def flops_per_token(config: ModelConfig, length: int) -> float:
    mixing = sum(config.trained_blocks.count(letter) * x for letter, x in mixing_flops(config, length).items())
    encoder, cross, ends = _encoder_flops(config, length)
    return matmul_flops(config) + mixing + sum(encoder) + len(config.crossed_layers) * cross + ends


def flops_by_layer(config: ModelConfig, length: int) -> tuple[list[float], float]:
    """Those of each layer as they run, an encoder's too, and of all that follows the last."""
    weights, mixing = _block_weights(config), mixing_flops(config, length)
    layers = [sum(6 * weights[letter] + mixing.get(letter, 0) for letter in layer) for layer in config.layer_blocks]
    (encoder, cross, ends), crossed = _encoder_flops(config, length), config.crossed_layers
    layers = [flops + cross * (index in crossed) for index, flops in enumerate(layers)]
    layers[min(crossed, default=0) : min(crossed, default=0)] = encoder
    return layers, flops_per_token(config, length) - sum(layers) - ends


def further_flops(network: "ShardedModel", config: ModelConfig, length: int) -> float:
    """What the settings do not tell of one token: adapters and a user's matrices count, and frozen weights less."""
    share, active = (
        encoder_sizes(config, length)[0] / length,
        config.moe.top_k / config.moe.experts if config.moe else 1,
    )
    adapted = {part_of(key) for key, slot in network.slots.items() if slot.trained}
    change = -2.0 * any(x.frozen and x.rows for x in network.slots.values()) * config.vocabulary * config.width
    for key, slot in network.slots.items():
        of_encoder = (part_of(key) in ("encoder", "projector")) != (".cross" in key and ".kv." in key)
        uses = slot.parameters * (active if slot.expert else share if of_encoder else 1)
        if slot.role == "adapter" or (slot.any_shape and slot.role == "matrix"):
            change += 6 * uses
        if slot.frozen and slot.role == "matrix":  # A frozen ViT has no backward pass at all.
            change -= (4 if key.startswith("vision.") and "encoder" not in adapted else 2) * uses
    return change
