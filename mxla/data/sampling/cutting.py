"""Chooses how a token stream is cut into rows for each model family, and how a row becomes a finished sample."""

from collections.abc import Callable

import numpy as np

from mxla.config import Config
from mxla.data.sampling.examples import PrefixedExamples, decoder_sizes, example_edges
from mxla.data.sampling.masked_order import Passages
from mxla.data.sampling.masking import Masker, room
from mxla.data.sampling.native_order import ConcatSamples
from mxla.data.sampling.neighbours import RetroSamples
from mxla.data.sampling.rows import PackedExamples, PackedText, Sample, Samples
from mxla.data.store.stream import Stream, StreamPart
from mxla.data.tokenizers.tokenizer import Tokenizer


def cut_into_rows(stream: Stream, config: Config, *, partial: bool) -> Samples:
    """Cuts the stream into unshuffled rows. Packed text drops a last row that is not full, unless `partial`."""
    data, model = config.data, config.model
    seq_len = config.train.seq_len
    if model.retro:
        hides = data.reader_version > 1
        return ConcatSamples([RetroSamples(part, model.retro, seq_len, hides_held_out=hides) for part in stream.parts])
    if packs_text(stream, config):
        return PackedText(stream, seq_len, data.mask_end_loss, partial=partial)
    if not stream.supervised:
        return Passages(stream, room(config)) if model.masked else PackedExamples(stream, seq_len, fill=1)
    sets: list[Samples] = [PrefixedExamples(part, config) for part in stream.parts if _is_prefixed(part, config)]
    plain = Stream(part for part in stream.parts if not _is_prefixed(part, config))
    if plain.parts:
        fill = min(data.pack_tokens or seq_len, seq_len) if data.packing else 1
        sets.append(PackedExamples(plain, seq_len, fill=fill, policy=data.overlong))
    return ConcatSamples(sets)


def _is_prefixed(part: StreamPart, config: Config) -> bool:
    """Whether each supervised example of the part begins with T5's encoder text or with a header that lists images."""
    return bool(config.model.encoder or part.file.origins)


def packs_text(stream: Stream, config: Config) -> bool:
    """Whether the stream's rows are windows of `train.seq_len` tokens."""
    return config.data.packing and not (stream.supervised or config.model.masked or config.model.retro)


def longest_example(stream: Stream, config: Config) -> int:
    """Returns the smallest `train.seq_len` in which all of the stream's examples fit, or 0 for plain text."""
    if not stream.supervised:
        return 0
    longest = 0
    for part in stream.parts:
        if _is_prefixed(part, config):
            sizes = decoder_sizes(example_edges(part), config)
        else:
            sizes = np.diff(Stream([part]).document_edges()) - 1
        longest = max(longest, int(sizes.max(initial=0)))
    return longest


def sample_transform(config: Config, tokenizer: Tokenizer) -> Callable[[Sample, int], Sample]:
    """Returns the function that finishes a row, given the row and its index in the sample order.

    For BERT and T5 it masks a passage. For a vision-language model it gives plain text its empty tiles.
    """
    if config.model.masked:
        masker = Masker(config, tokenizer)
        return lambda row, index: row if row.others else masker.of_passage(row, index)
    if vision := config.model.vision:
        shape = vision.slots, vision.image_size, vision.image_size, 3
        empty = {"images": np.zeros(shape, np.uint8), "tiles": np.array(0)}
        return lambda row, index: row._replace(others=row.others or empty)
    return lambda row, index: row
