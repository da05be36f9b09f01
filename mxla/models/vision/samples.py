"""A vision-language model's training samples: conversations with the tiles of their images, or text without any."""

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

    scores_running_text = False
    packs_all_examples = False

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._vision = _vision_of(config)

    def adapt_reading(self, reading: Reading, path: str, raw: Sequence[File]) -> Reading:
        placeholders = ImagePlaceholders(ImageTiling.of(self._vision), self._vision.images, self._origins(raw))
        return dataclasses.replace(reading, pictures=placeholders)

    def adapt_files(self, source: OpenedSource) -> list[TokenFile]:
        if source.raw:
            return [dataclasses.replace(source.files[0], origins=self._origins(source.raw))]
        if source.has_conversations:
            text = "%s holds tokens already, and so no images: for those, give the conversations themselves"
            _log.warning(text, source.path)
        return source.files

    def _origins(self, raw: Sequence[File]) -> list[tuple[str, str]]:
        """Returns each raw file as a message names it, and the folder in which its images are looked for."""
        folder = self.config.data.image_folder and os.path.expanduser(self.config.data.image_folder)
        return [
            (f"{file}, {unit(file)}", folder or os.path.dirname(file.path if file.local else str(file))) for file in raw
        ]

    def example_rows(self, parts: Sequence[StreamPart]) -> list[Samples]:
        with_images: list[Samples] = [ImageExamples(part, self.config) for part in parts if part.file.origins]
        return with_images + super().example_rows([part for part in parts if not part.file.origins])

    def example_sizes(self, part: StreamPart) -> np.ndarray:
        return _label_counts(example_edges(part)) if part.file.origins else super().example_sizes(part)

    def sample_transform(self, tokenizer: Tokenizer) -> SampleTransform:
        """Gives a row without images its empty tiles."""
        no_images = {"images": blank_tiles(self._vision, self._vision.slots), "tiles": np.array(0)}
        return lambda row, index: row._replace(others=row.others or no_images)

    def read_samples(self, read: Callable[[int], Sample], indices: Iterable[int]) -> list[Sample]:
        """Reads in threads, by which the decoding of images gains."""
        with ThreadPoolExecutor() as pool:
            return list(pool.map(read, indices))


class ImageExamples(PrefixedExamples):
    """One row for each example whose prefix is a header that lists image files. The files are read with the row."""

    def _limits(self, edges: np.ndarray) -> list[LengthLimit]:
        return [LengthLimit("train.seq_len", self._config.train.seq_len, _label_counts(edges))]

    def _can_truncate(self, start: int, stop: int) -> bool:
        """All of an example's image tokens and at least one label must remain."""
        cut = start + self._config.train.seq_len
        keeps_images = _vision_of(self._config).image_token not in self._whole.read(cut, stop)
        return keeps_images and bool(self._whole.trained(start + 1, cut + 1).any())

    def row(self, index: int) -> Sample:
        vision = _vision_of(self._config)
        start, header_stop, stop = self._edges[index].tolist()
        stop = min(stop, header_stop + self._config.train.seq_len + 1)
        header = self._whole.read(start, header_stop)
        ids = self._whole.read(header_stop, stop)
        file, line, images = read_image_header(header)
        where, folder = self._file.origins[file]
        loss_mask = self._whole.trained(header_stop + 1, stop)
        pixels = blank_tiles(vision, vision.slots)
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


def blank_tiles(vision: VisionConfig, count: int) -> np.ndarray:
    """Returns `count` black tiles, as uint8 [tiles, height, width, 3]."""
    return np.zeros((count, vision.image_size, vision.image_size, 3), np.uint8)


def _vision_of(config: Config) -> VisionConfig:
    assert config.model.vision is not None
    return config.model.vision


def _label_counts(edges: np.ndarray) -> np.ndarray:
    """Counts the labels of the examples at these `example_edges`: all tokens after the header but the first."""
    return edges[:, 2] - edges[:, 1] - 1
