"""The table of supported Hugging Face architectures (`HF_ARCHITECTURES`), which both import and export read.

An entry maps mxla's weights to the class's tensors (`tensors`, where `{}` is the layer's index) and config.json's
fields to mxla's `model` settings (`fields`, each with transformers' default). `fixed_settings` holds those that the
class has no field for. The attention-only decoders are defined here; hybrids.py and masked.py define the others.

A key of `tensors` usually names a module, and `.weight` or `.bias` is then appended on both sides. If it names a bare
parameter, such as `moe.router`, nothing is appended, so the tensor's name is written in full. An entry may list weights
that a given model lacks, such as `q_norm` for Llama.

Each value in `tensors` is a transform of weight_transforms.py. mxla keeps a matrix as [inputs, outputs], so an
`nn.Linear` is `Transposed`, while norms, embeddings, the LM head and GPT-2's `Conv1D` are the `Same`. `Heads` also
splits the outputs by head. `QueryKeyValue` fuses three projections in Megatron's order, and `SideBySide` reorders
GPT-2's fused one. `GateAndValue` fuses a gated MLP's gate and up projections, and `EachExpert` stacks the experts.

An entry's other fields are:

- `base_prefix`: the prefix of all tensors but the LM head, which a file that was saved from the base class lacks.
- `activations`: mxla's name for each value of the field `activation_field`. The first is the default.
- `defaults`: transformers' defaults for fields that are not in `fields`.
- `dropouts`: mxla's setting for each dropout field.
- `windows`: when sliding-window attention applies. The default is "never". "flagged" is in all layers if
  `use_sliding_window` is set, and "switched" is then only in those that `layer_types` or `max_window_layers` names.
- `moe_layers`: which layers have experts. The default is "none". "stepped" is every `decoder_sparse_step`-th, and
  "after_dense" is all but the first `first_k_dense_replace`.
"""

import dataclasses

from mxla.formats.huggingface.architecture import (
    REQUIRED,
    SIZE_FIELDS,
    UNGATED_ACTIVATIONS,
    HfArchitecture,
    LengthField,
)
from mxla.formats.huggingface.hybrids import MAMBA2, NEMOTRON_H
from mxla.formats.huggingface.masked import BERT, MEGATRON_BERT, T5
from mxla.formats.huggingface.weight_transforms import (
    EachExpert,
    GateAndValue,
    Heads,
    QueryKeyValue,
    Same,
    SideBySide,
    Transform,
    Transposed,
)

_GATED_ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu"}
_LAYER = "model.layers.{}."
_RMS_NORM_FIELDS = SIZE_FIELDS | {"rms_norm_eps": ("norm_epsilon", 1e-6)}
_BIAS_FIELDS = {"attention_bias": ("bias", False), "mlp_bias": ("mlp_bias", False)}

_LLAMA = HfArchitecture(
    "LlamaForCausalLM",
    base_prefix="model.",
    tensors={
        "embedding.tokens": Same("model.embed_tokens"),
        "layers.{}.attention.norm": Same(_LAYER + "input_layernorm"),
        "layers.{}.attention.qkv": QueryKeyValue(*(f"{_LAYER}self_attn.{part}_proj" for part in "qkv")),
        "layers.{}.attention.q_norm": Same(_LAYER + "self_attn.q_norm"),
        "layers.{}.attention.k_norm": Same(_LAYER + "self_attn.k_norm"),
        "layers.{}.attention.out": Transposed(_LAYER + "self_attn.o_proj"),
        "layers.{}.mlp.norm": Same(_LAYER + "post_attention_layernorm"),
        "layers.{}.mlp.up": GateAndValue(_LAYER + "mlp.gate_proj", _LAYER + "mlp.up_proj"),
        "layers.{}.mlp.down": Transposed(_LAYER + "mlp.down_proj"),
        "head.norm": Same("model.norm"),
        "head.tokens": Same("lm_head"),
    },
    fields=_RMS_NORM_FIELDS | _BIAS_FIELDS,
    fixed_settings={},
    activation_field="hidden_act",
    activations=_GATED_ACTIVATIONS,
    max_length_field=LengthField("max_position_embeddings", default=2048),
)


