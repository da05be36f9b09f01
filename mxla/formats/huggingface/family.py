"""What one of transformers' classes is in our terms, and what all of them have in common."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from mxla.config.model import ModelConfig
from mxla.formats.huggingface.weight_transforms import EachExpert, Same

REQUIRED = object()


@dataclasses.dataclass(frozen=True)
class HfArchitecture:
    architecture: str
    trunk: str  # Begins the names of all tensors but the head. A file saved from the base class lacks it.
    tensors: Mapping[str, Same]  # By our module. `{}` is the layer.
    fields: Mapping[str, tuple[str, Any]]  # A field of config.json: our setting, and transformers' default.
    always: Mapping[str, Any]  # Our settings that the class has no field for.
    activation: str  # The field that names it.
    activations: Mapping[str, str]  # Theirs: ours. The first is the default.
    context: tuple[str, int]  # The field with the longest sequence, and its default.
    # `flagged`: if use_sliding_window is set. `switched`: then in the layers that other fields name.
    windows: Literal["never", "always", "flagged", "switched"] = "never"
    routed: Literal["none", "all", "stepped", "after_dense"] = "none"  # Which layers have experts.
    blocks: Literal["pairs", "mamba", "listed"] = "pairs"  # A layer's: attention and an MLP, or as in a hybrid.
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Older names of fields.
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Of fields that are not in `fields`.
    dropouts: Mapping[str, str] = dataclasses.field(default_factory=lambda: {"attention_dropout": "attention_dropout"})
    of: str = "decoder"  # Our family.
    classes: tuple[str, ...] = ()  # Further ones whose files it reads.
    neutral: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Besides `NEUTRAL`, or in its place.

    def spelling(self, name: str) -> str | None:
        """A saved tensor's name as `form` has it, or None if it is of no use."""
        whole = (
            name if name.startswith("lm_head.") else self.trunk + name.removeprefix(self.trunk).removeprefix("model.")
        )
        return None if IGNORED.fullmatch(whole) else whole

    def copies(self, model: ModelConfig) -> dict[str, str]:
        """Tensors that repeat others."""
        (table,), (head,) = (self.form(f"{end}.tokens.weight", model)[1] for end in ("embedding", "head"))
        return {head: table} if model.tied_head else {}

    def settings_from(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Those that are not one field each."""
        return {}

    def fields_for(self, model: ModelConfig) -> dict[str, Any]:
        return {}

    def told_by(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that only the tensors show."""
        return {}

    def fillers(self, model: ModelConfig) -> dict[str, np.ndarray]:
        """Tensors that the class needs, though nothing depends on them."""
        return {}

    def form(self, weight: str, model: ModelConfig) -> tuple[Same, list[str]]:
        """How one of our weights is laid out, and the tensors that hold it. Depths of prediction follow the layers."""
        weight = re.sub(r"^mtp\.(\d+)", lambda found: f"layers.{model.layers + int(found[1])}", weight)
        layers, pattern = re.findall(r"(?<=\.)\d+(?=\.)", weight), re.sub(r"\.\d+\.", ".{}.", weight)
        module, _, leaf = pattern.rpartition(".")
        form, suffix = (self.tensors[pattern], "") if pattern in self.tensors else (self.tensors[module], f".{leaf}")
        experts = range(model.moe.experts if model.moe and isinstance(form, EachExpert) else 1)
        return form, [name.format(*layers).replace("*", str(n)) + suffix for n in experts for name in form.names]


PLAIN = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "relu2": "squared_relu"}
SIZES = {
    "vocab_size": ("vocab_size", REQUIRED),
    "num_hidden_layers": ("layers", REQUIRED),
    "hidden_size": ("width", REQUIRED),
    "intermediate_size": ("mlp_width", REQUIRED),
    "num_attention_heads": ("heads", REQUIRED),
    "num_key_value_heads": ("kv_heads", None),
    "head_dim": ("head_size", None),
    "tie_word_embeddings": ("tied_head", False),
}

# Fields that change the mathematics in these classes, their relatives or a serving engine, with the value that leaves
# it alone. Null does too. A family that supports one of them lists it in its own `fields`.
NEUTRAL: dict[str, Any] = {
    "add_cross_attention": False,
    "alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "logit_scale": 1,
    "logits_scaling": 1,
    "mamba_hidden_act": "silu",
    "moe_latent_size": None,
    "moe_layer_freq": 1,
    "no_rope_layers": None,
    "num_experts": 0,
    "num_local_experts": 0,
    "partial_rotary_factor": 1,
    "pruned_heads": {},
    "quantization": None,
    "quantization_config": None,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rms_norm": True,
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "scoring_func": "sigmoid",
    "tie_word_embeddings": False,
    "topk_method": "noaux_tc",
    "use_bidirectional_attention": False,
    "use_mrope": False,
}
# Each depth of prediction is saved with a copy of these.
COPIES = {"embedding.tokens.weight": "embed_tokens.weight", "head.tokens.weight": "shared_head.head.weight"}
# Those copies, and tables that older versions of transformers saved and that every version computes afresh.
IGNORED = re.compile(rf".*(\.attn\.(masked_)?bias|rotary_emb\.inv_freq|layers\.\d+\.({'|'.join(COPIES.values())}))")
