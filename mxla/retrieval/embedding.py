"""Embeds RETRO's chunks with a BERT model, and finds their nearest neighbours with FAISS.

`mxla data retrieve` (`database.py`) uses it to prepare training data, as Megatron's Retro preprocessing does, and
generation searches a `Database`. A chunk is a fixed number of tokens of one document, and its continuation is the next
chunk. A `prefix` is the path of token files without .bin and .idx, beside which the FAISS index lies.

Array names end in their dimensions: B batch, S sequence and D the model's width.
"""

import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.experimental.pallas import next_power_of_2

from mxla.data.sampling.rows import Chunks
from mxla.data.store.indexed import open_indexed
from mxla.data.store.neighbours import INDEX, chunks_of, read_retrieval
from mxla.data.tokenizers.special_tokens import id_of
from mxla.errors import InputError, import_extra
from mxla.formats.loading import scanned_model_for, settings_of, tokenizer_of
from mxla.formats.opening import open_model, start_from
from mxla.models.model import Model
from mxla.models.table import model_family

_TOKENS_PER_BATCH = 8192
_MAX_EXACT_CHUNKS = 200_000  # Above this, the default index is approximate. The help of `--index` repeats the number.
_NPROBE = 32  # Inverted lists that an approximate search visits.
_MAX_RESULTS_PER_SEARCH = 2**24  # Queries times candidates, which bounds the memory of one call to FAISS.
_log = logging.getLogger(__name__)


def faiss() -> Any:
    """Returns the FAISS module, or raises an error that says how to install it."""
    return import_extra("faiss", "retro", "RETRO's retrieval")


