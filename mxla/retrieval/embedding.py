"""Vectors of RETRO's chunks from a BERT model, and the search among them."""

import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.experimental.pallas import next_power_of_2

from mxla.data.sampling.neighbours import INDEX, chunks_of, read_retrieval
from mxla.data.sampling.rows import Chunks
from mxla.data.store.indexed import open_indexed
from mxla.data.tokenizers.special_tokens import id_of
from mxla.errors import InputError, import_extra
from mxla.formats.loading import network_for, settings_of, tokenizer_of
from mxla.formats.opening import open_model, start_from
from mxla.models.model import Model

_TOKENS_AT_ONCE = 8192
_EXACT_UP_TO, _PROBES = 200_000, 32
_log = logging.getLogger(__name__)


def faiss() -> Any:
    return import_extra("faiss", "retro", "RETRO's retrieval")


class Embedder:
    """The mean of BERT's last hidden states over a text, at unit length."""

    def __init__(self, model: str) -> None:
        source = open_model(model)
        if not source.config.model.bert:
            raise InputError(f"The embedder must be a BERT model, and {model} is none.")
        config = settings_of(source, {"model.bert.sentence_order": False})
        self._tokenizer, network = tokenizer_of(source, config, {}), network_for(config, {}, trains=False)
        self._model = Model(config, network, start_from(source, config.model, network, completes=True))
        self.fingerprint = source.fingerprint
        self._cls, self._sep = (id_of(self._tokenizer, name) for name in ("cls_token", "sep_token"))
        self._longest, self.width = config.model.max_positions or config.train.seq_len, config.model.width

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        rows: list[Any] = [[self._cls, *ids[: self._longest - 2], self._sep] for ids in self._tokenizer.encode(texts)]
        vectors = np.empty((len(rows), self.width), np.float32)

        def padded_length(number: int) -> int:
            """Few, so that few shapes are compiled."""
            return min(max(next_power_of_2(len(rows[number])), 32), self._longest)

        for length, group in itertools.groupby(sorted(range(len(rows)), key=padded_length), padded_length):
            count = min(max(_TOKENS_AT_ONCE // length, 1), next_power_of_2(len(rows)))
            for numbers in itertools.batched(group, count):
                tokens, real = np.zeros((count, length), np.int32), np.zeros((count, length), bool)
                for n, number in enumerate(numbers):
                    tokens[n, : len(rows[number])], real[n, : len(rows[number])] = rows[number], True
                hidden = np.asarray(self._model.activations(tokens, "head", padding=~real)["head"], np.float32)
                vectors[list(numbers)] = np.einsum("bsd,bs->bd", hidden, real)[: len(numbers)]
        if not np.isfinite(vectors).all():
            raise InputError("The embedder's vectors are not finite: its weights are damaged.")
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-20)


def empty_index(spec: str | None, count: int, width: int) -> Any:
    spec = spec or ("Flat" if count <= _EXACT_UP_TO else f"IVF{round(2 * math.sqrt(count))},SQ8")
    _log.info("indexing %s chunks as %s", f"{count:,}", spec)
    try:
        index = faiss().index_factory(width, spec, faiss().METRIC_INNER_PRODUCT)
    except RuntimeError as error:
        raise InputError(f"FAISS cannot build --index {spec}: {str(error).rpartition(': ')[2]}") from None
    if lists := faiss().try_extract_index_ivf(index):
        lists.nprobe = _PROBES
    return index


def nearest(index: Any, vectors: np.ndarray, count: int, own: np.ndarray | None = None) -> np.ndarray:
    """The numbers of each vector's nearest chunks, and -1 where there are too few.

    `own` has, for each vector, the start and stop of the chunks that it must not get.
    """
    found, waiting, depth = (
        np.full((len(vectors), count), -1),
        np.arange(len(vectors)),
        count if own is None else 4 * count,
    )
    while len(waiting):
        unfinished = []
        for part in np.array_split(waiting, -(-len(waiting) * depth // 2**24)):
            numbers = index.search(np.ascontiguousarray(vectors[part]), depth)[1]
            usable = numbers >= 0
            if own is not None:
                usable &= (numbers < own[part, :1]) | (numbers >= own[part, 1:])
            first = np.argsort(~usable, axis=1, kind="stable")[:, :count]
            found[part] = np.take_along_axis(np.where(usable, numbers, -1), first, axis=1)
            unfinished.append(part[(found[part, -1] < 0) & (numbers[:, -1] >= 0)])
        waiting, depth = np.concatenate(unfinished), 4 * depth
    return found


def spans_of(numbers: np.ndarray, chunks: Chunks, size: int) -> np.ndarray:
    """Of these chunks with their continuations. That of -1 is empty."""
    return np.stack(chunks.spans(numbers.clip(0), 2 * size), axis=-1) * (numbers >= 0)[..., None]


class Database:
    """What `mxla data retrieve` has left at a prefix, for finding the neighbours of other text."""

    def __init__(self, prefix: Path, name: str) -> None:
        self.retrieval = read_retrieval(prefix, name)
        self.prefix = Path(self.retrieval.database or prefix)
        try:
            self.index = faiss().read_index(f"{self.prefix}{INDEX}")
        except RuntimeError:
            raise InputError(f"Cannot read {self.prefix}{INDEX}: run `mxla data retrieve` again.") from None
        self.indexed = open_indexed(self.prefix)
        self.chunks, self.embedder = chunks_of(self.indexed, self.retrieval.chunk), Embedder(self.retrieval.embedder)
        if self.embedder.fingerprint != self.retrieval.embedder_fingerprint:
            raise InputError(
                f"The embedder {self.retrieval.embedder} has changed since {name} was indexed: "
                "restore it, or run `mxla data retrieve` again."
            )

    def spans(self, texts: Sequence[str], count: int) -> np.ndarray:
        return spans_of(nearest(self.index, self.embedder(texts), count), self.chunks, self.retrieval.chunk)
