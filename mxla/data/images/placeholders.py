"""Finds the images that a dataset entry names, and expands each `<image>` into its placeholder tokens."""

import dataclasses
import itertools
import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mxla.data.chat.conversations import BadEntryError
from mxla.data.images.tiling import ImageTiling
from mxla.data.readers.entries import IMAGE_KEYS, find_key
from mxla.data.tokenizers.special_tokens import IMAGE, id_of
from mxla.data.tokenizers.tokenizer import Tokenizer

type TokenSpans = list[tuple[int, int]]


def without_images(entry: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the entry with `<image>` in place of each image part of a message, and the image paths in order."""
    beside_messages: list[Any] = []
    in_messages: list[Any] = []
    for key in IMAGE_KEYS:
        if value := entry.get(find_key(list(entry), key) or key):
            beside_messages += value if isinstance(value, list) else [value]

    def as_text(part: Any) -> Any:
        if not (isinstance(part, dict) and part.get("type") in ("image", "image_url")):
            return part
        for value in filter(None, map(part.get, ("image", "path", "url", "image_url"))):
            in_messages.append(value.get("url") if isinstance(value, dict) else value)
        return {"type": "text", "text": IMAGE + "\n"}

    def with_text_parts(turn: Any) -> Any:
        parts = turn.get("content") if isinstance(turn, dict) else None
        return turn | {"content": list(map(as_text, parts))} if isinstance(parts, list) else turn

    entry = {
        key: list(map(with_text_parts, value)) if isinstance(value, list) else value for key, value in entry.items()
    }
    if beside_messages and in_messages and beside_messages != in_messages:
        raise BadEntryError("it names images both in its messages and beside them: keep one list.")
    for path in in_messages or beside_messages:
        if not isinstance(path, str) or "://" in path or path.startswith("data:"):
            raise BadEntryError(f"an image is given by its file's path, not as {str(path)[:60]!r}. Save it as a file.")
    return entry, in_messages or beside_messages


def image_header(file: int, line: int, images: Sequence[Any]) -> list[int]:
    """Encodes an example's raw file, line and images as token ids. An image is its path and its grid.

    The ids are the half bytes of a JSON text, since every vocabulary has the ids 0 to 15.
    """
    return [int(digit, 16) for digit in json.dumps([file, line, images], separators=(",", ":")).encode().hex()]


def read_image_header(ids: np.ndarray) -> Any:
    """Decodes `image_header`'s ids into the file's number, the line and the images."""
    return json.loads((16 * ids[::2] + ids[1::2]).astype(np.uint8).tobytes())


@dataclasses.dataclass(frozen=True)
class ImagePlaceholders:
    """Expands the images of an example into tokens. The fields are part of the token cache's key."""

    tiling: ImageTiling
    most: int  # Images in an example.
    origins: Sequence[tuple[str, str]]  # Each raw file as a message names it, and the folder of its images.

    def placed(
        self, ids: list[int], trained: TokenSpans, paths: Sequence[str], where: str, line: int, tokenizer: Tokenizer
    ) -> tuple[list[int], TokenSpans, list[int]]:
        """Replaces each `<image>` with its tiles' tokens.

        Returns the new ids, the `trained` spans moved to match, and the header that lists the image files.
        """
        image_id = id_of(tokenizer, IMAGE)
        file = next(number for number, (name, _) in enumerate(self.origins) if name == where)
        assert image_id is not None
        if len(paths) > self.most:
            raise BadEntryError(f"it has {len(paths)} images, but model.vision.images={self.most}: raise that.")
        if any(image_id in ids[start:stop] for start, stop in trained):
            raise BadEntryError("<image> stands in a reply, but the model cannot write images.")
        grids = [self.tiling.grid(os.path.join(self.origins[file][1], path)) for path in paths]
        parts = self.tiling.expanded(ids, image_id, grids, tokenizer)
        offsets = [0, *itertools.accumulate(map(len, parts))]
        header = image_header(file, line, list(zip(paths, grids, strict=True)))
        return list(itertools.chain(*parts)), [(offsets[start], offsets[stop]) for start, stop in trained], header
