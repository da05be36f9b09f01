"""What makes a model a BERT, a T5, a RETRO or a vision-language model."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from mxla.config.section import Count, Natural, OneOrMany, Positive, Section

type Family = Literal["decoder", "bert", "encoder", "retro", "vision"]  # All but the first name their sections.
Part = Literal["encoder", "projector", "cross_attention", "decoder"]

NAMES: dict[Family, str] = {"bert": "BERT", "encoder": "T5", "retro": "RETRO", "vision": "a vision-language model"}
# These decide what a model is given, and not what its weights compute.
OF_SAMPLES = {
    "encoder": {"seq_len"},
    "retro": {"neighbours"},
    "vision": {"images", "tiles", "tile_tags", "fit", "resample"},
}
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def part_of(name: str) -> Part:
    """Of a block or a weight."""
    if name.startswith(("encoder.", "vision.")):
        return "encoder"
    return "projector" if name.startswith("projector") else "cross_attention" if ".cross" in name else "decoder"


class BertConfig(Section):
    token_types: Natural
    """Rows of the token types' embedding. Setting it, even to 0, makes the model a BERT."""
    sentence_order: bool = True
    """A second head tells whether a sample's two parts were swapped."""
    post_norm: bool = False
    """Norms follow each residual sum, as in the original BERT. Otherwise they begin each branch, as in Megatron."""

    @model_validator(mode="after")
    def _has_two_types(self) -> Self:
        if self.sentence_order and self.token_types < 2:
            raise ValueError("sentence_order needs token_types=2: set that, or sentence_order=false")
        return self


class EncoderConfig(Section):
    layers: Count = Field(le=4096)
    """Layers of the encoder, whose other sizes are the decoder's. Setting it makes the model a T5."""
    seq_len: Count = 512
    """Tokens in the encoder's sequence. `train.seq_len` is the decoder's."""
    buckets: Count = Field(default=32, ge=4)
    """`positions=relative`: classes of distances, each with a bias for each head."""
    max_distance: Count = 128
    """`positions=relative`: the distance from which all share the last class."""
    start_token: Natural | None = None
    """Id of the decoder's first token. Default: the tokenizer's `[BOS]` or `<pad>`."""

    @model_validator(mode="after")
    def _reaches_past_the_exact_buckets(self) -> Self:
        if self.max_distance <= self.buckets // 2:
            raise ValueError(f"max_distance={self.max_distance} must exceed half of buckets={self.buckets}")
        return self


class RetroConfig(Section):
    chunk: Count
    """Tokens in a chunk. Setting it makes the model a RETRO."""
    neighbours: Count = 2
    """Neighbours of each chunk. Each comes with the chunk that follows it."""
    encoder_layers: Count = Field(default=2, le=4096)
    """Layers of the neighbours' encoder."""
    layers: Annotated[tuple[Natural, ...], OneOrMany] = ()
    """The decoder's layers with cross-attention, from 0. Default: every third, from 5 or, of over 15 layers, 8."""

    def crossed(self, layers: int) -> tuple[int, ...]:
        return tuple(sorted(set(self.layers)) or range(min(5 if layers <= 15 else 8, layers - 1), layers, 3))


Resample = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
RESAMPLES = get_args(Resample)  # In the order of Pillow's numbers.


class VisionConfig(Section):
    layers: Count = Field(le=4096)
    """Layers of the ViT, whose last output the projector takes. Setting it makes a vision-language model."""
    width: Count
    """Size of its residual stream."""
    heads: Count
    """Its heads."""
    mlp_width: Count | None = None
    """Hidden size of its MLPs. Default: 4 x `width`."""
    form: Literal["clip", "siglip", "radio"] = "clip"
    """`clip` has a class token and a first norm, `siglip` a bias on its patches, and `radio` has `registers`."""
    registers: Natural = 0
    """`radio`: class and register tokens, which have no position."""
    activation: Literal["gelu", "gelu_tanh", "quick_gelu"] = "gelu"
    """Of its MLPs."""
    norm_epsilon: Positive = 1e-5
    """Of its LayerNorms."""
    image_size: Count = Field(default=224, le=4096)
    """Side of a tile, in pixels."""
    patch: Count = 16
    """Side of a patch."""
    grid: Count | None = None
    """Side of the learned positions' grid, which is resized to the patches'. Default: theirs."""
    dropped_tokens: Natural | None = None
    """First outputs that the projector leaves out. Default: the class and register tokens."""
    pixel_shuffle: bool = False
    """Join each 2 x 2 patches into one token."""
    projector_bias: bool = True
    """Biases in the projector, an MLP with GELU."""
    mean: tuple[float, float, float] = CLIP_MEAN
    """Subtracted from red, green and blue, which go from 0 to 1."""
    std: tuple[Positive, Positive, Positive] = CLIP_STD
    """They are then divided by this."""
    fit: Literal["crop", "pad", "stretch"] = "crop"
    """How an image becomes one square tile."""
    resample: Resample = "bicubic"
    """The filter that resizes it."""
    tiles: Count = Field(default=1, le=64)
    """Over 1, an image is stretched to the best grid of up to so many tiles, and a thumbnail follows them."""
    tile_tags: bool = False
    """Put the text `<tile_1>`, `<tile_2>`, ... and `<tile_global_thumbnail>` before each tile."""
    images: Count = Field(default=1, le=1024)
    """Most images in a sample of training."""
    image_token: Natural | None = None
    """Id of the token in whose places the projector's outputs go. Default: the tokenizer's `<image>`."""

    @property
    def side(self) -> int:
        """Patches along a tile. Pixels past the last are not seen."""
        return self.image_size // self.patch

    @property
    def leading(self) -> int:
        return {"clip": 1, "siglip": 0, "radio": self.registers}[self.form]

    @property
    def dropped(self) -> int:
        return self.leading if self.dropped_tokens is None else self.dropped_tokens

    @property
    def length(self) -> int:
        """Of a tile in the ViT."""
        return self.leading + self.side**2

    @property
    def joined(self) -> int:
        """Outputs of the ViT in one token of the decoder."""
        return 4 if self.pixel_shuffle else 1

    @property
    def tile_tokens(self) -> int:
        """Of a tile in the decoder."""
        return (self.length - self.dropped) // self.joined

    @property
    def slots(self) -> int:
        """Tiles that a sample of training has room for."""
        return self.images * (self.tiles + (self.tiles > 1))

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} does not divide by heads={self.heads}: change one")
        if self.patch > self.image_size or self.dropped >= self.length:
            raise ValueError("image_size, patch and dropped_tokens leave no token of a tile")
        if self.pixel_shuffle and (self.side % 2 or self.dropped != self.leading):
            raise ValueError(
                f"pixel_shuffle needs dropped_tokens=null and an even count of patches a side, not {self.side}"
            )
        self._only_with(self.form == "radio", "form=radio", "registers")
        return self._only_with(self.tiles == 1 or self.fit == "stretch", "tiles=1", "fit")
