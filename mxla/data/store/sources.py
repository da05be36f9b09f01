"""Opens one of `data.paths` as a token stream. Raw text is tokenized once, into the cache.

Such a path is a *source*. It names *raw* files (JSON lines, Parquet, text and so on), which Megatron would first pass
through `preprocess_data.py`, or *token files*: Megatron's PREFIX.bin and PREFIX.idx. Token files that mxla made also
have a *record*, PREFIX.mxla.json, with their tokenizer and counts. A `Stream` reads token files as one run of tokens.
The `builder` holds the run's config, and adapts the reading to the kind of model, such as BERT or RETRO.
"""

import dataclasses
import hashlib
import json
import logging
import shutil
import sysconfig
import zlib
from pathlib import Path

import numpy as np
from fsspec.implementations.local import LocalFileSystem

from mxla.cluster.caches import cache_folder
from mxla.config.run import DataConfig
from mxla.data.readers.columns import without_instruction
from mxla.data.readers.files import File, Purpose, SourceFiles, find_files, reaching
from mxla.data.sampling.builder import OpenedSource, SampleBuilder
from mxla.data.store.documents import Reading
from mxla.data.store.indexed import IMAGE_HEADER_MODE, Indexed, open_indexed, probes
from mxla.data.store.overlaps import SourcePart
from mxla.data.store.prepare import prepare, preparing
from mxla.data.store.record import RECORD, TokenRecord, locked, read_record
from mxla.data.store.stream import Stream, TokenFile
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.data.tokenizers.vocabularies import accepts_tokens
from mxla.errors import InputError

# The `data.*` settings that act only while raw files are tokenized. Setting one for token files gives a warning.
_RAW_FILE_SETTINGS = {"text_key", "columns", "text_unit", "quoted_fields", "add_end", "skip_bad_lines", "chat_template"}
_log = logging.getLogger(__name__)


def find(
    path: str, config: DataConfig | None = None, *, raw: bool = False, purpose: Purpose = "training"
) -> SourceFiles:
    """Lists the files of one of `data.paths`. It may also be `demo` (Python's own source) or `mock` (random tokens).

    With `raw`, a name that is both a folder and a prefix means the folder, and a folder's raw files are preferred to
    its token files. `purpose` chooses among a folder's splits. `mock` has no files, and any other path without files
    raises `InputError`.
    """
    if path == "mock":
        return SourceFiles(raw=[], prefixes=[])
    if path == "demo":
        return SourceFiles(raw=_standard_library(), prefixes=[])
    return find_files(path, raw=raw, purpose=purpose, version=(config or DataConfig()).reader_version)


def source_parts(source: str, files: SourceFiles, config: DataConfig) -> list[SourcePart]:
    """Describes a source's files for `refuse_overlaps`, which finds the same documents in two sources.

    `source` is the source's name in a message. Token files are opened, so remote ones are copied into the cache.
    """
    parts = [SourcePart.of_raw(source, file, config.text_key) for file in files.raw]
    for prefix in files.prefixes:
        place = on_disk(prefix)
        indexed = open_indexed(place)
        parts.append(SourcePart.of_tokens(source, str(prefix), place, indexed, read_record(place, indexed)))
    return parts


def reading_of(config: DataConfig) -> Reading:
    """Returns the settings that decide how raw text becomes tokens."""
    return Reading(
        text_key=config.text_key,
        text_unit=config.text_unit,
        add_start=config.add_start,
        add_end=config.add_end,
        quoted_fields=config.quoted_fields,
        version=config.reader_version,
        columns=tuple(config.columns.model_dump(exclude_none=True).items()),
    )


