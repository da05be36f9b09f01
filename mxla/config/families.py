"""The sections that make a model a BERT, a T5, a RETRO or a vision-language model instead of a plain decoder.

A family is one of these kinds of model, and a section is a group of settings, such as `model.bert`. The docstring under
a setting is its entry in the manual. `OnResume.FIXED` means that a resumed run may not change it. `Count` is an integer
from 1, `Natural` one from 0, and `OneOrMany` lets a single value stand for a list of one.
"""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from mxla.config.on_resume import OnResume
from mxla.config.section import Count, Natural, OneOrMany, Positive, Section

# Each family but `decoder` is named after its section in `model`. T5 is `encoder`, since it is set by `model.encoder`.
type Family = Literal["decoder", "bert", "encoder", "retro", "vision"]
# The parts of a model that can be frozen separately. Here `encoder` is any encoder: T5's, RETRO's or the ViT.
Part = Literal["encoder", "projector", "cross_attention", "decoder"]

# What messages call each family.
FAMILY_NAMES: dict[Family, str] = {
    "bert": "BERT",
    "encoder": "T5",
    "retro": "RETRO",
    "vision": "a vision-language model",
}
# By family, the settings that shape a model's inputs, but do not change what its weights compute.
INPUT_SETTINGS = {
    "encoder": {"seq_len"},
    "retro": {"neighbours"},
    "vision": {"images", "tiles", "tile_tags", "fit", "resample"},
}
# The statistics of red, green and blue with which OpenAI's CLIP normalizes images.
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def part_of(name: str) -> Part:
    """Returns the part of the model to which the block or weight of this name belongs.

    It goes by the name alone, so the architectures in `mxla/models` must name their blocks by these rules.
    """
    if name.startswith(("encoder.", "vision.")):
        return "encoder"
    if name.startswith("projector"):
        return "projector"
    if ".cross" in name:
        return "cross_attention"
    return "decoder"


class BertConfig(Section):
    """BERT, an encoder-only model that is trained by masked language modelling."""

    token_types: Annotated[Natural, OnResume.FIXED]
    """Number of token type embeddings (`type_vocab_size`). Setting it, even to 0, makes the model a BERT."""
    sentence_order: Annotated[bool, OnResume.FIXED] = True
    """Add BERT's binary head, which predicts whether the two segments of a sample were swapped."""
    post_norm: Annotated[bool, OnResume.FIXED] = False
    """Put the norms after each residual sum, as the original BERT does, instead of Megatron's pre-norm."""

    @model_validator(mode="after")
    def _has_two_types(self) -> Self:
        """Checks that sentence order prediction has a token type for each of the two segments."""
        if self.sentence_order and self.token_types < 2:
            raise ValueError("sentence_order needs token_types=2: set that, or sentence_order=false")
        return self


class EncoderConfig(Section):
    """The encoder of T5, an encoder-decoder model."""

    layers: Annotated[Count, OnResume.FIXED] = Field(le=4096)
    """Number of encoder layers. Setting it makes the model a T5. The encoder's other sizes are the decoder's."""
    seq_len: Annotated[Count, OnResume.FIXED] = 512
    """Sequence length of T5's encoder (`--encoder-seq-length`). `train.seq_len` is the decoder's."""
    buckets: Annotated[Count, OnResume.FIXED] = Field(default=32, ge=4)
    """Number of distance buckets with `positions=relative`. Each bucket has one bias for each attention head."""
    max_distance: Annotated[Count, OnResume.FIXED] = 128
    """With `positions=relative`, the distance from which on all positions share the last bucket."""
    start_token: Annotated[Natural | None, OnResume.FIXED] = None
    """Id of the first token of T5's decoder (`decoder_start_token_id`). Default: `[BOS]` or `<pad>`."""

    @model_validator(mode="after")
    def _reaches_past_the_exact_buckets(self) -> Self:
        """Checks that some distances are left for the logarithmic buckets. The first half hold one each."""
        if self.max_distance <= self.buckets // 2:
            raise ValueError(f"max_distance={self.max_distance} must exceed half of buckets={self.buckets}")
        return self


class RetroConfig(Section):
    """RETRO, a decoder that cross-attends to retrieved chunks of text."""

    chunk: Annotated[Count, OnResume.FIXED]
    """Number of tokens in a retrieval chunk. Setting it makes the model a RETRO."""
    neighbours: Annotated[Count, OnResume.FIXED] = 2
    """Number of neighbours retrieved for each chunk. Each neighbour comes with the chunk that follows it."""
    encoder_layers: Annotated[Count, OnResume.FIXED] = Field(default=2, le=4096)
    """Number of layers in the encoder that reads RETRO's retrieved neighbours."""
    layers: Annotated[tuple[Natural, ...], OneOrMany, OnResume.FIXED] = ()
    """Decoder layers with cross-attention, counted from 0. Default: every third from 5 (from 8 if over 15 layers)."""

    def cross_attention_layers(self, decoder_layers: int) -> tuple[int, ...]:
        """Returns the indices of the layers with cross-attention, in a decoder of this depth."""
        if self.layers:
            return tuple(sorted(set(self.layers)))
        first = 5 if decoder_layers <= 15 else 8
        return tuple(range(min(first, decoder_layers - 1), decoder_layers, 3))


Resample = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
RESAMPLES = get_args(Resample)  # In the order of Pillow's numbers.


