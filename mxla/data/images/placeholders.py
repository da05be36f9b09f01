"""Finds the images that a dataset entry names, and expands each `<image>` into its placeholder tokens.

This is part of tokenizing a vision-language dataset. An *entry* is one record of a raw file, such as a line of a
.jsonl, and an *example* is its tokenized form. An image is cut into a *grid* (columns, rows) of tiles, and each tile
takes a fixed number of placeholder tokens, whose embeddings the vision encoder's output replaces. Token files hold no
pixels: an example has a *header* that names its image files, which are read during training.
"""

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

type TokenSpans = list[tuple[int, int]]  # The start and stop of each range of tokens.


def without_images(entry: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the entry with `<image>` in place of each image part of a message, and the image paths in order.

    An entry may name its images in its messages' content parts, or beside them under `image` or `images`. Raises
    `BadEntryError` if it does both and the lists differ, or if an image is not a path, such as a URL or inline data.
    """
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
    """Encodes as token ids where an example comes from, and its images.

    `file` is the raw file's index, `line` the entry's line in it, and each image is its path and its grid. The ids are
    the half bytes of a JSON text, since every vocabulary has the ids 0 to 15.
    """
    return [int(digit, 16) for digit in json.dumps([file, line, images], separators=(",", ":")).encode().hex()]


def read_image_header(ids: np.ndarray) -> Any:
    """Decodes `image_header`'s ids into the file's number, the line and the images."""
    return json.loads((16 * ids[::2] + ids[1::2]).astype(np.uint8).tobytes())


@dataclasses.dataclass(frozen=True)
class ImagePlaceholders:
    """Expands the images of an example into tokens. The fields are part of the token cache's key."""

    tiling: ImageTiling
    most: int  # The most images that an example may have.
    origins: Sequence[tuple[str, str]]  # Each raw file's name, as in error messages, and the folder of its images.

    def placed(
        self, ids: list[int], trained: TokenSpans, paths: Sequence[str], where: str, line: int, tokenizer: Tokenizer
    ) -> tuple[list[int], TokenSpans, list[int]]:
        """Replaces each `<image>` in an example's `ids` with its tiles' tokens.

        `trained` has the spans of `ids` that have a loss, and `paths` the image files. `where` is the raw file's name
        in `origins`, and `line` the entry's line in it. Returns the new ids, the spans moved to match, and the header.

        Each image file is opened to choose its grid. Raises `BadEntryError` if one cannot be read, if there are more
        than `most` or not one for each `<image>`, or if an `<image>` lies in a trained span.
        """
        image_id = id_of(tokenizer, IMAGE)
        file = next(number for number, (name, _) in enumerate(self.origins) if name == where)
        _, image_folder = self.origins[file]
        assert image_id is not None
        if len(paths) > self.most:
            raise BadEntryError(f"it has {len(paths)} images, but model.vision.images={self.most}: raise that.")
        if any(image_id in ids[start:stop] for start, stop in trained):
            raise BadEntryError("<image> stands in a reply, but the model cannot write images.")
        grids = [self.tiling.grid(os.path.join(image_folder, path)) for path in paths]
        parts = self.tiling.expanded(ids, image_id, grids, tokenizer)  # For each of `ids`, the ids that replace it.
        offsets = [0, *itertools.accumulate(map(len, parts))]
        header = image_header(file, line, list(zip(paths, grids, strict=True)))
        return list(itertools.chain(*parts)), [(offsets[start], offsets[stop]) for start, stop in trained], header
