"""Adds up the blocks' FLOPs for a whole model.

Counts follow Megatron's convention: they cover the forward and the backward pass, causal attention is halved, and
recomputation is left out. They are per token of the decoder, in sequences of `length` tokens.

A *block* is one part of the model, such as attention, an MLP or the LM head. Its *spec* describes it without building
it, and counts its own FLOPs. The logged throughput, the planner and the split into pipeline stages use these sums.
"""

from typing import TYPE_CHECKING

from mxla.config.blocks.embedding_and_heads import head_spec
from mxla.config.blocks.encoder import encoder_spec, image_specs
from mxla.config.blocks.layers import layer_specs, mtp_specs
from mxla.config.blocks.spec import FLOPS_PER_WEIGHT, BlockSpec
from mxla.config.families import part_of
from mxla.config.model import ModelConfig

if TYPE_CHECKING:  # The planner counts without Flax.
    from mxla.runtime.sharded_model import ShardedModel

_FLOPS_PER_PASS = 2  # For each weight, in one of the three matmuls: forward, input gradient and weight gradient.


def _output_specs(config: ModelConfig) -> list[BlockSpec]:
    """Returns the blocks after the last layer: the LM head, and those of multi-token prediction."""
    return [head_spec(config), *mtp_specs(config)]


def _encoder_tokens_per_token(config: ModelConfig, length: int) -> float:
    """Returns how many tokens the encoder (T5's, RETRO's or a ViT) reads per decoder token, or 0 without one."""
    encoder = encoder_spec(config)
    return encoder.tokens(length) / length if encoder else 0


def matmul_flops(config: ModelConfig) -> int:
    """Counts a decoder's or BERT's FLOPs outside attention's scores and Mamba's scan. Routers are left out."""
    blocks = [spec for layer in layer_specs(config) for spec in layer]
    return sum(spec.matmul_flops() for spec in [*blocks, *_output_specs(config)])


def flops_by_layer(config: ModelConfig, length: int) -> tuple[list[float], float]:
    """Returns the FLOPs of each layer, an encoder's included, in the order in which they run.

    The second result is the FLOPs of all that follows the last layer. A pipeline's stages are balanced by the two.
    Neither includes a ViT's patch embedding or its projector.
    """
    layers = [sum(spec.flops(length) for spec in layer) for layer in layer_specs(config)]
    if encoder := encoder_spec(config):
        encoder_layer = _encoder_tokens_per_token(config, length) * encoder.flops(encoder.seq_len)
        # The encoder runs just before the first layer that cross-attends to it. A ViT runs before all layers.
        position = min(config.cross_attention_layers, default=0)
        layers[position:position] = [encoder_layer] * encoder.num_layers
    return layers, sum(spec.flops(length) for spec in _output_specs(config))


def flops_per_token(config: ModelConfig, length: int) -> float:
    """Counts the FLOPs of training all weights on one token. See `flops_correction` for LoRA and frozen weights."""
    layers, output = flops_by_layer(config, length)
    # `image_specs` are a vision-language model's blocks around the ViT's layers, such as the projector.
    return sum(layers) + output + sum(spec.flops(length) for spec in image_specs(config))


def flops_correction(sharded_model: "ShardedModel", config: ModelConfig, length: int) -> float:
    """Returns the FLOPs per token to add to `flops_per_token`, for what only the built model can tell.

    LoRA adapters and the matrices of a user's custom block add FLOPs. A frozen weight saves the matmul for its
    gradient, so the result may be negative.

    Weights are told apart by their names in checkpoints, as `part_of` tells "encoder" (a ViT too), "projector",
    "cross_attention" and "decoder". Renaming a module, such as `cross` or `kv`, silently changes the count.
    """
    params = sharded_model.param_specs
    encoder_share = _encoder_tokens_per_token(config, length)
    expert_share = config.moe.top_k / config.moe.experts if config.moe else 1
    trained_parts = {part_of(name) for name, param in params.items() if param.trained}
    change = 0.0
    # Only arrays over the vocabulary have `rows`, their unpadded size. So this asks whether the LM head is frozen.
    if any(param.frozen and param.rows for param in params.values()):
        change -= _FLOPS_PER_PASS * config.vocabulary * config.width
    for name, param in params.items():
        in_encoder = part_of(name) in ("encoder", "projector")
        # Cross-attention's KV projection runs on the other stack's tokens: in the decoder, on the encoder's.
        reads_other_stream = ".cross" in name and ".kv." in name
        if param.expert:
            weights_per_token = param.parameters * expert_share
        elif in_encoder != reads_other_stream:  # It runs on the encoder's tokens.
            weights_per_token = param.parameters * encoder_share
        else:
            weights_per_token = param.parameters
        # `any_shape` marks a custom block's weights, whose FLOPs no spec counts.
        if param.role == "adapter" or (param.any_shape and param.role == "matrix"):
            change += FLOPS_PER_WEIGHT * weights_per_token
        if param.frozen and param.role == "matrix":
            # Nothing before a wholly frozen ViT is trained, so it needs no input gradients either.
            has_no_backward_pass = name.startswith("vision.") and "encoder" not in trained_parts
            saved_passes = 2 if has_no_backward_pass else 1
            change -= saved_passes * _FLOPS_PER_PASS * weights_per_token
    return change
