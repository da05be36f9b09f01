"""The images of an entry: where it names them, and what its tokens become."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import Any

from mxla.data.chat.conversations import BadEntryError
from mxla.data.images.tiling import Tiling
from mxla.data.readers.entries import IMAGE_KEYS, find_key
from mxla.data.sampling.examples import as_note
from mxla.data.tokenizers.special_tokens import IMAGE, id_of
from mxla.data.tokenizers.tokenizer import Tokenizer

type Spans = list[tuple[int, int]]


def without_images(entry: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The entry with `<image>` for each part of a message that is one, and the paths in their order."""
    listed: list[Any] = []
    within: list[Any] = []
    for key in IMAGE_KEYS:
        if value := entry.get(find_key(list(entry), key) or key):
            listed += value if isinstance(value, list) else [value]

    def as_text(part: Any) -> Any:
        if not (isinstance(part, dict) and part.get("type") in ("image", "image_url")):
            return part
        for value in filter(None, map(part.get, ("image", "path", "url", "image_url"))):
            within.append(value.get("url") if isinstance(value, dict) else value)
        return {"type": "text", "text": IMAGE + "\n"}

    def marked(turn: Any) -> Any:
        parts = turn.get("content") if isinstance(turn, dict) else None
        return turn | {"content": list(map(as_text, parts))} if isinstance(parts, list) else turn

    entry = {key: list(map(marked, value)) if isinstance(value, list) else value for key, value in entry.items()}
    if listed and within and listed != within:
        raise BadEntryError("it names images both in its messages and beside them: keep one list.")
    for path in within or listed:
        if not isinstance(path, str) or "://" in path or path.startswith("data:"):
            raise BadEntryError(f"an image is given by its file's path, not as {str(path)[:60]!r}. Save it as a file.")
    return entry, within or listed


@dataclasses.dataclass(frozen=True)
class Pictures:
    tiling: Tiling
    most: int
    origins: Sequence[tuple[str, str]]  # Each raw file as a message names it, and the folder of its images.

    def placed(
        self, ids: list[int], trained: Spans, paths: Sequence[str], where: str, line: int, tokenizer: Tokenizer
    ) -> tuple[list[int], Spans, list[int]]:
        """The example with each `<image>` as its tiles' tokens, and its note."""
        mark, file = id_of(tokenizer, IMAGE), next(n for n, origin in enumerate(self.origins) if origin[0] == where)
        assert mark is not None
        if len(paths) > self.most:
            raise BadEntryError(f"it has {len(paths)} images, but model.vision.images={self.most}: raise that.")
        if any(mark in ids[a:b] for a, b in trained):
            raise BadEntryError("<image> stands in a reply, but the model cannot write images.")
        grids = [self.tiling.grid(os.path.join(self.origins[file][1], path)) for path in paths]
        parts = self.tiling.expanded(ids, mark, grids, tokenizer)
        places = [0, *itertools.accumulate(map(len, parts))]
        note = as_note(file, line, list(zip(paths, grids, strict=True)))
        return list(itertools.chain(*parts)), [(places[a], places[b]) for a, b in trained], note
