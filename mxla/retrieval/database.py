"""What `mxla data retrieve` does."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mxla.config.run import DataConfig
from mxla.data.sampling.neighbours import INDEX, RETRIEVAL, SPANS, Retrieval, checksum_of, chunks_of, require_tokenizer
from mxla.data.sampling.rows import Chunks
from mxla.data.store.conversion import merge_files, prepare_files
from mxla.data.store.drafts import scratch_folder
from mxla.data.store.indexed import Indexed, open_indexed
from mxla.data.store.sources import find, on_disk
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.opening import is_hub_name
from mxla.monitoring.progress import counting, showing_log
from mxla.retrieval.embedding import Database, Embedder, empty_index, faiss, nearest, spans_of

_AT_ONCE = 4096  # Chunks.
_TRAINED_ON = 2**20  # The most vectors from which an index learns.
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
    """The prefix, and its count of chunks."""
    faiss()
    if database and (embedder or chunk or index):
        raise InputError("--database has its own --embedder, --chunk and --index: leave them out.")
    if not (database or embedder):
        raise InputError("Give --embedder: a BERT model, such as sentence-transformers/all-MiniLM-L6-v2.")
    other = open_database(database) if database else None
    if other and other.prefix.resolve() == Path(out).expanduser().resolve():
        raise InputError("--out would overwrite the --database: give another.")
    name = other.retrieval.embedder if other else str(embedder)
    model, size = (other.embedder, other.retrieval.chunk) if other else (Embedder(name), chunk or 64)
    reader, prefix = load_tokenizer(DataConfig(tokenizer=tokenizer)), _token_files(inputs, out, tokenizer, text_key)
    for own in (prefix, *([other.prefix] if other else [])):
        require_tokenizer(own, reader, tokenizer)
    indexed = open_indexed(prefix)
    chunks = chunks_of(indexed, size)
    if not other and len(chunks.edges) < 3:
        raise InputError(f"{prefix} has one document, and neighbours come from others: give several.")
    with scratch_folder(Path(f"{prefix}{RETRIEVAL}")) as scratch:
        draft, texts = scratch / "draft", _texts(indexed, chunks, size, reader)
        spans = np.lib.format.open_memmap(f"{draft}{SPANS}", "w+", np.int64, (chunks.count, neighbours, 2))
        if other:
            for part in _parts(chunks.count, "searching"):
                spans[part] = other.spans(texts(part), neighbours)
        else:
            _search_itself(spans, texts, chunks, size, model, empty_index(index, chunks.count, model.width), draft)
        if lacking := np.count_nonzero(spans[:, -1, 1] == 0):
            _log.warning(
                "%d chunks have fewer than %d neighbours, and get end tokens in their place", lacking, neighbours
            )
        spans.flush()
        Path(f"{prefix}{RETRIEVAL}").unlink(missing_ok=True)
        for suffix in (SPANS, INDEX)[: 1 if other else 2]:
            os.replace(f"{draft}{suffix}", f"{prefix}{suffix}")
        place = name if is_hub_name(name) or "://" in name else os.path.abspath(os.path.expanduser(name))
        checksums = [checksum_of(prefix), checksum_of(other.prefix if other else prefix)]
        Retrieval(size, place, model.fingerprint, str(other.prefix.absolute()) if other else None, checksums).write(
            prefix
        )
    return prefix, chunks.count


def open_database(path: str) -> Database:
    if len(prefixes := find(path, purpose="converting").prefixes) != 1:
        raise InputError(f"{path} is no database of neighbours: give the --out of one `mxla data retrieve`.")
    return Database(on_disk(prefixes[0]), path)


def _token_files(inputs: Sequence[str], out: str, tokenizer: str, text_key: str | None) -> Path:
    """Token files that are named as both input and output stay as they are."""
    found = [find(path, raw=True, purpose="converting") for path in inputs]
    if any(files.raw for files in found):
        return prepare_files(inputs, out, {"tokenizer": tokenizer, "text_key": text_key}, None)[0]
    if text_key:
        raise InputError("--text-key has no effect on token files: leave it out.")
    given = [Path(prefix.path).resolve() for files in found for prefix in files.prefixes]
    return given[0] if given == [Path(out).expanduser().resolve()] else merge_files(inputs, out)[0]


def _texts(indexed: Indexed, chunks: Chunks, size: int, tokenizer: Tokenizer) -> Callable[[np.ndarray], list[str]]:
    def texts(numbers: np.ndarray) -> list[str]:
        spans = zip(*chunks.spans(numbers, size), strict=True)
        return [tokenizer.decode(indexed.tokens[start:stop].tolist()) for start, stop in spans]

    return texts


def _parts(count: int, what: str) -> Iterator[np.ndarray]:
    with counting(what, count) as advance:
        for first in range(0, count, _AT_ONCE):
            yield (part := np.arange(first, min(first + _AT_ONCE, count)))
            advance(len(part))


def _search_itself(
    spans: np.ndarray,
    texts: Callable[..., list[str]],
    chunks: Chunks,
    size: int,
    model: Embedder,
    index: Any,
    draft: Path,
) -> None:
    vectors = np.lib.format.open_memmap(f"{draft}.npy", "w+", np.float32, (chunks.count, model.width))
    for part in _parts(chunks.count, "embedding"):
        vectors[part] = model(texts(part))
    try:
        index.train(np.ascontiguousarray(vectors[:: -(-chunks.count // _TRAINED_ON)]))
    except RuntimeError as error:
        raise InputError(f"FAISS cannot train this --index: {str(error).rpartition(': ')[2]}") from None
    for part in _parts(chunks.count, "indexing"):
        index.add(vectors[part])
    faiss().write_index(index, f"{draft}{INDEX}")
    for part in _parts(chunks.count, "searching"):
        own = chunks.firsts[chunks.documents(part)[:, None] + np.arange(2)]
        spans[part] = spans_of(nearest(index, vectors[part], spans.shape[1], own), chunks, size)
