"""Tokenizes files on all cores into PREFIX.bin and PREFIX.idx, and resumes from a journal after an interruption.

This is the work of Megatron's `preprocess_data.py`. `mxla data prepare` calls it, and so does training, to fill its
token cache. The main process cuts the files into entries (lines, rows or texts), workers tokenize them in jobs, and the
main process writes the results in order. Output and journal grow in a draft folder until `publish` moves the files into
place, with their record PREFIX.mxla.json. A `Reading` holds the settings that decide the tokens.

Each file that is written to the draft folder must be listed in `_DRAFT_FILES` in `record.py`, or the folder is refused
as someone else's.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import loky
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from mxla.data.readers.entries import Entry, Fault, read_entries, unit
from mxla.data.readers.files import File, reaching, refuse_pointer
from mxla.data.store.documents import DocumentEncoder, Encoded, Reading, refuse_mixture
from mxla.data.store.indexed import Extent, IndexedWriter, open_indexed, storage_type
from mxla.data.store.overlaps import raw_key
from mxla.data.store.record import (
    Provenance,
    TokenRecord,
    absolute_input,
    draft_folder,
    locked,
    publish,
    read_record,
    require_replaceable,
)
from mxla.data.tokenizers.restoring import restore_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError

_VERSION = 2  # Raise it when the same files and settings come to give other tokens.
_CHUNK = 2**18  # Characters in one job.
_WORTH_WORKERS = 2**21  # With fewer bytes of input, no worker processes are started.
_JOURNAL_SECONDS = 1.0  # Between two lines of the journal.
_QUIET_SECONDS = 10  # Between two progress lines of the log.
_FAULTS_SHOWN = 5  # Skipped entries that get a warning each.
_MOST_FILE_ENDS = 1024  # With up to so many input files, the record says where each file's tokens end.
_log = logging.getLogger(__name__)


class _Job(NamedTuple):
    """Consecutive entries that one worker tokenizes at a time, and how far into the input they reach."""

    entries: list[tuple[str, Entry]]  # Each with the prefix of its error messages, such as "a.jsonl, line".
    file: int  # The number of the file in which the job ends.
    taken: int  # The entries of that file that are read by then.
    read: int  # About how many bytes of the input are read by then.
    file_ends: list[int]  # The counts of the job's entries after which a file has ended.


class _JournalLine(NamedTuple):
    """The progress so far, as a line of the journal.

    It stays valid while the settings, and the files up to number `file`, are unchanged. It is stored as a JSON list, so
    the order of the fields is the journal's format.
    """

    inputs: str = ""  # A digest of those settings and files.
    file: int = 0  # The number of the file that is being read.
    taken: int = 0  # The entries of that file that are done.
    extent: Extent = Extent()  # How much has been written.
    empty: int = 0  # Entries without text.
    bad: int = 0  # Entries that could not be read.
    # The file and line of the first fine-tuning example (under True) and of the first plain text (under False). An
    # input must not have both.
    first: tuple[tuple[bool, str], ...] = ()
    file_ends: Sequence[int] = ()  # The token offset at which each finished file ends.


def prepare(
    files: Sequence[File],
    prefix: Path,
    tokenizer: Tokenizer,
    name: str,
    reading: Reading,
    *,
    made_from: Sequence[str] = (),
    skip_bad: bool = False,
    workers: int | None = None,
    progress: Callable[[int, int, int], None] = lambda read, size, tokens: None,
) -> TokenRecord:
    """Tokenizes `files` into `prefix`, unless the output is there already and its inputs are unchanged.

    `name` is the tokenizer's name for the record. `made_from` are the paths that the user gave to a command. With them,
    token files that came from other inputs are never replaced. The token cache gives none. `skip_bad` skips unreadable
    entries. `progress` gets the bytes read, the bytes in all, and the tokens written. `workers` is the number of
    processes, by default one per core. A small input is tokenized in this process, whatever `workers` says.

    Returns the output's record. Raises `InputError` for an unreadable entry that is not skipped, for files without any
    text, and for a mixture of plain text and fine-tuning examples.
    """
    _warn_of_unused_settings(files, reading)
    stamps = [file.stamp() for file in files]  # Each is (identity, size, a text that changes with the content).
    # The description is the whole tokenizer as JSON (`TokenizerDescription`), so any change to it changes the digests.
    settings = json.dumps([_VERSION, tokenizer.description, dataclasses.asdict(reading)], sort_keys=True)
    # For each file, a digest of the settings and of the files up to it.
    digests = list(itertools.accumulate(stamps, _digest, initial=_digest("", settings)))[1:]
    sizes = [size for _, size, _ in stamps]
    dtype = storage_type(tokenizer.size)
    # Keys of each file's content and of its path. They let a later command tell that it has the same inputs.
    contents = [raw_key(stamp, reading.text_key) for stamp in stamps] if made_from else []
    places = [_digest("", absolute_input(str(file)))[:16] for file in files] if made_from else []
    with locked(prefix):
        with contextlib.suppress(InputError):
            record = read_record(prefix, open_indexed(prefix))
            if record and record.inputs == digests[-1] and (skip_bad or not record.bad):
                return record
        if made_from:
            legacy_digest = _legacy_digest(stamps, tokenizer, reading)
            provenance = Provenance(
                made_from, contents, made_before=lambda old: old.inputs == legacy_digest, places=places
            )
            require_replaceable(prefix, provenance)
        if not reading.as_in_mxla_0_1:  # That release read a Git LFS pointer as data.
            for file, size in zip(files, sizes, strict=True):
                refuse_pointer(file, size)
        draft = draft_folder(prefix)
        # Resumes from the last journal line that still fits the inputs, and whose output has reached the disk.
        # `digests` is sliced, and not indexed, since a line may be from an attempt with more files.
        states = [
            state
            for state in _read_journal(draft)
            if digests[state.file : state.file + 1] == [state.inputs] and (skip_bad or not state.bad)
        ]
        while states and not IndexedWriter.reached(draft, dtype, states[-1].extent):
            states.pop()
        state = states[-1] if states else _JournalLine()
        if states:
            _log.info("going on from %s documents, in %s", f"{state.extent.documents:,}", files[state.file])
        (draft / "journal").write_text("".join(json.dumps(state) + "\n" for state in states))
        worker_count = (workers or loky.cpu_count()) if sum(sizes) >= _WORTH_WORKERS else 0
        jobs = _jobs(files, sizes, reading, state, skip_bad)
        try:
            with (
                IndexedWriter(draft, dtype, state.extent) as writer,
                _encoding(tokenizer, reading, worker_count, draft) as encode,
            ):
                journalled_at = time.monotonic()
                # A job's result has one part for each file that ends within it, and then the rest.
                for job, (*ended, rest) in encode(jobs):
                    for encoded in ended:
                        state = _add(writer, state, encoded, skip_bad)
                        state = state._replace(file_ends=[*state.file_ends, state.extent.tokens])
                    state = _add(writer, state, rest, skip_bad)
                    state = state._replace(inputs=digests[job.file], file=job.file, taken=job.taken)
                    if time.monotonic() - journalled_at >= _JOURNAL_SECONDS:
                        writer.sync()
                        with (draft / "journal").open("a") as journal:
                            journal.write(json.dumps(state) + "\n")
                        journalled_at = time.monotonic()
                    progress(job.read, sum(sizes), state.extent.tokens)
                if not state.extent.tokens:
                    others = f" and {len(files) - 1} more files" if len(files) > 1 else ""
                    raise InputError(f"There is no text in {files[0]}{others}: {state.empty} empty, {state.bad} bad.")
                supervised = dict(state.first).keys() == {True}  # There were examples, and no plain text.
                writer.finish(modes=supervised)  # A sequence's mode in the .idx says whether it is trained on.
        except BaseException:
            if not _read_journal(draft):
                shutil.rmtree(draft)
            raise
        record = TokenRecord(
            tokenizer=name,
            fingerprint=tokenizer.fingerprint,
            end=tokenizer.end,
            supervised=supervised,
            documents=state.extent.documents,
            tokens=state.extent.tokens,
            checksum=state.extent.checksum,
            empty=state.empty,
            bad=state.bad,
            inputs=digests[-1],
            made_from=list(made_from),
            contents=contents,
            places=places,
            file_ends=list(state.file_ends) if len(state.file_ends) == len(files) else (),
        )
        publish(prefix, record)
    return record


@contextlib.contextmanager
def preparing(name: str) -> Iterator[Callable[[int, int, int], None]]:
    """Yields a `progress` callback for `prepare`, which draws a bar in a terminal and else logs now and then."""
    console = Console(stderr=True)
    shown = time.monotonic()
    columns = BarColumn(16), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, TextColumn("{task.description}"), console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=None)

    def update(read: int, size: int, tokens: int) -> None:
        nonlocal shown
        bar.update(task, completed=read, total=size, description=f"{tokens:,} tokens")
        if not console.is_terminal and time.monotonic() - shown >= _QUIET_SECONDS:
            _log.info("tokenizing %s: %.0f%%, %s tokens", name, 100 * read / max(size, 1), f"{tokens:,}")
            shown = time.monotonic()

    with bar if console.is_terminal and _log.isEnabledFor(logging.WARNING) else contextlib.nullcontext():
        yield update


def _warn_of_unused_settings(files: Sequence[File], reading: Reading) -> None:
    """Warns of each setting that was changed but applies to none of these files' formats."""
    formats = {file.format or "text" for file in files}
    used = dict.fromkeys(("text_key", "columns"), formats != {"text"})
    used |= {"text_unit": "text" in formats, "quoted_fields": "table" in formats}
    for name, is_used in used.items():
        if not is_used and getattr(reading, name) != getattr(Reading, name):
            _log.warning("data.%s has no effect on files such as %s", name, files[0])


