"""Builds RETRO's retrieval database for `mxla data retrieve`, and opens one.

The documents are cut into chunks, each chunk is embedded, and its nearest chunks in other documents are stored. Three
files appear beside the token files at PREFIX: the neighbours (.neighbours.npy), the FAISS index (.faiss) and a record
of how they were made (.retrieval). This is the preprocessing of Megatron's `tools/retro`.

A chunk is a fixed number of consecutive tokens of one document. A neighbour is stored as a span: the token offsets at
which that chunk starts and at which the chunk after it stops. The embedder is the BERT model that embeds chunks.
"""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mxla.config.run import DataConfig
from mxla.data.sampling.rows import Chunks
from mxla.data.store.conversion import merge_files, prepare_files
from mxla.data.store.drafts import scratch_folder
from mxla.data.store.indexed import Indexed, open_indexed
from mxla.data.store.neighbours import INDEX, RETRIEVAL, SPANS, Retrieval, checksum_of, chunks_of, require_tokenizer
from mxla.data.store.sources import find, on_disk
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.opening import is_hub_name
from mxla.monitoring.progress import progress_bar, showing_log
from mxla.retrieval.embedding import Database, Embedder, empty_index, faiss, nearest, spans_of

# Chunk ids -> the text of each of those chunks.
type _ChunkTexts = Callable[[np.ndarray], list[str]]

_DEFAULT_CHUNK_SIZE = 64
_CHUNKS_PER_BATCH = 4096
_MAX_TRAINING_VECTORS = 2**20  # An index is trained on an evenly spaced sample of at most this size.
_log = logging.getLogger(__name__)


@showing_log()
def find_neighbours(
    inputs: Sequence[str],
    out: str,
    *,
    tokenizer: str,
    embedder: str | None = None,
    chunk: int | None = None,
    neighbours: int = 2,
    index: str | None = None,
    database: str | None = None,
    text_key: str | None = None,
) -> tuple[Path, int]:
    """Writes `inputs` as token files at `out`, with each chunk's neighbours. Returns the prefix and the chunk count.

    The neighbours come from the inputs' own other documents or, with `database`, from the output of an earlier call,
    whose embedder, chunk size and index are then used. `chunk` is the tokens per chunk, `neighbours` the number to find
    for each, and `index` a string for FAISS's index factory. `text_key` is the JSON key or column that holds the text.

    It needs either `embedder` or `database`, and with the latter writes no index. Earlier neighbours at `out` are
    replaced.
    """
    faiss()  # Fails before any work if FAISS is not installed.
    if database and (embedder or chunk or index):
        raise InputError("--database has its own --embedder, --chunk and --index: leave them out.")
    if not (database or embedder):
        raise InputError("Give --embedder: a BERT model, such as sentence-transformers/all-MiniLM-L6-v2.")
    external = open_database(database) if database else None
    if external:
        if external.prefix.resolve() == Path(out).expanduser().resolve():
            raise InputError("--out would overwrite the --database: give another.")
        embedder_name = external.retrieval.embedder
        embed = external.embedder
        chunk_size = external.retrieval.chunk
    else:
        embedder_name = str(embedder)
        embed = Embedder(embedder_name)
        chunk_size = chunk or _DEFAULT_CHUNK_SIZE

    loaded_tokenizer = load_tokenizer(DataConfig(tokenizer=tokenizer))
    prefix = _write_token_files(inputs, out, tokenizer, text_key)
    require_tokenizer(prefix, loaded_tokenizer, tokenizer)  # Refuses token files that another tokenizer made.
    if external:
        require_tokenizer(external.prefix, loaded_tokenizer, tokenizer)
    indexed = open_indexed(prefix)
    chunks = chunks_of(indexed, chunk_size)
    num_documents = len(chunks.edges) - 1
    if not external and num_documents < 2:
        raise InputError(f"{prefix} has one document, and neighbours come from others: give several.")
    texts = _chunk_texts(indexed, chunks, chunk_size, loaded_tokenizer)

    record_path = Path(f"{prefix}{RETRIEVAL}")
    with scratch_folder(record_path) as scratch:
        draft = scratch / "draft"  # The prefix of the new files, until they are whole.
        spans = np.lib.format.open_memmap(f"{draft}{SPANS}", "w+", np.int64, (chunks.count, neighbours, 2))
        if external:
            for chunk_ids in _chunk_batches(chunks.count, "searching"):
                spans[chunk_ids] = external.search(texts(chunk_ids), neighbours)
        else:
            faiss_index = empty_index(index, chunks.count, embed.width)
            _index_and_search(spans, texts, chunks, chunk_size, embed, faiss_index, draft)
        num_short = np.count_nonzero(spans[:, -1, 1] == 0)  # A neighbour that was not found has the span (0, 0).
        if num_short:
            _log.warning(
                "%d chunks have fewer than %d neighbours, and get end tokens in their place", num_short, neighbours
            )
        spans.flush()

        # The record is removed first and written last, so that an interrupted update is never taken for a database.
        record_path.unlink(missing_ok=True)
        os.replace(f"{draft}{SPANS}", f"{prefix}{SPANS}")
        if not external:
            os.replace(f"{draft}{INDEX}", f"{prefix}{INDEX}")
        record = Retrieval(
            chunk=chunk_size,
            embedder=_absolute_model_name(embedder_name),
            embedder_fingerprint=embed.fingerprint,
            database=str(external.prefix.absolute()) if external else None,
            checksums=[checksum_of(prefix), checksum_of(external.prefix if external else prefix)],
        )
        record.write(prefix)
    return prefix, chunks.count