def open_source(path: str, source_files: SourceFiles, builder: SampleBuilder, tokenizer: Tokenizer) -> Stream:
    """Opens `source_files`, which `find` gave for `path`, as one stream. It is empty if there are none, except `mock`.

    Raw files are tokenized into the cache, unless their tokens are there already, and remote token files are copied
    there. Raises `InputError` if the source mixes raw files with token files or conversations with text, or if a record
    shows that its tokens were made by a tokenizer with other ids.
    """
    data = builder.config.data
    vocabulary = builder.config.model.vocabulary
    is_dpo = builder.config.train.objective == "dpo"
    if is_dpo and (path == "mock" or source_files.prefixes):
        raise InputError(f"{path} holds tokens for train.objective=cross_entropy: give DPO the files of its pairs.")
    if path == "mock":
        # Ids are `foreign` if they are not the ids of the run's tokenizer, which checkpoints then do not store.
        foreign = data.tokenizer == "bytes" and vocabulary > tokenizer.size
        file = _mock(vocabulary, tokenizer.end, sentences=builder.reads_sentences)
        return Stream.of([builder.adapt_mock_file(dataclasses.replace(file, foreign=foreign))])
    raw = source_files.raw
    prefixes = source_files.prefixes
    if raw and prefixes:
        raise InputError(
            f"{path} holds both token files ({prefixes[0]}.idx) and raw text ({raw[0]}), which may be the same "
            "documents twice. Name one kind, with a prefix or a glob."
        )
    # Each pair of token files, as its name in messages and its local prefix.
    named = [(str(prefix), on_disk(prefix)) for prefix in prefixes]
    reading = builder.adapt_reading(reading_of(data), path, raw)
    if is_dpo:
        reading = dataclasses.replace(reading, preferences=True, columns=without_instruction(reading.columns))
    if raw:
        place = path if "://" in path or path == "demo" else str(Path(path).expanduser().absolute())
        # The splits of one folder, and the folder without some validation files, each have their own tokens.
        # So does each tokenizer: its description is all of it as JSON (`TokenizerDescription`).
        key = _key(place, source_files.part, tokenizer.description, dataclasses.asdict(reading))
        prefix = cache_folder("tokens") / key
        named = [(path, prefix)]
        with preparing(path) as progress:
            prepare(raw, prefix, tokenizer, data.tokenizer, reading, skip_bad=data.skip_bad_lines, progress=progress)
    files = [_open(name, prefix, builder, tokenizer) for name, prefix in named]
    # Only the .idx of conversations has `modes`, which say of each sequence whether it has a loss.
    conversations = [file.name for file in files if file.indexed.modes is not None]
    texts = [file.name for file in files if file.indexed.modes is None]
    if conversations and texts:
        raise InputError(
            f"{path} holds both conversations ({conversations[-1]}) and text ({texts[-1]}): give each its own --data."
        )
    files = builder.adapt_files(OpenedSource(path, files, [prefix for _, prefix in named], raw))
    if prefixes and (ignored := data.model_dump(include=_RAW_FILE_SETTINGS, exclude_defaults=True)):
        _log.warning("%s holds tokens already, so data.%s has no effect on it", path, ", data.".join(ignored))
    return Stream.of(files)


