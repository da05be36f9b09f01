"""What T5, RETRO and a vision-language model are given besides the tokens that they go on from."""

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
from mxla.inference.uncached_decode import Given
from mxla.models.inputs import check_values
from mxla.retrieval.database import open_database


def conditioned(ids: list[int], images: Sequence[str], config: Config, tokenizer: Tokenizer) -> tuple[list[int], Given]:
    """The decoder's first tokens, from those of a prompt, and its other inputs."""
    if config.model.family == "decoder":
        return ids, lambda tokens, length: {}
    if config.model.retro:
        return ids, _retrieving(config, tokenizer)
    if encoder := config.model.encoder:
        end = target_end(tokenizer)
        source = np.array([ids + [end] * (config.data.order == "native" and ids[-1] != end)], np.int32)
        ids, inputs = [encoder.start_token or 0], {"encoder_tokens": source, "encoder_padding": 0 * source}
    else:
        ids, inputs = _with_images(ids, images, config, tokenizer)
    check_values(inputs, config.model)
    return ids, lambda tokens, length: inputs


def _with_images(
    ids: list[int], images: Sequence[str], config: Config, tokenizer: Tokenizer
) -> tuple[list[int], dict[str, np.ndarray]]:
    vision, mark = config.model.vision, id_of(tokenizer, IMAGE)
    assert vision is not None and mark is not None
    tiling, paths = Tiling.of(vision), [os.path.expanduser(path) for path in images]
    try:
        grids = list(map(tiling.grid, paths))
        ids = [token for part in tiling.expanded(ids, mark, grids, tokenizer) for token in part]
        tiles = [tile for path, grid in zip(paths, grids, strict=True) for tile in tiles_of(path, grid, vision)]
    except BadEntryError as error:
        raise InputError(f"--image: {error}") from None
    pixels = np.stack(tiles or [np.zeros((vision.image_size, vision.image_size, 3), np.uint8)])
    return ids, {"images": pixels[None], "tiles": np.array([len(tiles)], np.int32)}


def _retrieving(config: Config, tokenizer: Tokenizer) -> Given:
    retro, paths = config.model.retro, config.data.paths
    assert retro is not None
    if len(paths) != 1:
        raise InputError("RETRO retrieves from one database: name it as data.paths=PREFIX.")
    database = open_database(paths[0])
    require_chunk(database.retrieval, retro, paths[0])
    require_tokenizer(database.prefix, tokenizer, config.data.tokenizer)
    file = TokenFile(paths[0], database.indexed, tokenizer.end, config.model.vocabulary)

    @functools.cache
    def found(chunk: tuple[int, ...]) -> np.ndarray:
        return database.spans([tokenizer.decode(chunk)], retro.neighbours)[0]

    def given(tokens: list[int], length: int) -> dict[str, np.ndarray]:
        spans = np.zeros((1, length // retro.chunk, retro.neighbours, 2), np.int64)
        for n in range(len(tokens) // retro.chunk):
            spans[0, n] = found(tuple(tokens[n * retro.chunk : (n + 1) * retro.chunk]))
        return {"neighbours": neighbour_tokens(file, spans, retro.chunk)}

    return given