def open_database(path: str) -> Database:
    """Opens the database that `mxla data retrieve --out PATH` wrote."""
    prefixes = find(path, purpose="converting").prefixes  # This purpose accepts a folder whose only split is not train.
    if len(prefixes) != 1:
        raise InputError(f"{path} is no database of neighbours: give the --out of one `mxla data retrieve`.")
    return Database(on_disk(prefixes[0]), path)


def _absolute_model_name(name: str) -> str:
    """Makes a local path absolute. A Hub name or a URL is returned unchanged."""
    if is_hub_name(name) or "://" in name:
        return name
    return os.path.abspath(os.path.expanduser(name))


def _write_token_files(inputs: Sequence[str], out: str, tokenizer: str, text_key: str | None) -> Path:
    """Tokenizes or merges the inputs into one pair of token files at `out`, and returns its prefix.

    Token files that are named as both input and output are left as they are.
    """
    sources = [find(path, raw=True, purpose="converting") for path in inputs]
    if any(source.raw for source in sources):  # Raw files are text that is not yet tokenized.
        out_prefix, _ = prepare_files(inputs, out, {"tokenizer": tokenizer, "text_key": text_key}, workers=None)
        return out_prefix
    if text_key:
        raise InputError("--text-key has no effect on token files: leave it out.")
    input_prefixes = [Path(prefix.path).resolve() for source in sources for prefix in source.prefixes]
    if input_prefixes == [Path(out).expanduser().resolve()]:
        return input_prefixes[0]
    out_prefix, _ = merge_files(inputs, out)
    return out_prefix


def _chunk_texts(indexed: Indexed, chunks: Chunks, chunk_size: int, tokenizer: Tokenizer) -> _ChunkTexts:
    """Returns a function that decodes chunks to text, which the embedder then tokenizes in its own way."""

    def texts(chunk_ids: np.ndarray) -> list[str]:
        starts, stops = chunks.spans(chunk_ids, chunk_size)
        return [
            tokenizer.decode(indexed.tokens[start:stop].tolist()) for start, stop in zip(starts, stops, strict=True)
        ]

    return texts


def _chunk_batches(num_chunks: int, label: str) -> Iterator[np.ndarray]:
    """Yields all chunk ids in batches, under a progress bar with this label."""
    with progress_bar(label, num_chunks) as advance:
        for first in range(0, num_chunks, _CHUNKS_PER_BATCH):
            chunk_ids = np.arange(first, min(first + _CHUNKS_PER_BATCH, num_chunks))
            yield chunk_ids
            advance(len(chunk_ids))


def _index_and_search(
    spans: np.ndarray, texts: _ChunkTexts, chunks: Chunks, chunk_size: int, embed: Embedder, index: Any, draft: Path
) -> None:
    """Adds all chunks to the empty FAISS `index`, and fills `spans` with their neighbours from other documents.

    The index is saved at the prefix `draft`.
    """
    vectors = np.lib.format.open_memmap(f"{draft}.npy", "w+", np.float32, (chunks.count, embed.width))
    for chunk_ids in _chunk_batches(chunks.count, "embedding"):
        vectors[chunk_ids] = embed(texts(chunk_ids))

    stride = math.ceil(chunks.count / _MAX_TRAINING_VECTORS)
    try:
        index.train(np.ascontiguousarray(vectors[::stride]))
    except RuntimeError as error:
        raise InputError(f"FAISS cannot train this --index: {str(error).rpartition(': ')[2]}") from None
    for chunk_ids in _chunk_batches(chunks.count, "indexing"):
        index.add(vectors[chunk_ids])
    faiss().write_index(index, f"{draft}{INDEX}")

    num_neighbours = spans.shape[1]
    for chunk_ids in _chunk_batches(chunks.count, "searching"):
        # For each chunk, the range of chunk ids in its own document: that document's first, and the next one's first.
        same_document = chunks.firsts[chunks.documents(chunk_ids)[:, None] + np.arange(2)]
        neighbour_ids = nearest(index, vectors[chunk_ids], num_neighbours, excluded=same_document)
        spans[chunk_ids] = spans_of(neighbour_ids, chunks, chunk_size)
