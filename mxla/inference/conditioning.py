"""The inputs that a model needs for generation besides the decoder's tokens.

T5 needs the encoder's tokens, RETRO the retrieved neighbours, and a vision-language model the image tiles.
"""

import functools
import os
from collections.abc import Sequence

import numpy as np

from mxla.config import Config
from mxla.data.chat.conversations import BadEntryError
from mxla.data.images.tiling import Tiling, tiles_of
from mxla.data.sampling.neighbours import neighbour_tokens, require_chunk, require_tokenizer
from mxla.data.store.stream import TokenFile
from mxla.data.tokenizers.special_tokens import IMAGE, id_of, target_end
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.inference.uncached_decode import ExtraInputs
from mxla.models.inputs import check_values
from mxla.retrieval.database import open_database


def prepare_inputs(
    prompt_ids: list[int], images: Sequence[str], config: Config, tokenizer: Tokenizer
) -> tuple[list[int], ExtraInputs]:
    """Returns the tokens that the decoder starts from, and a function that gives the model's other inputs."""
    if config.model.family == "decoder":
        return prompt_ids, lambda tokens, length: {}
    if config.model.retro:
        return prompt_ids, _neighbour_inputs(config, tokenizer)
    if config.model.encoder:
        decoder_ids = [config.model.encoder.start_token or 0]
        inputs = _encoder_inputs(prompt_ids, config, tokenizer)
    else:
        decoder_ids, inputs = _image_inputs(prompt_ids, images, config, tokenizer)
    check_values(inputs, config.model)
    return decoder_ids, lambda tokens, length: inputs


def _encoder_inputs(prompt_ids: list[int], config: Config, tokenizer: Tokenizer) -> dict[str, np.ndarray]:
    """Returns the prompt as T5's encoder input. Under `data.order=native` it is closed by an end token."""
    end_token = target_end(tokenizer)
    if config.data.order == "native" and prompt_ids[-1] != end_token:
        prompt_ids = [*prompt_ids, end_token]
    tokens_BS = np.array([prompt_ids], np.int32)
    return {"encoder_tokens": tokens_BS, "encoder_padding": np.zeros_like(tokens_BS)}


def _image_inputs(
    prompt_ids: list[int], images: Sequence[str], config: Config, tokenizer: Tokenizer
) -> tuple[list[int], dict[str, np.ndarray]]:
    """Returns the prompt with each image placeholder expanded to that image's positions, and the images' tiles."""
    vision = config.model.vision
    image_token = id_of(tokenizer, IMAGE)
    assert vision is not None and image_token is not None
    tiling = Tiling.of(vision)
    paths = [os.path.expanduser(path) for path in images]
    try:
        grids = [tiling.grid(path) for path in paths]
        expanded_ids = [token for part in tiling.expanded(prompt_ids, image_token, grids, tokenizer) for token in part]
        tiles = [tile for path, grid in zip(paths, grids, strict=True) for tile in tiles_of(path, grid, vision)]
    except BadEntryError as error:
        raise InputError(f"--image: {error}") from None
    blank_tile = np.zeros((vision.image_size, vision.image_size, 3), np.uint8)  # For a prompt without images.
    pixels = np.stack(tiles or [blank_tile])
    return expanded_ids, {"images": pixels[None], "tiles": np.array([len(tiles)], np.int32)}


def _neighbour_inputs(config: Config, tokenizer: Tokenizer) -> ExtraInputs:
    """Opens RETRO's database, and returns a function that retrieves neighbours for each complete chunk of a text."""
    retro = config.model.retro
    assert retro is not None
    if len(config.data.paths) != 1:
        raise InputError("RETRO retrieves from one database: name it as data.paths=PREFIX.")
    path = config.data.paths[0]
    database = open_database(path)
    require_chunk(database.retrieval, retro, path)
    require_tokenizer(database.prefix, tokenizer, config.data.tokenizer)
    token_file = TokenFile(path, database.indexed, tokenizer.end, config.model.vocabulary)

    @functools.cache
    def neighbour_spans(chunk: tuple[int, ...]) -> np.ndarray:
        return database.search([tokenizer.decode(chunk)], retro.neighbours)[0]

    def extra_inputs(tokens: list[int], length: int) -> dict[str, np.ndarray]:
        spans = np.zeros((1, length // retro.chunk, retro.neighbours, 2), np.int64)
        for index in range(len(tokens) // retro.chunk):
            start = index * retro.chunk
            spans[0, index] = neighbour_spans(tuple(tokens[start : start + retro.chunk]))
        return {"neighbours": neighbour_tokens(token_file, spans, retro.chunk)}

    return extra_inputs
