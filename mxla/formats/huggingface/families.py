"""The table of supported Hugging Face architectures (`HF_ARCHITECTURES`), which both import and export read.

An entry maps mxla's weights to the class's tensors (`tensors`, where `{}` is the layer's index) and config.json's
fields to mxla's `model` settings (`fields`, each with transformers' default). `always` holds the settings that the
class fixes. The attention-only decoders are defined here; hybrids.py and masked.py define the others.
"""

import dataclasses

from mxla.formats.huggingface.family import REQUIRED, SIZES, UNGATED_ACTIVATIONS, HfArchitecture
from mxla.formats.huggingface.hybrids import MAMBA2, NEMOTRON_H
from mxla.formats.huggingface.masked import BERT, MEGATRON_BERT, T5
from mxla.formats.huggingface.weight_transforms import (
    EachExpert,
    GateAndValue,
    Heads,
    Linear,
    QueryKeyValue,
    Same,
    SideBySide,
)

_GATED_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu"}
_LAYER = "model.layers.{}."
_RMS_NORM_FIELDS = SIZES | {"rms_norm_eps": ("norm_epsilon", 1e-6)}
_BIAS_FIELDS = {"attention_bias": ("bias", False), "mlp_bias": ("mlp_bias", False)}

_LLAMA = HfArchitecture(
    "LlamaForCausalLM",
    trunk="model.",
    tensors={
        "embedding.tokens": Same("model.embed_tokens"),
        "layers.{}.attention.norm": Same(_LAYER + "input_layernorm"),
        "layers.{}.attention.qkv": QueryKeyValue(*(f"{_LAYER}self_attn.{part}_proj" for part in "qkv")),
        "layers.{}.attention.q_norm": Same(_LAYER + "self_attn.q_norm"),
        "layers.{}.attention.k_norm": Same(_LAYER + "self_attn.k_norm"),
        "layers.{}.attention.out": Linear(_LAYER + "self_attn.o_proj"),
        "layers.{}.mlp.norm": Same(_LAYER + "post_attention_layernorm"),
        "layers.{}.mlp.up": GateAndValue(_LAYER + "mlp.gate_proj", _LAYER + "mlp.up_proj"),
        "layers.{}.mlp.down": Linear(_LAYER + "mlp.down_proj"),
        "head.norm": Same("model.norm"),
        "head.tokens": Same("lm_head"),
    },
    fields=_RMS_NORM_FIELDS | _BIAS_FIELDS,
    always={},
    activation="hidden_act",
    activations=_GATED_ACTIVATIONS,
    context=("max_position_embeddings", 2048),
)


def _moe_tensors(block: str, gate: str, value: str, down: str, shared: str = "") -> dict[str, Same]:
    """Returns Llama's table of tensors plus those of an MoE block, from transformers' names for its modules."""
    block = f"{_LAYER}{block}."
    expert = f"{block}experts.*."
    return dict(_LLAMA.tensors) | {
        "layers.{}.moe.norm": Same(_LAYER + "post_attention_layernorm"),
        "layers.{}.moe.router": Linear(block + "gate.weight"),
        "layers.{}.moe.router_bias": Same(block + "gate.e_score_correction_bias"),
        "layers.{}.moe.experts.up": EachExpert(GateAndValue(f"{expert}{gate}.weight", f"{expert}{value}.weight")),
        "layers.{}.moe.experts.down": EachExpert(Linear(f"{expert}{down}.weight")),
        "layers.{}.moe.shared.up": GateAndValue(f"{block}{shared}.{gate}", f"{block}{shared}.{value}"),
        "layers.{}.moe.shared.down": Linear(f"{block}{shared}.{down}"),
        "layers.{}.moe.shared_gate": Linear(block + "shared_expert_gate"),
    }