class Embedder:
    """Embeds texts with a BERT model: the mean of the last hidden states, normalized to unit length."""

    def __init__(self, model: str) -> None:
        source = open_model(model)
        if model_family(source.config.model).causal:
            raise InputError(f"The embedder must be a BERT model, and {model} is none.")
        # Only the hidden states are needed. So the sentence-order head is dropped, and `completes` lets a model that
        # was saved without its masked-LM head load with a random one.
        config = settings_of(source, {"model.bert.sentence_order": False})
        self._tokenizer = tokenizer_of(source, config, overrides={})
        bert = scanned_model_for(config, overrides={}, trains=False)
        self._model = Model(config, bert, start_from(source, config.model, bert, completes=True))
        self.fingerprint = source.fingerprint
        self.width = config.model.width
        self._cls = id_of(self._tokenizer, "cls_token")
        self._sep = id_of(self._tokenizer, "sep_token")
        self._max_length = config.model.max_positions or config.train.seq_len

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Returns a float32 array of shape [texts, width]. A text that is too long for the model is truncated."""
        rows: list[Any] = [
            [self._cls, *ids[: self._max_length - 2], self._sep] for ids in self._tokenizer.encode(texts)
        ]
        vectors = np.empty((len(rows), self.width), np.float32)

        def padded_length(index: int) -> int:
            """Rounds a row's length up to a power of two, so that few shapes are compiled."""
            return min(max(next_power_of_2(len(rows[index])), 32), self._max_length)

        by_length = sorted(range(len(rows)), key=padded_length)
        for length, bucket in itertools.groupby(by_length, padded_length):
            batch_size = min(max(_TOKENS_PER_BATCH // length, 1), next_power_of_2(len(rows)))
            for indices in itertools.batched(bucket, batch_size):
                batch = [rows[index] for index in indices]
                vectors[list(indices)] = self._sum_hidden_states(batch, batch_size, length)
        if not np.isfinite(vectors).all():
            raise InputError("The embedder's vectors are not finite: its weights are damaged.")
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-20)

    def _sum_hidden_states(self, rows: Sequence[Sequence[int]], batch_size: int, length: int) -> np.ndarray:
        """Runs the rows in one batch of shape [batch_size, length], and sums each row's last hidden states."""
        tokens_BS = np.zeros((batch_size, length), np.int32)
        is_token_BS = np.zeros((batch_size, length), bool)
        for index, row in enumerate(rows):
            tokens_BS[index, : len(row)] = row
            is_token_BS[index, : len(row)] = True
        # The output of the block "head" is the hidden states after the final norm, and not the logits.
        outputs = self._model.activations(tokens_BS, names="head", padding=~is_token_BS)
        hidden_BSD = np.asarray(outputs["head"], np.float32)
        return np.einsum("bsd,bs->bd", hidden_BSD, is_token_BS)[: len(rows)]


def empty_index(spec: str | None, num_chunks: int, width: int) -> Any:
    """Creates an inner-product index from a FAISS factory string. The default is exact for a small database.

    For a large one it has 2 * sqrt(num_chunks) inverted lists of 8-bit vectors.
    """
    if not spec:
        spec = "Flat" if num_chunks <= _MAX_EXACT_CHUNKS else f"IVF{round(2 * math.sqrt(num_chunks))},SQ8"
    _log.info("indexing %s chunks as %s", f"{num_chunks:,}", spec)
    try:
        index = faiss().index_factory(width, spec, faiss().METRIC_INNER_PRODUCT)
    except RuntimeError as error:
        raise InputError(f"FAISS cannot build --index {spec}: {str(error).rpartition(': ')[2]}") from None
    if ivf := faiss().try_extract_index_ivf(index):
        ivf.nprobe = _NPROBE
    return index


def nearest(index: Any, queries: np.ndarray, count: int, excluded: np.ndarray | None = None) -> np.ndarray:
    """Returns the ids of each query's `count` nearest chunks, padded with -1 where there are too few.

    `excluded` has a row for each query: the start and stop of a range of chunk ids that it must not get. A query that
    is left with too few candidates is searched again, with four times as many.
    """
    neighbour_ids = np.full((len(queries), count), -1)
    pending = np.arange(len(queries))
    # Some candidates will be excluded, so more are fetched. The factor affects only the number of searches.
    num_candidates = count if excluded is None else 4 * count
    while len(pending):
        unfinished = []
        num_searches = math.ceil(len(pending) * num_candidates / _MAX_RESULTS_PER_SEARCH)
        for rows in np.array_split(pending, num_searches):
            _, candidates = index.search(np.ascontiguousarray(queries[rows]), num_candidates)
            usable = candidates >= 0
            if excluded is not None:
                usable &= (candidates < excluded[rows, :1]) | (candidates >= excluded[rows, 1:])
            first_usable = np.argsort(~usable, axis=1, kind="stable")[:, :count]
            neighbour_ids[rows] = np.take_along_axis(np.where(usable, candidates, -1), first_usable, axis=1)
            has_too_few = neighbour_ids[rows, -1] < 0
            index_has_more = candidates[:, -1] >= 0
            unfinished.append(rows[has_too_few & index_has_more])
        pending = np.concatenate(unfinished)
        num_candidates *= 4
    return neighbour_ids


def spans_of(chunk_ids: np.ndarray, chunks: Chunks, chunk_size: int) -> np.ndarray:
    """Returns the token offsets (start, stop) of each chunk together with its continuation, on a new last axis.

    The id -1, for a neighbour that was not found, gets the empty span (0, 0).
    """
    spans = np.stack(chunks.spans(chunk_ids.clip(0), 2 * chunk_size), axis=-1)
    return np.where((chunk_ids >= 0)[..., None], spans, 0)


class Database:
    """A database that `mxla data retrieve` wrote at `prefix`, opened to find the neighbours of new text.

    If the data at `prefix` took its neighbours from another database, that one is opened. `name` is for messages.
    """

    def __init__(self, prefix: Path, name: str) -> None:
        self.retrieval = read_retrieval(prefix, name)  # How the data was made. Its `chunk` is the chunk size.
        self.prefix = Path(self.retrieval.database or prefix)
        try:
            self.index = faiss().read_index(f"{self.prefix}{INDEX}")
        except RuntimeError:
            raise InputError(f"Cannot read {self.prefix}{INDEX}: run `mxla data retrieve` again.") from None
        self.indexed = open_indexed(self.prefix)
        self.chunks = chunks_of(self.indexed, self.retrieval.chunk)
        self.embedder = Embedder(self.retrieval.embedder)
        if self.embedder.fingerprint != self.retrieval.embedder_fingerprint:
            raise InputError(
                f"The embedder {self.retrieval.embedder} has changed since {name} was indexed: "
                "restore it, or run `mxla data retrieve` again."
            )

    def search(self, texts: Sequence[str], count: int) -> np.ndarray:
        """Returns the token offsets of each text's `count` nearest neighbours, with the shape [texts, count, 2].

        Each pair is the start and stop, in `self.indexed.tokens`, of a chunk with its continuation. A neighbour that
        was not found is (0, 0).
        """
        neighbour_ids = nearest(self.index, self.embedder(texts), count)
        return spans_of(neighbour_ids, self.chunks, self.retrieval.chunk)
