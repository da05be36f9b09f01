"""The `model` section: the network's architecture and initialisation, and the sizes that follow from them.

It corresponds to the architecture fields of Megatron's `TransformerConfig`. A *block* is one residual sublayer:
attention, an MLP, an MoE or Mamba. A model's *family* is a plain decoder, unless one of the sections `bert`, `encoder`
(T5), `retro` and `vision` is set.

Each setting's `OnResume` marker says whether a resumed run may change it (`FREE`) or not (`FIXED`). In the validators,
`_only_with(condition, needs, *names)` refuses the named settings if they differ from their defaults while `condition`
is false. `needs` describes the condition in the error. The string under a setting is its text in the manual.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from mxla.config.attention import LatentConfig, RotaryConfig
from mxla.config.families import (
    FAMILY_NAMES,
    INPUT_SETTINGS,
    BertConfig,
    EncoderConfig,
    Family,
    RetroConfig,
    VisionConfig,
)
from mxla.config.hybrid import (
    BLOCK_NAMES,
    NON_ARCHITECTURAL,
    MambaConfig,
    expand_pattern,
    from_ratios,
    letters_of,
    names_in,
)
from mxla.config.moe import TRAINING_ONLY_SETTINGS, MoeConfig
from mxla.config.on_resume import OnResume
from mxla.config.section import Count, Fraction, Natural, NonNegative, OneOrMany, Positive, Section

# The settings that only attention blocks read, and those that only MLP and MoE blocks read.
_ATTENTION_SETTINGS = (
    "heads",
    "kv_heads",
    "head_size",
    "qk_norm",
    "attention_scale",
    "qkv_bias",
    "window",
    "attention_dropout",
    "rotary",
    "latent",
)
_MLP_SETTINGS = ("mlp_width", "activation", "mlp_bias")
# Each choice of `activation` needs an entry in `kernels/activations.py`. It must also be in the experts' tables
# (`rows.py` and `reference.py` in `kernels/moe`), or else be listed here.
_DENSE_ONLY_ACTIVATIONS = ("geglu_tanh", "quick_gelu", "relu")
_DECODER_ONLY_SETTINGS = ("pattern", "attention_ratio", "mlp_ratio", "latent", "mtp_layers")
# The settings that a family cannot have.
_UNSUPPORTED_BY_FAMILY = {
    "bert": (*_DECODER_ONLY_SETTINGS, "moe", "window"),
    "encoder": (*_DECODER_ONLY_SETTINGS, "moe", "window"),
    "retro": _DECODER_ONLY_SETTINGS,
}
# The settings that do not change what given weights compute outside training. Any other setting, a new one included,
# goes into `architecture_settings`, and an export is refused if the other format cannot express its value.
_NON_ARCHITECTURAL = {"dropout", "attention_dropout", "init_std", "scaled_init", "mtp_loss", "plugins"}


class ModelConfig(Section):
    """The model's architecture and initialisation."""

    layers: Annotated[Count, OnResume.FIXED] = Field(le=4096)
    """Number of layers, at most 4,096. A layer is attention and an MLP or, in a hybrid model, a single block."""
    pattern: Annotated[str | None, OnResume.FIXED] = Field(default=None, min_length=1)
    """Block pattern of a hybrid model, repeated to fill `layers`: `M` Mamba, `*` attention, `-` MLP and `E` MoE."""
    plugins: Annotated[tuple[str, ...], OneOrMany, OnResume.FREE] = ()
    """Python modules to import that register custom blocks, which `pattern` names between commas, as in `mine,-`."""
    attention_ratio: Annotated[NonNegative | None, OnResume.FIXED] = Field(default=None, le=1)
    """Fraction of attention blocks in a hybrid without a `pattern`, placed as by `--hybrid-attention-ratio`."""
    mlp_ratio: Annotated[NonNegative | None, OnResume.FIXED] = Field(default=None, le=1)
    """Fraction of MLP blocks in a hybrid without a `pattern`. Blocks that neither ratio claims are Mamba blocks."""
    width: Annotated[Count, OnResume.FIXED]
    """Hidden size of the model, which is the size of the residual stream (`hidden_size`)."""
    heads: Annotated[Natural, OnResume.FIXED] = 0
    """Number of query heads (`num_attention_heads`). A model with attention must set it."""
    kv_heads: Annotated[Count | None, OnResume.FIXED] = None
    """Number of key-value heads for grouped-query attention, or GQA (`--num-query-groups`). Default: `heads`."""
    head_size: Annotated[Count | None, OnResume.FIXED] = None
    """Dimension of an attention head (`head_dim`, `--kv-channels`). Default: `width / heads`."""
    mlp_width: Annotated[Count | None, OnResume.FIXED] = None
    """Hidden size of the MLP (`intermediate_size`, `--ffn-hidden-size`). Default: 4 x `width`."""
    vocab_size: Annotated[Count | None, OnResume.FIXED] = None
    """Number of rows in the token embedding. Default: the tokenizer's vocabulary size, which it may exceed."""
    norm: Annotated[Literal["rms", "layer"], OnResume.FIXED] = "rms"
    """Type of the normalisation layers: RMSNorm or LayerNorm."""
    zero_centered_norm: Annotated[bool, OnResume.FIXED] = False
    """Norms scale by 1 + weight instead of by the weight (Megatron's `--apply-layernorm-1p`)."""
    norm_epsilon: Annotated[Positive, OnResume.FIXED] = 1e-5
    """Epsilon that RMSNorm or LayerNorm adds to the variance."""
    qk_norm: Annotated[bool, OnResume.FIXED] = False
    """Normalise each query and key head before RoPE (`--qk-layernorm`). With MLA, normalise the latents."""
    attention_scale: Annotated[Positive | None, OnResume.FIXED] = None
    """Softmax scale, which multiplies the attention scores. Default: 1 / sqrt(dimension of a key head)."""
    activation: Annotated[
        Literal["swiglu", "geglu", "geglu_tanh", "gelu", "gelu_tanh", "quick_gelu", "relu", "squared_relu"],
        OnResume.FIXED,
    ] = "swiglu"
    """Activation function of the MLP. `gelu` and `geglu` use the exact GELU; GPT-2 uses `gelu_tanh`."""
    bias: Annotated[bool, OnResume.FIXED] = False
    """Add biases to all linear layers except the LM head."""
    qkv_bias: Annotated[bool, OnResume.FIXED] = False
    """Add a bias to the QKV projection, even if `bias` is off (Megatron's `--add-qkv-bias`)."""
    mlp_bias: Annotated[bool | None, OnResume.FIXED] = None
    """Add biases to the MLP's linear layers. Default: `model.bias`."""
    positions: Annotated[Literal["rotary", "learned", "relative", "none"], OnResume.FIXED] = "rotary"
    """Type of position embedding. `rotary` is RoPE, and `relative` is T5's bias on the attention scores."""
    max_positions: Annotated[Count | None, OnResume.FIXED] = None
    """Number of learned position embeddings (`max_position_embeddings`). Default: `train.seq_len`."""
    rotary: RotaryConfig = RotaryConfig()
    latent: LatentConfig | None = None
    moe: MoeConfig | None = None
    mamba: Annotated[MambaConfig, BeforeValidator(lambda value: {} if value is None else value)] = MambaConfig()
    bert: BertConfig | None = None
    encoder: EncoderConfig | None = None
    retro: RetroConfig | None = None
    vision: VisionConfig | None = None
    mtp_layers: Annotated[Natural, OnResume.FIXED] = Field(default=0, le=16)
    """Depth of multi-token prediction (MTP): extra tokens that training predicts, each through one more layer."""
    mtp_loss: Annotated[NonNegative, OnResume.FREE] = 0.1
    """Weight of the multi-token prediction loss, averaged over the depths (`--mtp-loss-scaling-factor`)."""
    window: Annotated[Count | None, OnResume.FIXED] = None
    """Keys that a query attends to, itself included (`sliding_window`). Default: there is no sliding window."""
    tied_head: Annotated[bool, OnResume.FIXED] = False
    """The LM head shares the token embedding's weights (`tie_word_embeddings`)."""
    head_bias: Annotated[bool, OnResume.FIXED] = False
    """Add a bias to the LM head's logits."""
    head_scale: Annotated[Positive, OnResume.FIXED] = 1.0
    """Factor by which the hidden states are multiplied before the LM head."""
    dropout: Annotated[Fraction, OnResume.FREE] = 0.0
    """Dropout rate on the embedding and on each block's output (Megatron's `--hidden-dropout`)."""
    attention_dropout: Annotated[Fraction, OnResume.FREE] = 0.0
    """Dropout rate on the attention probabilities. Only the `xla` attention kernel supports it."""
    init_std: Annotated[Positive, OnResume.FIXED] = 0.02
    """Standard deviation of the initial weights (`--init-method-std`, `initializer_range`)."""
    scaled_init: Annotated[bool, OnResume.FIXED] = True
    """Divide the initial output projections by sqrt(number of blocks), which is 2 x `layers` in a transformer."""

    @property
    def family(self) -> Family:
        """The name of the family section that is set, or `decoder` if none is. T5's section is `encoder`."""
        return next((name for name in FAMILY_NAMES if getattr(self, name)), "decoder")

    @property
    def masked(self) -> bool:
        """Whether the model learns by predicting masked tokens, as BERT and T5 do."""
        return bool(self.bert or self.encoder)

    @property
    def cross_attention_layers(self) -> tuple[int, ...]:
        """The indices of the decoder layers that have cross-attention: some of RETRO's, and all of T5's."""
        if self.retro:
            return self.retro.cross_attention_layers(self.layers)
        if self.encoder:
            return tuple(range(self.layers))
        return ()

    @property
    def encoder_model(self) -> "ModelConfig":
        """T5's encoder, RETRO's or the ViT as a model of its own, which is how other formats describe it."""
        if vision := self.vision:
            sizes = vision.model_dump(include={"layers", "width", "heads", "mlp_width", "activation", "norm_epsilon"})
            return ModelConfig(**sizes, norm="layer", bias=True, positions="none", init_std=self.init_std)
        layers = 0
        if self.encoder:
            layers = self.encoder.layers
        elif self.retro:
            layers = self.retro.encoder_layers
        return self.model_copy(update={"layers": layers, "moe": None, "window": None, "retro": None})

    @property
    def num_kv_heads(self) -> int:
        """`kv_heads`, with its default filled in."""
        return self.kv_heads or self.heads

    @property
    def nope_dim(self) -> int:
        """`head_size`, with its default filled in. With MLA, these are the channels that RoPE leaves alone."""
        return self.head_size or self.width // max(self.heads, 1)

    @property
    def key_dim(self) -> int:
        """The dimension of a query or key head, including MLA's RoPE channels."""
        return self.nope_dim + (self.latent.rotary_size if self.latent else 0)

    @property
    def value_dim(self) -> int:
        """The dimension of a value head."""
        if self.latent and self.latent.value_size:
            return self.latent.value_size
        return self.nope_dim

    @property
    def rope_dim(self) -> int:
        """The number of channels of a head that are open to RoPE, which rotates `rotary.fraction` of them."""
        return self.latent.rotary_size if self.latent else self.nope_dim

    @property
    def expert_width(self) -> int:
        """The hidden size of a routed expert."""
        if self.moe and self.moe.width:
            return self.moe.width
        return self.ffn_dim

    @property
    def hybrid(self) -> bool:
        """Whether a pattern or ratios lay out the blocks, so that each layer is a single block."""
        return self.pattern is not None or self.attention_ratio is not None or self.mlp_ratio is not None

    @property
    def block_names(self) -> list[list[str]]:
        """The names of each layer's blocks, without cross-attention. A hybrid's layer has a single block."""
        if self.pattern:
            return [[name] for name in expand_pattern(self.pattern, self.layers)]
        if self.hybrid:
            letters = from_ratios(self.layers, self.attention_ratio or 0, self.mlp_ratio or 0)
            return [[name] for name in names_in(letters)]
        layers = []
        for index in range(self.layers):
            has_experts = self.moe is not None and self.moe.has_experts(index)
            layers.append(["attention", "moe" if has_experts else "mlp"])
        return layers

    def has_block(self, name: str) -> bool:
        """Returns whether any layer has a block of this name, such as `attention`."""
        return any(name in names for names in self.block_names)

    @staticmethod
    def is_custom_block(name: str) -> bool:
        """Returns whether a name in the pattern must come from `mxla.register_block`."""
        return name not in BLOCK_NAMES.values()

    @property
    def has_custom_blocks(self) -> bool:
        """Whether the pattern names a block that a user has registered."""
        return any(self.is_custom_block(name) for names in self.block_names for name in names)

    @property
    def blocks(self) -> str:
        """The pattern letters of all blocks, as Megatron and Nemotron-H write a hybrid down."""
        return letters_of(name for names in self.block_names for name in names)

    @property
    def routed_layers(self) -> tuple[bool, ...]:
        """For each layer, whether it has experts."""
        return tuple("moe" in names for names in self.block_names)

    @property
    def unused_fields(self) -> tuple[str, ...]:
        """The settings that have no effect, because a hybrid lacks their blocks."""
        unused: tuple[str, ...] = ()
        if not self.has_block("attention"):
            unused += _ATTENTION_SETTINGS
        if not self.has_block("mlp") and not self.has_block("moe"):
            unused += _MLP_SETTINGS
        return unused

    @property
    def biased_mamba(self) -> bool:
        """Whether Mamba's input and output projections have biases."""
        return self.bias if self.mamba.bias is None else self.mamba.bias

    @property
    def ffn_dim(self) -> int:
        """The hidden size of a dense MLP: `mlp_width`, with its default filled in."""
        return self.mlp_width or 4 * self.width

    @property
    def gated(self) -> bool:
        """Whether the MLP is a gated linear unit, such as SwiGLU."""
        return "glu" in self.activation

    @property
    def biased_mlp(self) -> bool:
        """Whether the MLP's linear layers have biases."""
        return self.bias if self.mlp_bias is None else self.mlp_bias

    def architecture_settings(self) -> dict[str, Any]:
        """Returns the settings that decide what given weights compute, with their defaults filled in.

        The names are dotted, and relative to `model`. Settings of a kind of block that the model lacks are left out.
        Two ways to write the same architecture give the same result, except that an unset `attention_scale` stays None,
        as do the settings that come from the tokenizer or the sequence length, such as `vocab_size`.
        """
        sections = {"rotary", "latent", "moe", "mamba", *FAMILY_NAMES}
        ratios = {"attention_ratio", "mlp_ratio"}  # `pattern` stands for them below.
        settings = self.model_dump(exclude=sections | ratios | _NON_ARCHITECTURAL)
        settings |= _prefixed("rotary", dict(self.rotary))
        settings["kv_heads"] = self.num_kv_heads
        settings["head_size"] = self.nope_dim
        settings["mlp_width"] = self.ffn_dim if self.has_block("mlp") else None
        settings["qkv_bias"] = self.bias or self.qkv_bias
        settings["mlp_bias"] = self.biased_mlp
        if self.has_custom_blocks:
            settings["pattern"] = ",".join(name for (name,) in self.block_names)
        elif self.hybrid:
            settings["pattern"] = self.blocks
        if self.has_block("mamba"):
            settings |= _prefixed("mamba", self._mamba_architecture())
        if not self.has_block("attention"):
            settings["bias"] = False  # `mlp_bias` and `mamba.bias` already say all that it does.
            settings["positions"] = "learned" if self.positions == "learned" else "none"
        if self.latent:
            settings |= _prefixed("latent", dict(self.latent))
            settings["latent.value_size"] = self.value_dim
            settings["latent.norm_epsilon"] = self.latent.norm_epsilon or self.norm_epsilon
        if self.moe:
            settings |= _prefixed("moe", self._moe_architecture(self.moe))
        if self.family != "decoder":
            settings |= _prefixed(self.family, self._family_architecture())
        unused = self.unused_fields
        return {name: value for name, value in settings.items() if name.partition(".")[0] not in unused}

    def _mamba_architecture(self) -> dict[str, Any]:
        """Returns the `mamba` section's part of `architecture_settings`."""
        settings = self.mamba.model_dump(exclude=set(NON_ARCHITECTURAL))
        settings["heads"] = self.mamba.head_count(self.width)
        settings["bias"] = self.biased_mamba
        return settings

    def _moe_architecture(self, moe: MoeConfig) -> dict[str, Any]:
        """Returns the `moe` section's part of `architecture_settings`."""
        settings = moe.model_dump(exclude={*TRAINING_ONLY_SETTINGS, "dense_layers"})
        settings["width"] = self.expert_width
        settings["normalize"] = moe.normalizes
        settings["pattern"] = self.routed_layers
        settings["group_score"] = moe.scores_per_group if moe.top_groups < moe.groups else None
        return settings

    def _family_architecture(self) -> dict[str, Any]:
        """Returns the part of `architecture_settings` that comes from the section of BERT, T5, RETRO or the ViT."""
        settings: dict[str, Any] = getattr(self, self.family).model_dump(exclude=INPUT_SETTINGS.get(self.family))
        if vision := self.vision:  # These three get their defaults filled in.
            settings["mlp_width"] = self.encoder_model.ffn_dim
            settings["dropped_tokens"] = vision.dropped  # By default, the class and register tokens.
            settings["grid"] = vision.grid or vision.patches_per_side
        if self.retro:
            settings["layers"] = self.cross_attention_layers
        return settings

    @property
    def vocabulary(self) -> int:
        """`vocab_size`, which must have been given or filled in from the tokenizer."""
        assert self.vocab_size is not None, "the tokenizer's size is filled in before a model is built"
        return self.vocab_size

    @model_validator(mode="after")
    def _is_of_one_family(self) -> Self:
        """Checks that at most one family section is set, and that this family supports the other settings."""
        families = [name for name in FAMILY_NAMES if getattr(self, name)]
        if len(families) > 1:
            raise ValueError(f"{' and '.join(families)} make different models: set all but one to null")
        if name := self._first_changed(_UNSUPPORTED_BY_FAMILY.get(self.family, ())):
            raise ValueError(f"{FAMILY_NAMES[self.family]} cannot have {name}: set it to {self._default_text(name)}")
        if self.positions == "relative" and not self.encoder:
            raise ValueError("positions=relative is T5's: set encoder.layers, or choose other positions")
        if self.encoder:
            self.encoder._only_with(self.positions == "relative", "positions=relative", "buckets", "max_distance")
        if self.retro and self.cross_attention_layers[-1] >= self.layers:
            raise ValueError(f"retro.layers counts from 0, so it must stay below layers={self.layers}")
        if self.moe and self.activation in _DENSE_ONLY_ACTIVATIONS:
            raise ValueError(f"experts cannot have activation={self.activation}: choose another")
        if self.mtp_layers and (self.head_bias or self.head_scale != 1):
            raise ValueError("mtp_layers needs head_bias=false and head_scale=1")
        return self

    @model_validator(mode="after")
    def _blocks_fit(self) -> Self:
        """Checks that each kind of block has its settings, and that none are set for a kind that is absent."""
        self._only_with(self.pattern is None, "pattern=null", "attention_ratio", "mlp_ratio")
        letters = self.blocks  # One letter per block: `M` Mamba, `*` attention, `-` MLP and `E` MoE.
        self._only_with(self.has_custom_blocks, "a registered block in the pattern", "plugins")
        if "M" in letters:
            self.mamba.check_sizes(self.width)
        if "E" in letters and not self.moe:
            raise ValueError("the pattern's E needs experts: set moe.experts")
        if self.hybrid and self.moe:
            if "E" not in letters:
                raise ValueError("moe has no effect in a hybrid without an E in its pattern: add one, or set moe=null")
            # With a false condition, any change to these two settings is refused.
            self.moe._only_with(False, "pattern=null (a hybrid's experts are at its Es)", "pattern", "dense_layers")
        if self.hybrid and self.mtp_layers:
            raise ValueError("a hybrid has no multi-token prediction: set mtp_layers=0")
        if "*" in letters and not self.heads:
            raise ValueError("heads is missing: set it, or start from a preset")
        if "M" not in letters and self.mamba != MambaConfig():
            pattern = f"the pattern, which is {letters[:64]}" if self.hybrid else "the pattern"
            raise ValueError(f"mamba has no effect without an M in {pattern}: add one, or set model.mamba=null")
        return self

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        """Checks that the sizes of the heads divide as they must, and that the settings of positions agree."""
        has_attention = self.has_block("attention")
        if has_attention and self.head_size is None and self.width % self.heads:
            raise ValueError(f"width={self.width} does not divide by heads={self.heads}: change one, or set head_size")
        if has_attention and self.heads % self.num_kv_heads:
            raise ValueError(f"heads={self.heads} does not divide by kv_heads={self.num_kv_heads}: change one")
        rotated_channels = int(self.rope_dim * self.rotary.fraction)
        if self.positions == "rotary" and has_attention and (rotated_channels % 2 or not rotated_channels):
            raise ValueError(
                f"rotary positions turn pairs of channels, not {rotated_channels}: change head_size or rotary.fraction"
            )
        if self.latent and (
            self.num_kv_heads != self.heads or self.bias or self.qkv_bias or self.positions != "rotary"
        ):
            raise ValueError("latent attention needs kv_heads=null, bias=false, qkv_bias=false and positions=rotary")
        if self.latent and self.latent.norm_epsilon and not self.qk_norm:
            raise ValueError("latent.norm_epsilon has no effect without qk_norm=true")
        if self.moe and not any(self.routed_layers):
            raise ValueError(f"moe.dense_layers and moe.pattern leave none of the {self.layers} layers any experts")
        if self.mtp_layers and self.positions == "learned":
            raise ValueError("mtp_layers needs positions=rotary or none")
        self._only_with(self.mtp_layers > 0, "mtp_layers", "mtp_loss")
        self._only_with(self.positions == "learned", "positions=learned", "max_positions")
        return self._only_with(self.positions == "rotary", "positions=rotary", "rotary")


def _prefixed(section: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {f"{section}.{name}": value for name, value in settings.items()}