_PROJECTIONS = "gate_proj", "up_proj", "down_proj"
_QWEN_MOE_FIELDS = _RMS_NORM_FIELDS | {
    "num_experts": ("moe.experts", REQUIRED),
    "num_experts_per_tok": ("moe.top_k", REQUIRED),
    "moe_intermediate_size": ("moe.width", REQUIRED),
    "norm_topk_prob": ("moe.normalize", False),
}
_MOE_FAMILIES = {
    "mixtral": dataclasses.replace(
        _LLAMA,
        architecture="MixtralForCausalLM",
        tensors=_moe_tensors("block_sparse_moe", "w1", "w3", "w2"),
        fields=SIZES
        | {
            "rms_norm_eps": ("norm_epsilon", 1e-5),
            "num_key_value_heads": ("kv_heads", 8),
            "intermediate_size": ("moe.width", REQUIRED),
            "num_local_experts": ("moe.experts", REQUIRED),
            "num_experts_per_tok": ("moe.top_k", 2),
        },
        always={"moe.normalize": True},
        defaults={"rope_theta": 1e6, "sliding_window": None},
        context=("max_position_embeddings", 131072),
        windows="always",
        routed="all",
    ),
    "qwen3_moe": dataclasses.replace(
        _LLAMA,
        architecture="Qwen3MoeForCausalLM",
        tensors=_moe_tensors("mlp", *_PROJECTIONS),
        fields=_QWEN_MOE_FIELDS | {"num_key_value_heads": ("kv_heads", 4), "attention_bias": ("bias", False)},
        always={"qk_norm": True, "mlp_bias": False},
        context=("max_position_embeddings", 32768),
        windows="flagged",
        routed="stepped",
    ),
    "qwen2_moe": dataclasses.replace(
        _LLAMA,
        architecture="Qwen2MoeForCausalLM",
        tensors=_moe_tensors("mlp", *_PROJECTIONS, "shared_expert"),
        fields=_QWEN_MOE_FIELDS
        | {
            "num_key_value_heads": ("kv_heads", 16),
            "qkv_bias": ("qkv_bias", True),
            "shared_expert_intermediate_size": ("moe.shared_width", 5632),
        },
        always={"moe.shared_gate": True},
        defaults={"use_sliding_window": False},
        context=("max_position_embeddings", 32768),
        routed="stepped",
    ),
    "deepseek_v3": dataclasses.replace(
        _LLAMA,
        architecture="DeepseekV3ForCausalLM",
        tensors=_moe_tensors("mlp", *_PROJECTIONS, "shared_experts")
        | {
            "layers.{}.attention.q": Heads(_LAYER + "self_attn.q_proj"),
            "layers.{}.attention.q_down": Linear(_LAYER + "self_attn.q_a_proj"),
            "layers.{}.attention.q_norm": Same(_LAYER + "self_attn.q_a_layernorm"),
            "layers.{}.attention.q_up": Heads(_LAYER + "self_attn.q_b_proj"),
            "layers.{}.attention.kv_down": Linear(_LAYER + "self_attn.kv_a_proj_with_mqa"),
            "layers.{}.attention.kv_norm": Same(_LAYER + "self_attn.kv_a_layernorm"),
            "layers.{}.attention.kv_up": Heads(_LAYER + "self_attn.kv_b_proj"),
            "layers.{}.input.token_norm": Same(_LAYER + "enorm"),
            "layers.{}.input.hidden_norm": Same(_LAYER + "hnorm"),
            "layers.{}.input.join": Linear(_LAYER + "eh_proj"),
            "layers.{}.head.norm": Same(_LAYER + "shared_head.norm"),
        },
        fields={field: meaning for field, meaning in _RMS_NORM_FIELDS.items() if field != "head_dim"}
        | {
            "qk_nope_head_dim": ("head_size", 128),
            "qk_rope_head_dim": ("latent.rotary_size", 64),
            "v_head_dim": ("latent.value_size", 128),
            "kv_lora_rank": ("latent.kv_rank", 512),
            "q_lora_rank": ("latent.q_rank", 1536),
            "rope_interleave": ("rotary.interleaved", True),
            "n_routed_experts": ("moe.experts", REQUIRED),
            "num_experts_per_tok": ("moe.top_k", REQUIRED),
            "moe_intermediate_size": ("moe.width", REQUIRED),
            "norm_topk_prob": ("moe.normalize", True),
            "routed_scaling_factor": ("moe.scale", 2.5),
            "n_group": ("moe.groups", 8),
            "topk_group": ("moe.top_groups", 4),
            "num_nextn_predict_layers": ("mtp_layers", 0),
        },
        # transformers gives the latents' norms this epsilon, whatever rms_norm_eps is.
        always={"qk_norm": True, "latent.norm_epsilon": 1e-6, "moe.score": "sigmoid", "moe.bias": True},
        defaults={"first_k_dense_replace": 3, "n_shared_experts": 1},
        context=("max_position_embeddings", 4096),
        routed="after_dense",
    ),
}

