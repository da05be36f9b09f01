"""The files that `mxla data retrieve` puts beside a pair of token files, which hold RETRO's neighbours.

The token files are Megatron's PREFIX.bin and PREFIX.idx, opened as an `Indexed`. Their documents are cut into chunks,
and a chunk's neighbours are the most similar chunks of a database, which is the same token files or another pair. The
"record" is PREFIX.mxla.json, which says how mxla made the token files. Megatron's own files have none.
"""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from mxla.data.sampling.rows import Chunks
from mxla.data.store.indexed import Indexed, open_indexed, probes
from mxla.data.store.record import read_record
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.data.tokenizers.vocabularies import accepts_tokens
from mxla.errors import InputError

# The files' suffixes: the `Retrieval` as JSON, each neighbour's token range [chunk, neighbour, 2], and the FAISS index.
RETRIEVAL = ".retrieval"
SPANS = ".neighbours.npy"
INDEX = ".faiss"
_FORMAT = 1  # The version of PREFIX.retrieval's format.


class Retrieval(NamedTuple):
    """The content of PREFIX.retrieval: how the neighbours were found. It is written after the other files."""

    chunk: int  # Tokens in a chunk.
    embedder: str  # The path or Hub name of the BERT model that embedded the chunks.
    embedder_fingerprint: int  # Shows whether that model's weights have changed since.
    database: str | None  # The prefix that the neighbours come from, or None if it is this one.
    checksums: list[int]  # `checksum_of` this prefix, and then of the database (this prefix again if that is None).

    def write(self, prefix: Path) -> None:
        """Writes the fields and the format's version as JSON to PREFIX.retrieval, replacing any such file."""
        Path(f"{prefix}{RETRIEVAL}").write_text(json.dumps({"format": _FORMAT, **self._asdict()}, indent=1) + "\n")


class NeighbourDatabase(Protocol):
    """Token files with an index of their chunks, in which generation searches. `mxla.retrieval` opens one."""

    prefix: Path
    retrieval: Retrieval
    indexed: Indexed

    def search(self, texts: Sequence[str], count: int, /) -> np.ndarray:
        """Returns the token spans [text, neighbour, 2] of the `count` chunks that are nearest to each text."""


def checksum_of(prefix: Path) -> int:
    """Returns a checksum of the token files at this prefix, from samples of them and from their record."""
    indexed = open_indexed(prefix)
    record = read_record(prefix, indexed)
    # `probes` gives evenly spread slices, so that a large corpus is not read whole.
    sampled = b"".join(
        array[part].tobytes() for array in (indexed.tokens, indexed.documents) for part in probes(len(array))
    )
    return zlib.crc32(sampled, record.checksum if record else 0)


def read_retrieval(prefix: Path, name: str) -> Retrieval:
    """Reads PREFIX.retrieval, and checks that the tokens have not changed since. `name` is for messages."""
    path = Path(f"{prefix}{RETRIEVAL}")
    again = "Run `mxla data retrieve` again."
    if not path.exists():
        raise InputError(f"{name} has no neighbours: find them with `mxla data retrieve`, and give its --out.")
    try:
        fields = json.loads(path.read_bytes())
        retrieval = Retrieval(**fields) if fields.pop("format") <= _FORMAT else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}). {again}") from None
    if retrieval is None:
        raise InputError(f"{path} has a format newer than this mxla's {_FORMAT}: upgrade mxla.")
    if retrieval.checksums != [checksum_of(prefix), checksum_of(Path(retrieval.database or prefix))]:
        raise InputError(f"The tokens have changed since {path} was written. {again}")
    return retrieval


def chunks_of(indexed: Indexed, size: int) -> Chunks:
    """Cuts each document of the token files into chunks of `size` tokens."""
    return Chunks(np.unique(indexed.offsets(indexed.documents)), size)


def require_tokenizer(prefix: Path, tokenizer: Tokenizer, name: str) -> None:
    """Checks that the token files hold plain text in the ids of this tokenizer. `name` is for messages.

    Files without a record cannot be checked, and pass.
    """
    record = read_record(prefix, open_indexed(prefix))
    if record and (record.supervised or not accepts_tokens(tokenizer, record.fingerprint)):
        why = "holds conversations" if record.supervised else f"was prepared with the tokenizer {record.tokenizer}"
        raise InputError(f"{prefix} {why}, but RETRO needs plain text in the tokens of {name}.")