def _digest(earlier: str, value: object) -> str:
    return hashlib.sha256(json.dumps([earlier, value]).encode()).hexdigest()[:32]


def _legacy_digest(stamps: Sequence[object], tokenizer: Tokenizer, reading: Reading) -> str:
    """Computes `TokenRecord.inputs` as mxla 0.1 did, which is all that its records say of their inputs."""
    names = "text_key", "text_unit", "add_start", "add_end", "quoted_fields", "split_sentences", "pairs_apart"
    fields = {name: getattr(reading, name) for name in names} | {"pictures": None}
    settings = json.dumps([1, tokenizer.description, fields], sort_keys=True)
    return functools.reduce(_digest, stamps, _digest("", settings))


def _read_journal(draft: Path) -> list[_JournalLine]:
    """Reads the journal's lines, up to one that a crash left unfinished."""
    states = []
    with contextlib.suppress(OSError, ValueError, TypeError):
        for line in (draft / "journal").read_text().splitlines():
            state = _JournalLine(*json.loads(line))
            states.append(state._replace(extent=Extent(*state.extent)))
    return states


def _add(writer: IndexedWriter, state: _JournalLine, encoded: Encoded, skip_bad: bool) -> _JournalLine:
    """Writes encoded documents, and returns the progress after them. A bad entry is an error unless `skip_bad`."""
    if encoded.faults and not skip_bad:
        raise InputError(f"{encoded.faults[0]} --skip-bad-lines (data.skip_bad_lines) skips such lines.")
    for fault in encoded.faults[: max(_FAULTS_SHOWN - state.bad, 0)]:
        _log.warning("skipped %s", fault)
    first = encoded.first | dict(state.first)
    refuse_mixture(first)
    writer.add(encoded.tokens, encoded.lengths, encoded.sequences, encoded.modes)
    empty = state.empty + encoded.empty
    bad = state.bad + len(encoded.faults)
    return state._replace(extent=writer.extent, empty=empty, bad=bad, first=tuple(first.items()))


