"""A vision-language model's training samples: conversations with the tiles of their images, or text without any.

A tile is one square input of the vision encoder, and an image is cut into one or more. A row (one sample) has room for
`vision.tiles_per_sample` tiles. Raw files are the user's JSON or Parquet files, and token files are the .bin and .idx
made from them. There each example begins with a header that lists its image files, whose pixels are read only with the
row. A `StreamPart` is a range of tokens in one token file, which has `origins` only if its examples have such headers.

A row's extra inputs are `images`, its tiles filled up with black ones, and `tiles`, the number of real ones.
`family.py` declares both names, and `architecture.py` reads them.
"""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mxla.config import Config
from mxla.config.families import VisionConfig
from mxla.data.chat.conversations import BadEntryError
from mxla.data.images.placeholders import ImagePlaceholders, read_image_header
from mxla.data.images.tiling import ImageTiling, tiles_of
from mxla.data.readers.entries import unit
from mxla.data.readers.files import File
from mxla.data.sampling.builder import OpenedSource, SampleBuilder, SampleTransform
from mxla.data.sampling.examples import LengthLimit, PrefixedExamples, example_edges
from mxla.data.sampling.rows import Sample, Samples
from mxla.data.store.documents import Reading
from mxla.data.store.stream import StreamPart, TokenFile
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError

_log = logging.getLogger(__name__)


class VisionSampleBuilder(SampleBuilder):
    """Makes one sample from each example of a raw file, with its images. All other data is read as for a decoder."""

    scores_running_text = False  # The loss is not that of a whole text, so bits per byte have no meaning.
    packs_all_examples = False  # An example with an image header never shares its row.

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._vision = _vision_of(config)

    def adapt_reading(self, reading: Reading, path: str, raw: Sequence[File]) -> Reading:
        """Returns the options for tokenizing the `raw` files, set to expand each `<image>` and to write headers."""
        placeholders = ImagePlaceholders(ImageTiling.of(self._vision), self._vision.images, self._origins(raw))
        return dataclasses.replace(reading, pictures=placeholders)

    def adapt_files(self, source: OpenedSource) -> list[TokenFile]:
        """Returns the token files of one of `data.paths`, with `origins` if they were made from raw files."""
        if source.raw:
            return [dataclasses.replace(source.files[0], origins=self._origins(source.raw))]
        if source.has_conversations:
            text = "%s holds tokens already, and so no images: for those, give the conversations themselves"
            _log.warning(text, source.path)
        return source.files

    def _origins(self, raw: Sequence[File]) -> list[tuple[str, str]]:
        """Returns for each raw file the prefix of its error messages ("a.jsonl, line") and the folder of its images.

        `ImagePlaceholders.placed` finds a file by that prefix, so it must be spelled as in `store/prepare.py`. A header
        stores the file's index in this list.
        """
        folder = self.config.data.image_folder and os.path.expanduser(self.config.data.image_folder)
        return [
            (f"{file}, {unit(file)}", folder or os.path.dirname(file.path if file.local else str(file))) for file in raw
        ]

    def example_rows(self, parts: Sequence[StreamPart]) -> list[Samples]:
        """Returns the sets of rows of these examples: first those with headers, then the others as for a decoder."""
        with_images: list[Samples] = [ImageExamples(part, self.config) for part in parts if part.file.origins]
        return with_images + super().example_rows([part for part in parts if not part.file.origins])

    def example_sizes(self, part: StreamPart) -> np.ndarray:
        """Returns the `train.seq_len` that each of the part's examples needs. A header takes no room in a row."""
        return _label_counts(example_edges(part)) if part.file.origins else super().example_sizes(part)

    def sample_transform(self, tokenizer: Tokenizer) -> SampleTransform:
        """Returns a function that gives a text-only row blank tiles, so that all rows have the same fields."""
        no_images = {"images": blank_tiles(self._vision, self._vision.tiles_per_sample), "tiles": np.array(0)}
        return lambda row, index: row._replace(extra_inputs=row.extra_inputs or no_images)

    def read_samples(self, read: Callable[[int], Sample], indices: Iterable[int]) -> list[Sample]:
        """Returns `read(index)` for each index, in order. It uses threads, which speed up the decoding of images."""
        with ThreadPoolExecutor() as pool:
            return list(pool.map(read, indices))


class ImageExamples(PrefixedExamples):
    """One row for each example that begins with an image header. The image files are read with the row.

    From the base class, `_whole` is the token file as one stream, and `_edges` has three token offsets in it for each
    example: its start, its header's end and its own end.
    """

    def _limits(self, edges: np.ndarray) -> list[LengthLimit]:
        """Returns the one length limit of these examples: their labels must fit in `train.seq_len`."""
        return [LengthLimit("train.seq_len", self._config.train.seq_len, _label_counts(edges))]

    def _can_truncate(self, start: int, stop: int) -> bool:
        """Whether the example whose text spans these offsets keeps all image tokens and a trained label when cut."""
        cut = start + self._config.train.seq_len
        keeps_images = _vision_of(self._config).image_token not in self._whole.read(cut, stop)
        return keeps_images and bool(self._whole.trained(start + 1, cut + 1).any())

    def row(self, index: int) -> Sample:
        """Reads one example and its images. With `data.skip_bad_lines`, a bad image gives a row without a loss."""
        vision = _vision_of(self._config)
        start, header_stop, stop = self._edges[index].tolist()
        stop = min(stop, header_stop + self._config.train.seq_len + 1)
        header = self._whole.read(start, header_stop)
        ids = self._whole.read(header_stop, stop)
        file_number, line, images = read_image_header(header)
        where, folder = self._file.origins[file_number]
        loss_mask = self._whole.trained(header_stop + 1, stop)
        pixels = blank_tiles(vision, vision.tiles_per_sample)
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
        extra_inputs = {"images": pixels, "tiles": np.array(count)}
        return Sample(ids[:-1], ids[1:], loss_mask, ends=np.zeros_like(loss_mask), extra_inputs=extra_inputs)


def blank_tiles(vision: VisionConfig, count: int) -> np.ndarray:
    """Returns `count` black tiles, as uint8 [tiles, height, width, 3]."""
    return np.zeros((count, vision.image_size, vision.image_size, 3), np.uint8)


def _vision_of(config: Config) -> VisionConfig:
    assert config.model.vision is not None
    return config.model.vision


def _label_counts(edges: np.ndarray) -> np.ndarray:
    """Counts the labels of the examples at these `example_edges`: all tokens after the header but the first."""
    return edges[:, 2] - edges[:, 1] - 1