def _moe_tensors(block: str, gate: str, value: str, down: str, shared: str = "") -> dict[str, Transform]:
    """Returns Llama's table of tensors plus those of an MoE block, from transformers' names for its modules.

    `gate`, `value` and `down` name an expert's three projections, and `shared` the shared expert, if there is one.
    """
    block = f"{_LAYER}{block}."
    expert = f"{block}experts.*."  # `*` is the expert's index.
    return dict(_LLAMA.tensors) | {
        "layers.{}.moe.norm": Same(_LAYER + "post_attention_layernorm"),
        "layers.{}.moe.router": Transposed(block + "gate.weight"),
        "layers.{}.moe.router_bias": Same(block + "gate.e_score_correction_bias"),
        "layers.{}.moe.experts.up": EachExpert(GateAndValue(f"{expert}{gate}.weight", f"{expert}{value}.weight")),
        "layers.{}.moe.experts.down": EachExpert(Transposed(f"{expert}{down}.weight")),
        "layers.{}.moe.shared.up": GateAndValue(f"{block}{shared}.{gate}", f"{block}{shared}.{value}"),
        "layers.{}.moe.shared.down": Transposed(f"{block}{shared}.{down}"),
        "layers.{}.moe.shared_gate": Transposed(block + "shared_expert_gate"),
    }