def _jobs(
    files: Sequence[File], sizes: Sequence[int], reading: Reading, start: _JournalLine, skip_bad: bool
) -> Iterator[_Job]:
    """Groups the files' entries from `start` on into jobs of about `_CHUNK` characters.

    Entries that an earlier attempt took are read again, which is quick, but not tokenized. Unless `skip_bad`, the jobs
    end with the first `Fault`, an entry that cannot be read, for which `_add` then raises.
    """
    entries: list[tuple[str, Entry]] = []
    ends: list[int] = []
    characters = 0  # The size of `entries`.
    read = sum(sizes[: start.file])
    for index, file in enumerate(files[start.file :], start.file):
        where = f"{file}, {unit(file)}"
        taken = start.taken if index == start.file else 0
        with reaching(file), file.open() as raw:
            file_entries = read_entries(
                file, raw, reading.keys, reading.columns, reading.text_unit, reading.quoted_fields
            )
            for entry in itertools.islice(file_entries, taken, None):
                _, size, content = entry
                entries.append((where, entry))
                characters += size + 16  # So that empty entries fill a job too.
                taken += 1
                fatal = not skip_bad and isinstance(content, Fault)
                if characters >= _CHUNK or fatal:
                    yield _Job(entries, file=index, taken=taken, read=read + raw.tell(), file_ends=ends)
                    entries = []
                    ends = []
                    characters = 0
                if fatal:
                    return
        read += sizes[index]
        if len(files) <= _MOST_FILE_ENDS:
            ends.append(len(entries))
    yield _Job(entries, file=len(files) - 1, taken=taken, read=read, file_ends=ends)


