"""Rows of one example each, whose first sequence is no part of the decoder's text.

For T5 it is the encoder's text. With images it is a note of their files, so that one cache holds all of an example.
"""

import json
import logging
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from mxla.config import Config
from mxla.data.chat.conversations import BadEntryError
from mxla.data.images.tiling import tiles_of
from mxla.data.sampling.masking import translation
from mxla.data.sampling.rows import Sample, overlong
from mxla.data.store.stream import Part, Stream
from mxla.errors import InputError

_log = logging.getLogger(__name__)


def as_note(file: int, line: int, images: Sequence[Any]) -> list[int]:
    """In half bytes, which every vocabulary has ids for. An image is its path and its grid."""
    return [int(digit, 16) for digit in json.dumps([file, line, images], separators=(",", ":")).encode().hex()]


def _from_note(ids: np.ndarray) -> Any:
    return json.loads((16 * ids[::2] + ids[1::2]).astype(np.uint8).tobytes())


def example_edges(part: Part) -> np.ndarray:
    """For each example: where it starts, where its first sequence stops, and where it stops."""
    indexed = part.file.indexed
    firsts = indexed.documents[:-1]
    edges = np.stack([indexed.offsets(x) for x in (firsts, firsts + 1, indexed.documents[1:])], axis=1)
    return edges[(edges[:, 0] >= part.start) & (edges[:, 0] < part.stop)]


def decoder_sizes(edges: np.ndarray, config: Config) -> np.ndarray:
    """Each example's labels. T5's decoder also predicts its first token."""
    return edges[:, 2] - edges[:, 1] - (0 if config.model.encoder else 1)


class Examples:
    def __init__(self, part: Part, config: Config) -> None:
        self._file, self._config, self._whole = part.file, config, Stream.of([part.file])
        encoder, policy, edges = config.model.encoder, config.data.overlong, example_edges(part)
        limits = [("train.seq_len", config.train.seq_len, decoder_sizes(edges, config))]
        if encoder:
            limits.append(("model.encoder.seq_len", encoder.seq_len, edges[:, 1] - edges[:, 0]))
        self.left_out, kept = [], np.ones(len(edges), bool)
        for setting, limit, sizes in limits:
            long = kept & (sizes > limit)
            kept[long] = [policy == "truncate" and self._can_truncate(*x) for x in edges[long, 1:].tolist()]
            self.left_out += overlong(part.file.name, setting, limit, sizes[long], policy, int(kept[long].sum()))
        self._edges = edges[kept]
        self.size = len(self._edges)

    def _can_truncate(self, start: int, stop: int) -> bool:
        """With images, the row must keep all their places and a trained token."""
        if (vision := self._config.model.vision) is None:
            return True
        cut = start + self._config.train.seq_len
        keeps_images = vision.image_token not in self._whole.read(cut, stop)
        return keeps_images and bool(self._whole.trained(start + 1, cut + 1).any())

    def row(self, index: int) -> Sample:
        start, middle, stop = self._edges[index].tolist()
        encoder = self._config.model.encoder
        stop = min(stop, middle + self._config.train.seq_len + (0 if encoder else 1))
        head, ids = self._whole.read(start, middle), self._whole.read(middle, stop)
        if encoder:
            text = head.tolist()
            del text[encoder.seq_len - 1 : -1]  # A truncated text keeps its end token.
            return translation(text, ids.tolist(), self._config)
        vision, (file, line, images) = self._config.model.vision, _from_note(head)
        assert vision is not None
        live, (where, folder) = self._whole.trained(middle + 1, stop), self._file.origins[file]
        pixels, count = np.zeros((vision.slots, vision.image_size, vision.image_size, 3), np.uint8), 0
        try:
            for path, grid in images:
                tiles = tiles_of(os.path.join(folder, path), grid, vision)
                pixels[count : count + len(tiles)], count = tiles, count + len(tiles)
        except BadEntryError as error:
            if not self._config.data.skip_bad_lines:
                raise InputError(f"{where} {line}: {error} Mend the file, and the same command goes on.") from None
            _log.warning("skipped %s %d: %s", where, line, error)
            live[:] = False
        return Sample(ids[:-1], ids[1:], live, np.zeros_like(live), {"images": pixels, "tiles": np.array(count)})