# By `model_type`. If several architectures fit a model equally well, an export takes the first.
HF_ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": dataclasses.replace(
        _LLAMA,
        architecture="MistralForCausalLM",
        fields=_RMS_NORM_FIELDS | {"num_key_value_heads": ("kv_heads", 8)},
        context=("max_position_embeddings", 131072),
        windows="always",
    ),
    "qwen2": dataclasses.replace(
        _LLAMA,
        architecture="Qwen2ForCausalLM",
        fields=_RMS_NORM_FIELDS | {"num_key_value_heads": ("kv_heads", 32)},
        always={"qkv_bias": True},
        context=("max_position_embeddings", 32768),
        windows="switched",
    ),
    "qwen3": dataclasses.replace(
        _LLAMA,
        architecture="Qwen3ForCausalLM",
        fields=_RMS_NORM_FIELDS
        | {"num_key_value_heads": ("kv_heads", 32), "head_dim": ("head_size", 128), "attention_bias": ("bias", False)},
        always={"qk_norm": True, "mlp_bias": False},
        context=("max_position_embeddings", 32768),
        windows="switched",
    ),
    "nemotron": dataclasses.replace(
        _LLAMA,
        architecture="NemotronForCausalLM",
        tensors={**_LLAMA.tensors, "layers.{}.mlp.up": Linear(_LAYER + "mlp.up_proj")},
        fields=SIZES
        | _BIAS_FIELDS
        | {"norm_eps": ("norm_epsilon", 1e-5), "partial_rotary_factor": ("rotary.fraction", 0.5)},
        always={"norm": "layer", "zero_centered_norm": True},
        activations={"relu2": "squared_relu"} | UNGATED_ACTIVATIONS,
        context=("max_position_embeddings", 4096),
    ),
    "gpt2": HfArchitecture(
        "GPT2LMHeadModel",
        trunk="transformer.",
        tensors={
            "embedding.tokens": Same("transformer.wte"),
            "embedding.positions": Same("transformer.wpe.weight"),
            "layers.{}.attention.norm": Same("transformer.h.{}.ln_1"),
            "layers.{}.attention.qkv": SideBySide("transformer.h.{}.attn.c_attn"),
            "layers.{}.attention.out": Same("transformer.h.{}.attn.c_proj"),
            "layers.{}.mlp.norm": Same("transformer.h.{}.ln_2"),
            "layers.{}.mlp.up": Same("transformer.h.{}.mlp.c_fc"),
            "layers.{}.mlp.down": Same("transformer.h.{}.mlp.c_proj"),
            "head.norm": Same("transformer.ln_f"),
            "head.tokens": Same("lm_head"),
        },
        fields={
            "vocab_size": ("vocab_size", REQUIRED),
            "n_layer": ("layers", REQUIRED),
            "n_embd": ("width", REQUIRED),
            "n_inner": ("mlp_width", None),
            "n_head": ("heads", REQUIRED),
            "n_positions": ("max_positions", 1024),
            "layer_norm_epsilon": ("norm_epsilon", 1e-5),
            "tie_word_embeddings": ("tied_head", True),
        },
        always={"norm": "layer", "bias": True, "positions": "learned"},
        activation="activation_function",
        activations=UNGATED_ACTIVATIONS,
        context=("n_positions", 1024),
        dropouts={"embd_pdrop": "dropout", "resid_pdrop": "dropout", "attn_pdrop": "attention_dropout"},
    ),
    **_MOE_FAMILIES,
    "mamba2": MAMBA2,
    "nemotron_h": NEMOTRON_H,
    "bert": BERT,
    "megatron-bert": MEGATRON_BERT,
    "t5": T5,
}