@contextlib.contextmanager
def _encoding(
    tokenizer: Tokenizer, reading: Reading, workers: int, draft: Path
) -> Iterator[Callable[[Iterator[_Job]], Iterator[tuple[_Job, list[Encoded]]]]]:
    """Yields a function that encodes jobs in order, with only a few in flight. With no `workers` it runs here."""
    if not workers:
        encoder = DocumentEncoder(tokenizer, reading)
        yield lambda jobs: ((job, _by_file(encoder, job)) for job in jobs)
        return
    # A long argument would fill its pipe, and so make each worker's start wait for the imports of the one before.
    (draft / "tokenizer").write_text(json.dumps(tokenizer.description))
    # Unlike the standard library's pools, loky neither forks JAX's threads nor runs the user's script again.
    pool = loky.ProcessPoolExecutor(
        workers,
        initializer=_start_worker,
        initargs=(draft / "tokenizer", reading, os.getpid()),
        env={"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"},
    )
    in_flight: collections.deque[tuple[_Job, Any]] = collections.deque()

    def encode(jobs: Iterator[_Job]) -> Iterator[tuple[_Job, list[Encoded]]]:
        while True:
            for job in itertools.islice(jobs, 4 * workers - len(in_flight)):
                in_flight.append((job, pool.submit(_work, job)))
                last_size = 0
                if job.entries:
                    _, (_, last_size, _) = job.entries[-1]
                if last_size > 16 * _CHUNK and len(in_flight) >= workers:
                    break  # After a very long document, one job for each worker is enough, and not four.
            if not in_flight:
                return
            job, future = in_flight.popleft()
            yield job, future.result()

    try:
        yield encode
    except loky.BrokenProcessPool:
        raise InputError("A worker died, most likely for lack of memory: run again with fewer --workers.") from None
    finally:
        for _, future in in_flight:
            future.cancel()
        pool.shutdown()


_encoder: DocumentEncoder  # In a worker process only.


def _start_worker(description: Path, reading: Reading, parent: int) -> None:
    """Builds the worker's encoder, and makes the worker ignore Ctrl-C and end when its parent does."""

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    global _encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    _encoder = DocumentEncoder(restore_tokenizer(json.loads(description.read_text())), reading)


def _work(job: _Job) -> list[Encoded]:
    return _by_file(_encoder, job)


def _by_file(encoder: DocumentEncoder, job: _Job) -> list[Encoded]:
    """Encodes a job in parts: the entries up to each end of a file, and then the rest."""
    edges = [0, *job.file_ends, len(job.entries)]
    return [encoder(job.entries[start:stop]) for start, stop in itertools.pairwise(edges)]
