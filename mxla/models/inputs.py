"""The inputs that each family takes besides its tokens: their shapes, their defaults and their checks."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mxla.config.families import VisionConfig
from mxla.config.model import ModelConfig
from mxla.errors import InputError

# The inputs that have no default. Each has one dimension that no weight fixes, which may vary outside training.
_FREE_DIMENSION = {"encoder_tokens": 1, "neighbours": 2, "images": 1}


def shapes_of(config: ModelConfig, length: int) -> dict[str, tuple[int, ...]]:
    """Returns the shape of one row of each of the family's inputs, in training on sequences of `length` tokens."""
    if encoder := config.encoder:
        return dict.fromkeys(("encoder_tokens", "encoder_padding"), (encoder.seq_len,))
    if retro := config.retro:
        return {"neighbours": (length // retro.chunk, retro.neighbours, 2 * retro.chunk)}
    if vision := config.vision:
        return {"images": (vision.slots, vision.image_size, vision.image_size, 3), "tiles": ()}
    return {"token_types": (length,)} if config.bert else {}


def blank_inputs(config: ModelConfig, rows: int, length: int) -> dict[str, np.ndarray]:
    """Returns zeros for each of the family's inputs, with the shapes and types of training."""
    shapes = shapes_of(config, length).items()
    return {name: np.zeros((rows, *shape), np.uint8 if name == "images" else np.int32) for name, shape in shapes}


def family_inputs(given: Mapping[str, Any], config: ModelConfig, *, fixed: bool) -> dict[str, Any]:
    """Picks the family's inputs from a batch, fills in their defaults and checks their shapes.

    If `fixed`, they must have the shapes of training. Otherwise the encoder's length, the number of neighbours and the
    number of tiles are free, and a vision-language model may be given text alone.
    """
    rows, length = given["tokens"].shape
    if config.retro and length % config.retro.chunk:
        raise InputError(f"The {length} tokens of a row must be whole chunks of {config.retro.chunk}: pad them.")
    inputs: dict[str, Any] = {}
    for name, shape in shapes_of(config, length).items():
        if name == "images" and name not in given and not fixed:
            given = {name: np.zeros((rows, 1, *shape[1:]), np.uint8), "tiles": np.zeros(rows, np.int32), **given}
        if name in _FREE_DIMENSION and name not in given:
            raise InputError(f"This model needs `{name}` beside its tokens, of a shape such as {(rows, *shape)}.")
        if name == "encoder_padding":
            shape = inputs["encoder_tokens"].shape[1:]
        array = given[name] if name in given else np.zeros((rows, *shape), np.int32)
        expected = [rows, *shape]
        if not fixed and name in _FREE_DIMENSION and array.ndim == len(expected):
            free = _FREE_DIMENSION[name]
            expected[free] = max(array.shape[free], 1)
        if array.shape != tuple(expected):
            raise InputError(f"The {name} have the shape {array.shape}, but the model needs {tuple(expected)}.")
        inputs[name] = array
    if config.vision:
        inputs["tiles"] = _tile_counts(given, inputs["images"], config.vision, fixed=fixed)
    return inputs


def _tile_counts(given: Mapping[str, Any], images: Any, vision: VisionConfig, *, fixed: bool) -> Any:
    """Returns how many tiles of each row are used, by default as many as the row has image tokens for.

    Unless the inputs are being traced, it checks that the image tokens and the images agree.
    """
    if images.dtype != np.uint8:
        raise InputError(f"The images are {images.dtype}: give their uint8 pixels, which are normalised here.")
    if vision.image_token is None:
        raise InputError("Set model.vision.image_token to the id that stands for an image's tokens.")
    image_tokens = (given["tokens"] == vision.image_token).sum(axis=1)
    tiles = given.get("tiles", -(-image_tokens // vision.tile_tokens))
    if isinstance(image_tokens, jax.core.Tracer) or isinstance(tiles, jax.core.Tracer):
        return tiles
    slots = images.shape[1]
    _check_tiles(np.asarray(image_tokens), np.asarray(tiles), slots, vision.tile_tokens)
    if not fixed and "tiles" not in given:
        most = int(tiles.max())
        if most < slots:
            raise InputError(
                f"The images have {slots} tiles a row, but the image tokens take at most {most}, "
                f"at {vision.tile_tokens} each. Add the tokens, or say with `tiles` how many are used."
            )
    return tiles


def _check_tiles(image_tokens: np.ndarray, tiles: np.ndarray, slots: int, tile_tokens: int) -> None:
    bad_rows = np.flatnonzero((image_tokens < tiles * tile_tokens) | (tiles > slots) | (tiles < 0))
    if len(bad_rows):
        row = bad_rows[0]
        raise InputError(
            f"Row {row} has {image_tokens[row]} image tokens, which do not match its images: "
            f"each tile takes {tile_tokens}, and there are {slots} tiles at most."
        )


def check_values(inputs: Mapping[str, np.ndarray], config: ModelConfig) -> None:
    """Refuses ids that no table holds, which JAX would silently clamp, and padding that no mask can express."""
    limits = dict.fromkeys(
        ("tokens", "labels", "encoder_tokens", "neighbours"), ("model.vocab_size", config.vocabulary)
    )
    limits["positions"] = ("model.max_positions", config.max_positions or 0)
    limits["token_types"] = ("model.bert.token_types", max(config.bert.token_types, 1) if config.bert else 0)
    for name, (setting, limit) in limits.items():
        ids = inputs.get(name)
        if ids is not None:
            _check_ids(name, ids, setting, limit)
    if "encoder_tokens" in inputs and config.max_positions:
        count = inputs["encoder_tokens"].shape[1]
        if count > config.max_positions:
            raise InputError(f"The encoder is given {count:,} tokens, but has only {config.max_positions:,} positions.")
    name = "padding" if config.bert else "encoder_padding"
    if name in inputs:
        edges = np.diff(inputs[name] == 0, axis=1, prepend=False, append=False).sum(axis=1)  # Two for each real run.
        if (edges > 2).any():
            raise InputError(f"The {name} is true between real tokens. It must be true at a row's ends only.")


def _check_ids(name: str, ids: np.ndarray, setting: str, limit: int) -> None:
    """Refuses ids that are not integers from 0 to `limit` - 1. A `limit` of 0 allows any integer."""
    if not np.issubdtype(ids.dtype, np.integer):
        raise InputError(f"The {name} must be integers, not {ids.dtype}.")
    if not limit or (ids.min() >= 0 and ids.max() < limit):
        return
    ids = ids.reshape(len(ids), -1)
    row, place = np.argwhere((ids < 0) | (ids >= limit))[0]
    if name == "labels" and ids[row, place] < 0:
        remedy = "Mask such targets with loss_mask."
    else:
        remedy = f"Correct the data, or raise {setting}."
    raise InputError(
        f"The {name} hold {ids[row, place]} at row {row}, position {place}, outside 0 to {limit - 1}. {remedy}"
    )