def _key(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def on_disk(prefix: File) -> Path:
    """Returns a local prefix of these token files. Remote ones are copied into the cache, to be memory-mapped."""
    if prefix.local:
        return Path(prefix.path)
    suffixes = [".bin", ".idx"]
    with reaching(prefix):
        if prefix.system.exists(prefix.path + RECORD):
            suffixes.insert(0, RECORD)
    copy = cache_folder("tokens") / _key([prefix.beside(suffix).stamp() for suffix in suffixes])
    with locked(copy):
        for suffix in suffixes:
            if not Path(f"{copy}{suffix}").exists():
                _log.info("copying %s%s into the cache", prefix, suffix)
                with reaching(prefix), prefix.beside(suffix).open() as source, open(f"{copy}.tmp", "wb") as target:
                    shutil.copyfileobj(source, target, 2**24)
                Path(f"{copy}.tmp").replace(f"{copy}{suffix}")
    return copy


def _open(name: str, prefix: Path, builder: SampleBuilder, tokenizer: Tokenizer) -> TokenFile:
    """Opens a pair of token files, checks it against the run's tokenizer and vocabulary, and logs its size."""
    config = builder.config.data
    vocabulary = builder.config.model.vocabulary
    needs_end_tokens = not builder.reads_sentences
    indexed = open_indexed(prefix)
    record = read_record(prefix, indexed)
    if indexed.tokens.dtype.kind == "f":
        raise InputError(f"{name}.bin holds {indexed.tokens.dtype} numbers, not token ids.")
    if record and not accepts_tokens(tokenizer, record.fingerprint):
        raise InputError(
            f"{name} was prepared with the tokenizer {record.tokenizer}, and this run's, {config.tokenizer}, gives "
            "other ids. Pass the first as --tokenizer, or prepare the data again."
        )
    if indexed.modes is not None and not (record and record.supervised):
        raise InputError(f"{name}.idx marks its sequences, but no {name}{RECORD} says what the marks mean: restore it.")
    stamp = File(LocalFileSystem(), f"{prefix}.idx").stamp()
    file = TokenFile(name, indexed, end=None, vocabulary=vocabulary, stamp=str(stamp))
    checksum = highest = 0  # Of the probed tokens: their CRC-32, and their largest id.
    # `probes` gives evenly spread slices, so that a large corpus is not read whole.
    for part in probes(len(indexed.tokens)):
        ids = file.read(part.start, part.stop)
        checksum = zlib.crc32(ids.astype("<i4").data, checksum)
        highest = max(highest, int(ids.max(initial=0)))
    for part in probes(len(indexed.lengths)):
        checksum = zlib.crc32(indexed.lengths[part].data, checksum)
    if record:
        end: int | None = record.end
    elif not needs_end_tokens and highest < tokenizer.size:
        end = None
    else:
        end = _end_token(name, indexed, config, tokenizer, highest)
    if record and needs_end_tokens:
        _warn_of_missing_end_tokens(name, indexed, record, config)
    counts = record or _record_of_counts(indexed)
    # An image header lists an example's images, and is no text.
    header_tokens = 0 if indexed.modes is None else int(indexed.lengths[indexed.modes == IMAGE_HEADER_MODE].sum())
    _log.info("data: %s: %s", name, dataclasses.replace(counts, tokens=counts.tokens - header_tokens).summary())
    # Where the probes have skipped tokens, the record's checksum of the whole file enters the fingerprint too.
    whole_checksum = record.checksum if record and len(probes(len(indexed.tokens))) > 1 else None
    return dataclasses.replace(
        file,
        end=end,
        fingerprint=_key(checksum, whole_checksum, end),
        foreign=highest >= tokenizer.size,
        prepared=bool(record),
        input_ends=record.file_ends if record else (),
    )


def _warn_of_missing_end_tokens(name: str, indexed: Indexed, record: TokenRecord, data: DataConfig) -> None:
    """Warns if the run relies on end tokens, but the files were prepared without them."""
    if data.order == "megatron" and data.isolate_documents and indexed.tokens[-1] != record.end:
        _log.warning("%s has no end tokens, at which Megatron's order isolates documents, so they see each other", name)
    elif not record.supervised and len(indexed.lengths) > record.documents and indexed.tokens[-1] != record.end:
        _log.warning(
            "%s is split into sentences, without end tokens: this model will not learn where a text ends", name
        )


def _record_of_counts(indexed: Indexed) -> TokenRecord:
    """Returns a record that holds only the counts, to summarize files that have none."""
    return TokenRecord(
        tokenizer="",
        fingerprint="",
        end=0,
        supervised=False,
        documents=len(indexed.documents) - 1,
        tokens=len(indexed.tokens),
        checksum=0,
        empty=0,
        bad=0,
    )


def _end_token(name: str, indexed: Indexed, config: DataConfig, tokenizer: Tokenizer, highest: int) -> int | None:
    """Guesses the end token of files without a record, and warns if the run's tokenizer does not suit them.

    Megatron's files do not name their tokenizer, so only its plausibility can be checked. `highest` is the largest id
    seen.
    """
    edges = np.unique(indexed.offsets(indexed.documents[:1000]))  # The first documents stand for all.
    last_tokens = indexed.tokens[edges[edges > 0] - 1]
    if highest < tokenizer.size:
        if not (last_tokens == tokenizer.end).any():
            _log.warning(
                "%s: its documents do not end with the id %d, the end token of %s. Was it made with that tokenizer, "
                "and with --append-eod?",
                name,
                tokenizer.end,
                config.tokenizer,
            )
        return tokenizer.end
    end = int(last_tokens[0]) if len(last_tokens) > 1 and (last_tokens == last_tokens[0]).all() else None
    _log.warning(
        "%s holds ids up to %d, which the tokenizer %s lacks: give its own as --tokenizer. %s",
        name,
        highest,
        config.tokenizer,
        "Its documents have no end token." if end is None else f"The id {end} is taken to end a document.",
    )
    return end


def _standard_library() -> list[File]:
    """Lists the `demo` data: Python's own source without tests and tables, in an order that mixes packages."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {
        "site-packages",
        "dist-packages",
        "test",
        "tests",
        "idle_test",
        "encodings",
        "pydoc_data",
        "__pycache__",
    }
    files = []
    for folder, folders, names in root.walk():
        folders[:] = set(folders) - left_out
        files += [folder / name for name in names if name.endswith(".py") and not name.startswith("_sysconfigdata")]
    files.sort(key=lambda file: hashlib.sha256(file.relative_to(root).as_posix().encode()).digest())
    return [File(LocalFileSystem(), str(file)) for file in files]


def _mock(vocabulary: int, end: int, *, sentences: bool) -> TokenFile:
    """Makes the `mock` data: about four million random tokens, in documents of 500 to 1,500 that close with `end`.

    Each document is one sequence or, with `sentences`, 32.
    """
    generator = np.random.default_rng(0)
    lengths = generator.integers(500, 1500, size=2**12, dtype=np.int32)
    edges = lengths.cumsum(dtype=np.int64)
    tokens = generator.integers(vocabulary - 1, size=edges[-1], dtype=np.int32)
    tokens[tokens >= end] += 1  # So that `end` occurs nowhere within a document.
    tokens[edges - 1] = end
    count = 32 if sentences else 1
    lengths = np.diff(lengths[:, None] * np.arange(count + 1) // count).ravel().astype(np.int32)
    pointers = (lengths.cumsum(dtype=np.int64) - lengths) * tokens.itemsize
    indexed = Indexed(tokens, lengths, pointers, np.arange(0, len(lengths) + 1, count))
    fingerprint = f"mock-{vocabulary}-{end}"
    return TokenFile("mock", indexed, end, vocabulary, fingerprint, stamp=f"mock-{zlib.crc32(lengths.data)}")