_PROJECTIONS = {"gate": "gate_proj", "value": "up_proj", "down": "down_proj"}
_QWEN_MOE_FIELDS = _RMS_NORM_FIELDS | {
    "num_experts": ("moe.experts", REQUIRED),
    "num_experts_per_tok": ("moe.top_k", REQUIRED),
    "moe_intermediate_size": ("moe.width", REQUIRED),
    "norm_topk_prob": ("moe.normalize", False),
}
_MOE_ARCHITECTURES = {
    "mixtral": dataclasses.replace(
        _LLAMA,
        class_name="MixtralForCausalLM",
        tensors=_moe_tensors("block_sparse_moe", gate="w1", value="w3", down="w2"),
        fields=SIZE_FIELDS
        | {
            "rms_norm_eps": ("norm_epsilon", 1e-5),
            "num_key_value_heads": ("kv_heads", 8),
            "intermediate_size": ("moe.width", REQUIRED),
            "num_local_experts": ("moe.experts", REQUIRED),
            "num_experts_per_tok": ("moe.top_k", 2),
        },
        fixed_settings={"moe.normalize": True},
        defaults={"rope_theta": 1e6, "sliding_window": None},
        max_length_field=LengthField("max_position_embeddings", default=131072),
        windows="always",
        moe_layers="all",
    ),
    "qwen3_moe": dataclasses.replace(
        _LLAMA,
        class_name="Qwen3MoeForCausalLM",
        tensors=_moe_tensors("mlp", **_PROJECTIONS),
        fields=_QWEN_MOE_FIELDS | {"num_key_value_heads": ("kv_heads", 4), "attention_bias": ("bias", False)},
        fixed_settings={"qk_norm": True, "mlp_bias": False},
        max_length_field=LengthField("max_position_embeddings", default=32768),
        windows="flagged",
        moe_layers="stepped",
    ),
    "qwen2_moe": dataclasses.replace(
        _LLAMA,
        class_name="Qwen2MoeForCausalLM",
        tensors=_moe_tensors("mlp", **_PROJECTIONS, shared="shared_expert"),
        fields=_QWEN_MOE_FIELDS
        | {
            "num_key_value_heads": ("kv_heads", 16),
            "qkv_bias": ("qkv_bias", True),
            "shared_expert_intermediate_size": ("moe.shared_width", 5632),
        },
        fixed_settings={"moe.shared_gate": True},
        defaults={"use_sliding_window": False},
        max_length_field=LengthField("max_position_embeddings", default=32768),
        moe_layers="stepped",
    ),
    "deepseek_v3": dataclasses.replace(
        _LLAMA,
        class_name="DeepseekV3ForCausalLM",
        tensors=_moe_tensors("mlp", **_PROJECTIONS, shared="shared_experts")
        | {
            "layers.{}.attention.q": Heads(_LAYER + "self_attn.q_proj"),
            "layers.{}.attention.q_down": Transposed(_LAYER + "self_attn.q_a_proj"),
            "layers.{}.attention.q_norm": Same(_LAYER + "self_attn.q_a_layernorm"),
            "layers.{}.attention.q_up": Heads(_LAYER + "self_attn.q_b_proj"),
            "layers.{}.attention.kv_down": Transposed(_LAYER + "self_attn.kv_a_proj_with_mqa"),
            "layers.{}.attention.kv_norm": Same(_LAYER + "self_attn.kv_a_layernorm"),
            "layers.{}.attention.kv_up": Heads(_LAYER + "self_attn.kv_b_proj"),
            # These four belong to multi-token prediction layers, which transformers numbers after the ordinary ones.
            "layers.{}.input.token_norm": Same(_LAYER + "enorm"),
            "layers.{}.input.hidden_norm": Same(_LAYER + "hnorm"),
            "layers.{}.input.join": Transposed(_LAYER + "eh_proj"),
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
        fixed_settings={"qk_norm": True, "latent.norm_epsilon": 1e-6, "moe.score": "sigmoid", "moe.bias": True},
        defaults={"first_k_dense_replace": 3, "n_shared_experts": 1},
        max_length_field=LengthField("max_position_embeddings", default=4096),
        moe_layers="after_dense",
    ),
}

# By `model_type`. If several architectures fit a model equally well, an export takes the first.
HF_ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": dataclasses.replace(
        _LLAMA,
        class_name="MistralForCausalLM",
        fields=_RMS_NORM_FIELDS | {"num_key_value_heads": ("kv_heads", 8)},
        max_length_field=LengthField("max_position_embeddings", default=131072),
        windows="always",
    ),
    "qwen2": dataclasses.replace(
        _LLAMA,
        class_name="Qwen2ForCausalLM",
        fields=_RMS_NORM_FIELDS | {"num_key_value_heads": ("kv_heads", 32)},
        fixed_settings={"qkv_bias": True},
        max_length_field=LengthField("max_position_embeddings", default=32768),
        windows="switched",
    ),
    "qwen3": dataclasses.replace(
        _LLAMA,
        class_name="Qwen3ForCausalLM",
        fields=_RMS_NORM_FIELDS
        | {"num_key_value_heads": ("kv_heads", 32), "head_dim": ("head_size", 128), "attention_bias": ("bias", False)},
        fixed_settings={"qk_norm": True, "mlp_bias": False},
        max_length_field=LengthField("max_position_embeddings", default=32768),
        windows="switched",
    ),
    "nemotron": dataclasses.replace(
        _LLAMA,
        class_name="NemotronForCausalLM",
        tensors={**_LLAMA.tensors, "layers.{}.mlp.up": Transposed(_LAYER + "mlp.up_proj")},
        fields=SIZE_FIELDS
        | _BIAS_FIELDS
        | {"norm_eps": ("norm_epsilon", 1e-5), "partial_rotary_factor": ("rotary.fraction", 0.5)},
        fixed_settings={"norm": "layer", "zero_centered_norm": True},
        activations={"relu2": "squared_relu"} | UNGATED_ACTIVATIONS,
        max_length_field=LengthField("max_position_embeddings", default=4096),
    ),
    "gpt2": HfArchitecture(
        "GPT2LMHeadModel",
        base_prefix="transformer.",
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
        fixed_settings={"norm": "layer", "bias": True, "positions": "learned"},
        activation_field="activation_function",
        activations=UNGATED_ACTIVATIONS,
        max_length_field=LengthField("n_positions", default=1024),
        dropouts={"embd_pdrop": "dropout", "resid_pdrop": "dropout", "attn_pdrop": "attention_dropout"},
    ),
    **_MOE_ARCHITECTURES,
    "mamba2": MAMBA2,
    "nemotron_h": NEMOTRON_H,
    "bert": BERT,
    "megatron-bert": MEGATRON_BERT,
    "t5": T5,
}