class VisionConfig(Section):
    """The vision encoder (ViT), projector and image preprocessing of a LLaVA-style vision-language model."""

    layers: Annotated[Count, OnResume.FIXED] = Field(le=4096)
    """Number of ViT layers; the last one feeds the projector. Setting it makes a vision-language model."""
    width: Annotated[Count, OnResume.FIXED]
    """Hidden size of the ViT (`hidden_size`)."""
    heads: Annotated[Count, OnResume.FIXED]
    """Number of attention heads in the ViT."""
    mlp_width: Annotated[Count | None, OnResume.FIXED] = None
    """Hidden size of the ViT's MLPs (`intermediate_size`). Default: 4 x `model.vision.width`."""
    form: Annotated[Literal["clip", "siglip", "radio"], OnResume.FIXED] = "clip"
    """ViT variant. `clip` has a class token and an input norm, `siglip` a patch bias, and `radio` has `registers`."""
    registers: Annotated[Natural, OnResume.FIXED] = 0
    """Number of class and register tokens in a `radio` ViT. They get no position embedding."""
    activation: Annotated[Literal["gelu", "gelu_tanh", "quick_gelu"], OnResume.FIXED] = "gelu"
    """Activation function of the ViT's MLPs."""
    norm_epsilon: Annotated[Positive, OnResume.FIXED] = 1e-5
    """Epsilon of the ViT's LayerNorms."""
    image_size: Annotated[Count, OnResume.FIXED] = Field(default=224, le=4096)
    """Side length in pixels of the ViT's square input, which is one tile of an image."""
    patch: Annotated[Count, OnResume.FIXED] = 16
    """Side length in pixels of a ViT patch (`patch_size`)."""
    grid: Annotated[Count | None, OnResume.FIXED] = None
    """Side of the ViT's grid of learned positions, which is resized to the patch grid. Default: the patch grid's."""
    dropped_tokens: Annotated[Natural | None, OnResume.FIXED] = None
    """Number of leading ViT outputs that the projector leaves out. Default: the class and register tokens."""
    pixel_shuffle: Annotated[bool, OnResume.FIXED] = False
    """Merge each 2 x 2 block of the ViT's patches into one token before the projector."""
    projector_bias: Annotated[bool, OnResume.FIXED] = True
    """Add biases to the projector, the MLP with GELU that connects the ViT to the language model."""
    mean: Annotated[tuple[float, float, float], OnResume.FIXED] = CLIP_MEAN
    """Mean subtracted from an image's red, green and blue values, which range from 0 to 1 (`image_mean`)."""
    std: Annotated[tuple[Positive, Positive, Positive], OnResume.FIXED] = CLIP_STD
    """Standard deviation that divides an image's red, green and blue values after centring (`image_std`)."""
    fit: Annotated[Literal["crop", "pad", "stretch"], OnResume.FIXED] = "crop"
    """How an image is made to fit one square tile."""
    resample: Annotated[Resample, OnResume.FIXED] = "bicubic"
    """Resampling filter with which images are resized."""
    tiles: Annotated[Count, OnResume.FIXED] = Field(default=1, le=64)
    """Most tiles for an image. Above 1, an image is stretched to the best grid of tiles, and a thumbnail follows."""
    tile_tags: Annotated[bool, OnResume.FIXED] = False
    """Put a text tag before each image tile: `<tile_1>`, `<tile_2>`, ... and `<tile_global_thumbnail>`."""
    images: Annotated[Count, OnResume.FIXED] = Field(default=1, le=1024)
    """Maximum number of images in one training sample."""
    image_token: Annotated[Natural | None, OnResume.FIXED] = None
    """Id of the placeholder token that image features replace (`image_token_index`). Default: that of `<image>`."""

    @property
    def patches_per_side(self) -> int:
        """The number of patches along one side of a tile. Pixels past the last whole patch are not seen."""
        return self.image_size // self.patch

    @property
    def num_prefix_tokens(self) -> int:
        """The number of class and register tokens, which come before the patches in the ViT."""
        return {"clip": 1, "siglip": 0, "radio": self.registers}[self.form]

    @property
    def dropped(self) -> int:
        """The number of leading ViT outputs that the projector leaves out."""
        return self.num_prefix_tokens if self.dropped_tokens is None else self.dropped_tokens

    @property
    def length(self) -> int:
        """The ViT's sequence length: the leading tokens and the patches of one tile."""
        return self.num_prefix_tokens + self.patches_per_side**2

    @property
    def merged_patches(self) -> int:
        """The number of ViT outputs that are merged into one token of the decoder."""
        return 4 if self.pixel_shuffle else 1

    @property
    def tile_tokens(self) -> int:
        """The number of tokens that one tile takes in the decoder's sequence."""
        return (self.length - self.dropped) // self.merged_patches

    @property
    def tiles_per_sample(self) -> int:
        """The number of tiles that a training sample has room for, thumbnails included."""
        thumbnails = 1 if self.tiles > 1 else 0
        return self.images * (self.tiles + thumbnails)

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        """Checks that the heads divide the width, and that a tile leaves tokens that can be merged as asked."""
        if self.width % self.heads:
            raise ValueError(f"width={self.width} does not divide by heads={self.heads}: change one")
        if self.patch > self.image_size or self.dropped >= self.length:
            raise ValueError("image_size, patch and dropped_tokens leave no token of a tile")
        if self.pixel_shuffle and (self.patches_per_side % 2 or self.dropped != self.num_prefix_tokens):
            raise ValueError(
                "pixel_shuffle needs dropped_tokens=null and an even count of patches a side, "
                f"not {self.patches_per_side}"
            )
        # `_only_with(condition, its description, setting)` refuses a changed setting unless the condition holds.
        self._only_with(self.form == "radio", "form=radio", "registers")
        return self._only_with(self.tiles == 1 or self.fit == "stretch", "tiles=1", "fit")
