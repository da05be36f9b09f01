"""What training, generation and export need to know about a LLaVA-style model: its image inputs and `<image>` token.

Each kind of model has one such `ModelFamily`. A tile is one square input of the vision encoder, and an image is cut
into one or more. A tile takes `tile_tokens` positions in the decoder's sequence. A *slot* is the room for one tile in
a row of the batch, and in training a row has `tiles_per_sample` of them.
"""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from mxla.config import Config
from mxla.config.model import ModelConfig
from mxla.data.chat.conversations import BadEntryError, ChatFormat
from mxla.data.images.tiling import ImageTiling, tiles_of
from mxla.data.tokenizers.special_tokens import IMAGE, id_of
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.models.family import ExtraInputs, InputSpec, ModelFamily, Prompt
from mxla.models.vision.samples import VisionSampleBuilder, blank_tiles

if TYPE_CHECKING:
    from mxla.runtime.blocks import Architecture
    from mxla.sharding.layout import Layout


class VisionLanguage(ModelFamily):
    """A decoder in whose input the features of image tiles take the places of `<image>` tokens.

    The input `images` holds each row's tiles as uint8 pixels, and `tiles` says how many of them are in use.
    """

    samples = VisionSampleBuilder
    takes_images = True
    placeholder_tokens = 1  # `<image>` only marks a place, so its embedding is never read.

    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        assert model.vision is not None
        self._vision = model.vision

    def architecture(self, layout: "Layout") -> "Architecture":
        """Returns the model's blocks. They are imported here, so that all else can be used without Flax."""
        from mxla.models.vision.architecture import vision_language

        return vision_language(self.model, layout)

    def input_specs(self, length: int) -> dict[str, InputSpec]:
        """Describes one row of `images` and of `tiles`. Outside training, the batch's dimension 1 (slots) may vary."""
        vision = self._vision
        shape = (vision.tiles_per_sample, vision.image_size, vision.image_size, 3)
        return {"images": InputSpec(shape, np.uint8, required=True, free_dimension=1), "tiles": InputSpec(())}

    def extra_inputs(self, batch: Mapping[str, Any], *, training_shapes: bool) -> dict[str, Any]:
        """Picks `images` and `tiles` from a batch, fills in their defaults and checks them.

        `training_shapes` demands the shapes of training. Without it, a row may have any number of slots, or be text
        alone.
        """
        if "images" not in batch and not training_shapes:
            rows = len(batch["tokens"])
            no_images = np.stack([blank_tiles(self._vision, 1)] * rows)
            batch = {"images": no_images, "tiles": np.zeros(rows, np.int32), **batch}
        inputs = super().extra_inputs(batch, training_shapes=training_shapes)
        inputs["tiles"] = self._tile_counts(batch, inputs["images"], training_shapes=training_shapes)
        return inputs

    def _tile_counts(self, batch: Mapping[str, Any], images: Any, *, training_shapes: bool) -> Any:
        """Returns how many tiles of each row are used, by default as many as the row has image tokens for.

        Unless the inputs are being traced, it checks that the image tokens and the images agree.
        """
        vision = self._vision
        if images.dtype != np.uint8:
            raise InputError(f"The images are {images.dtype}: give their uint8 pixels, which are normalised here.")
        if vision.image_token is None:
            raise InputError("Set model.vision.image_token to the id that stands for an image's tokens.")
        image_tokens = (batch["tokens"] == vision.image_token).sum(axis=1)
        tiles = batch.get("tiles", -(-image_tokens // vision.tile_tokens))
        if isinstance(image_tokens, jax.core.Tracer) or isinstance(tiles, jax.core.Tracer):
            return tiles
        slots = images.shape[1]
        _check_tiles(np.asarray(image_tokens), np.asarray(tiles), slots, vision.tile_tokens)
        # Training pads rows with blank tiles. Elsewhere, unless the caller gave `tiles`, a slot that no row uses means
        # that an image would be ignored.
        if not training_shapes and "tiles" not in batch:
            most = int(tiles.max())
            if most < slots:
                raise InputError(
                    f"The images have {slots} tiles a row, but the image tokens take at most {most}, "
                    f"at {vision.tile_tokens} each. Add the tokens, or say with `tiles` how many are used."
                )
        return tiles

    def special_tokens(self, config: Config, tokenizer: Tokenizer) -> list[str]:
        """Names the special tokens that are added to the tokenizer if it lacks them."""
        return [IMAGE]

    def special_token_settings(self, tokenizer: Tokenizer) -> dict[str, int | None]:
        """Returns the tokenizer's id of `<image>` as `model.vision.image_token`, unless that is set."""
        if self._vision.image_token is not None:
            return {}
        return {"model.vision.image_token": id_of(tokenizer, IMAGE)}

    def condition_on(self, prompt: Prompt, config: Config, tokenizer: Tokenizer) -> tuple[list[int], ExtraInputs]:
        """Cuts the prompt's images into tiles, and expands each `<image>` to the tokens of that image's tiles.

        Returns the expanded ids, and a function that gives the image inputs, which are the same at each decoding step.
        It raises `InputError` for an unreadable image, or unless the prompt has one `<image>` for each image.
        """
        vision = self._vision
        image_token = id_of(tokenizer, IMAGE)
        assert image_token is not None
        tiling = ImageTiling.of(vision)
        paths = [os.path.expanduser(path) for path in prompt.images]
        try:
            grids = [tiling.grid(path) for path in paths]  # How each image is cut into tiles.
            ids = [token for part in tiling.expanded(prompt.ids, image_token, grids, tokenizer) for token in part]
            tiles = [tile for path, grid in zip(paths, grids, strict=True) for tile in tiles_of(path, grid, vision)]
        except BadEntryError as error:
            raise InputError(f"--image: {error}") from None
        pixels = np.stack(tiles) if tiles else blank_tiles(vision, 1)
        inputs = {"images": pixels[None], "tiles": np.array([len(tiles)], np.int32)}
        return ids, lambda tokens, length: inputs

    def changed_tokenizer_files(self, files: dict[str, Any], tokenizer: Tokenizer, config: Config) -> dict[str, Any]:
        """Returns the tokenizer files that an export replaces: a chat template that takes text and image parts."""
        if "chat_template.jinja" not in files:
            return {}
        return {"chat_template.jinja": ChatFormat(tokenizer).taking_parts()}


def _check_tiles(image_tokens: np.ndarray, tiles: np.ndarray, slots: int, tile_tokens: int) -> None:
    """Refuses a row that uses more tiles than it has slots for, or than it has image tokens for."""
    bad_rows = np.flatnonzero((image_tokens < tiles * tile_tokens) | (tiles > slots) | (tiles < 0))
    if len(bad_rows):
        row = bad_rows[0]
        raise InputError(
            f"Row {row} has {image_tokens[row]} image tokens, which do not match its images: "
            f"each tile takes {tile_tokens}, and there are {slots} tiles at most."
        )
