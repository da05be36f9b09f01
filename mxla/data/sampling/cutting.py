"""How each family of models cuts a stream into rows, and what a row gets once its place in the order is known."""

from collections.abc import Callable

import numpy as np

from mxla.config import Config
from mxla.data.sampling.examples import Examples, decoder_sizes, example_edges
from mxla.data.sampling.masked_order import Passages
from mxla.data.sampling.masking import Masker, room
from mxla.data.sampling.native_order import Chain
from mxla.data.sampling.neighbours import Retrieved
from mxla.data.sampling.rows import PackedExamples, PackedText, Sample, Samples
from mxla.data.store.stream import Stream
from mxla.data.tokenizers.tokenizer import Tokenizer


def cut_into_rows(stream: Stream, config: Config, *, partial: bool) -> Samples:
    """Every token, in the stream's order. Packed text leaves out its tail, unless `partial`."""
    data, length, model = config.data, config.train.seq_len, config.model
    if model.retro:
        hides = data.reader_version > 1
        return Chain([Retrieved(part, model.retro, length, hides_held_out=hides) for part in stream.parts])
    if packs_text(stream, config):
        return PackedText(stream, length, data.mask_end_loss, partial=partial)
    if not stream.supervised:
        return Passages(stream, room(config)) if model.masked else PackedExamples(stream, length, fill=1)
    sets: list[Samples] = [Examples(part, config) for part in stream.parts if model.encoder or part.file.origins]
    plain = Stream(part for part in stream.parts if not (model.encoder or part.file.origins))
    if plain.parts:
        fill = min(data.pack_tokens or length, length) if data.packing else 1
        sets.append(PackedExamples(plain, length, fill=fill, policy=data.overlong))
    return Chain(sets)


def packs_text(stream: Stream, config: Config) -> bool:
    """Whether the stream's rows are windows of `train.seq_len` tokens."""
    return config.data.packing and not (stream.supervised or config.model.masked or config.model.retro)


def longest_example(stream: Stream, config: Config) -> int:
    """The least `train.seq_len` in which all of the stream's examples fit; 0 for plain text."""
    longest = 0
    for part in stream.parts if stream.supervised else ():
        if config.model.encoder or part.file.origins:
            sizes = decoder_sizes(example_edges(part), config)
        else:
            sizes = np.diff(Stream([part]).document_edges()) - 1
        longest = max(longest, int(sizes.max(initial=0)))
    return longest


def sample_transform(config: Config, tokenizer: Tokenizer) -> Callable[[Sample, int], Sample]:
    """Masks a passage, or gives plain text its empty tiles. It takes a row and its number."""
    if config.model.masked:
        masker = Masker(config, tokenizer)
        return lambda row, index: row if row.others else masker.of_passage(row, index)
    if vision := config.model.vision:
        shape = vision.slots, vision.image_size, vision.image_size, 3
        empty = {"images": np.zeros(shape, np.uint8), "tiles": np.array(0)}
        return lambda row, index: row._replace(others=row.others or empty)
    return lambda row, index: row
