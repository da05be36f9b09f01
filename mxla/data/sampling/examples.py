"""Rows of one supervised example each, where the example's first sequence is a prefix that the decoder does not read.

For T5 the prefix is the encoder's text. For a vision-language model it is a header that lists the example's image
files, so that the token cache holds all of an example.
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
from mxla.data.store.stream import Stream, StreamPart
from mxla.errors import InputError

_log = logging.getLogger(__name__)


def image_header(file: int, line: int, images: Sequence[Any]) -> list[int]:
    """Encodes an example's raw file, line and images as token ids. An image is its path and its grid.

    The ids are the half bytes of a JSON text, since every vocabulary has the ids 0 to 15.
    """
    return [int(digit, 16) for digit in json.dumps([file, line, images], separators=(",", ":")).encode().hex()]


def _read_image_header(ids: np.ndarray) -> Any:
    """Decodes `image_header`'s ids into the file's number, the line and the images."""
    return json.loads((16 * ids[::2] + ids[1::2]).astype(np.uint8).tobytes())


def example_edges(part: StreamPart) -> np.ndarray:
    """Returns token offsets [example, 3]: each example's start, its prefix's stop, and its own stop."""
    indexed = part.file.indexed
    firsts = indexed.documents[:-1]
    edges = np.stack([indexed.offsets(sequences) for sequences in (firsts, firsts + 1, indexed.documents[1:])], axis=1)
    return edges[(edges[:, 0] >= part.start) & (edges[:, 0] < part.stop)]


def decoder_sizes(edges: np.ndarray, config: Config) -> np.ndarray:
    """Counts each example's labels. T5's decoder also predicts its first token."""
    return edges[:, 2] - edges[:, 1] - (0 if config.model.encoder else 1)


class PrefixedExamples:
    """One row for each example of the part. `data.overlong` decides about those that do not fit."""

    def __init__(self, part: StreamPart, config: Config) -> None:
        self._file = part.file
        self._config = config
        self._whole = Stream.of([part.file])
        encoder = config.model.encoder
        policy = config.data.overlong
        edges = example_edges(part)
        limits = [("train.seq_len", config.train.seq_len, decoder_sizes(edges, config))]
        if encoder:
            limits.append(("model.encoder.seq_len", encoder.seq_len, edges[:, 1] - edges[:, 0]))
        self.left_out = []
        kept = np.ones(len(edges), bool)
        for setting, limit, sizes in limits:
            long = kept & (sizes > limit)
            kept[long] = [
                policy == "truncate" and self._can_truncate(start, stop) for start, stop in edges[long, 1:].tolist()
            ]
            self.left_out += overlong(part.file.name, setting, limit, sizes[long], policy, int(kept[long].sum()))
        self._edges = edges[kept]
        self.size = len(self._edges)

    def _can_truncate(self, start: int, stop: int) -> bool:
        """Whether an example may be truncated: with images, all their tokens and a label must remain."""
        if (vision := self._config.model.vision) is None:
            return True
        cut = start + self._config.train.seq_len
        keeps_images = vision.image_token not in self._whole.read(cut, stop)
        return keeps_images and bool(self._whole.trained(start + 1, cut + 1).any())

    def row(self, index: int) -> Sample:
        start, prefix_stop, stop = self._edges[index].tolist()
        encoder = self._config.model.encoder
        stop = min(stop, prefix_stop + self._config.train.seq_len + (0 if encoder else 1))
        prefix, ids = self._whole.read(start, prefix_stop), self._whole.read(prefix_stop, stop)
        if encoder:
            text = prefix.tolist()
            del text[encoder.seq_len - 1 : -1]  # A truncated text keeps its end token.
            return translation(text, ids.tolist(), self._config)
        vision = self._config.model.vision
        assert vision is not None
        file, line, images = _read_image_header(prefix)
        where, folder = self._file.origins[file]
        loss_mask = self._whole.trained(prefix_stop + 1, stop)
        pixels = np.zeros((vision.slots, vision.image_size, vision.image_size, 3), np.uint8)
        count = 0
        try:
            for path, grid in images:
                tiles = tiles_of(os.path.join(folder, path), grid, vision)
                pixels[count : count + len(tiles)] = tiles
                count += len(tiles)
        except BadEntryError as error:
            if not self._config.data.skip_bad_lines:
                raise InputError(f"{where} {line}: {error} Mend the file, and the same command goes on.") from None
            _log.warning("skipped %s %d: %s", where, line, error)
            loss_mask[:] = False
        others = {"images": pixels, "tiles": np.array(count)}
        return Sample(ids[:-1], ids[1:], loss_mask, np.zeros_like(loss_mask), others)
