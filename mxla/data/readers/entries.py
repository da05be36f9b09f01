"""Cuts a raw data file into entries, in constant memory: plain text, JSON, CSV or TSV, Parquet or Arrow.

An entry is what may become one document or one fine-tuning example: a line, a table's row or a text. `prepare`, in
`store/prepare.py`, reads the entries, and its workers tokenize them. Throughout, `keys` are the JSON keys or columns
that are wanted (`Reading.keys` in `store/documents.py`), and `names` are those that a file actually has. The last key
is that of plain text. With `data.text_key` it is the only one, and otherwise those of fine-tuning examples precede it.
"""

import bz2
import csv
import gzip
import io
import itertools
import json
import logging
import lzma
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, TextIO

from mxla.data.readers.columns import ALL_COLUMNS, EXAMPLE_KEYS, Columns, find_key, has_content, no_key, renamed
from mxla.data.readers.files import File, reaching
from mxla.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LIMIT = 2**25  # Characters in a document or line: ten times War and Peace.
_TOO_LONG = f"a document may have at most {LIMIT:,} characters, counted as its file spells them. Split it"
_NOT_UTF8 = "this is not UTF-8 text, or it holds a zero byte. Save the file as UTF-8."
_QUOTES = "Double the quotes inside it or, if quotes are just text here, set --no-quoted-fields (data.quoted_fields)"
_SEPARATORS = re.compile(r"[\s,]*")
_HEADER_WITHIN = 10  # Lines of titles that may stand above a table's header.
_ARROW_BATCH_ROWS = 64  # Rows that are converted to Python objects at a time.
IMAGE_KEYS = ("image", "images")
_log = logging.getLogger(__name__)


class Fault(NamedTuple):
    """An entry that cannot be read."""

    why: str


class Text(NamedTuple):
    """A document from a plain text file."""

    text: str


class ArrowRow(dict[str, Any]):
    """A row of Parquet or Arrow. A nested object has every key that occurs in its column, with null where unused."""


class CsvRow(dict[str, Any]):
    """A row of CSV, in which every value is text."""


# The number of the line or row (from 1), the size in characters, and the content. A plain string is JSON text, which is
# left for a worker to parse.
type Entry = tuple[int, int, str | Text | Fault | dict[str, Any]]


def unit(file: File) -> str:
    """Returns the word by which messages count this file's entries."""
    return "row" if file.format in ("parquet", "arrow") else "line"


def not_utf8(text: str) -> int | None:
    """Returns the place of the first byte that was not UTF-8, or None. UTF-16 without a BOM shows by its zeros."""
    try:
        if not text.isascii():
            text.encode()  # Raises on the surrogates that stand for undecodable bytes.
    except UnicodeEncodeError as error:
        return error.start
    return text.index("\0") if "\0" in text else None


def read_entries(
    file: File, raw: BinaryIO, keys: Sequence[str], columns: Columns, text_unit: str, quoted: bool
) -> Iterator[Entry]:
    """Yields the entries of `file` from its open, possibly compressed bytes `raw`.

    `text_unit` says what one document of a plain text file is: "file", "paragraph" or "line". `quoted` allows quoted
    fields in CSV. A bad entry that can be skipped is yielded as a `Fault`, and any other error raises InputError.
    The rows of a table have `columns` renamed. Those of JSON do not.
    """
    with reaching(file):  # Turns an error of the file system or the decompressor into an InputError.
        stream = _decompressed(raw, file.compression)
        if unit(file) == "row":
            yield from _arrow_entries(stream, file, keys, columns)
            return
        # Bytes that are not UTF-8 are kept as surrogates, so that their line can be named.
        text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
        if file.format == "json":
            yield from _json_entries(text, file)
        elif file.format == "table":  # CSV or TSV.
            yield from _csv_entries(text, file, keys, columns, quoted)
        else:
            yield from _text_entries(text, text_unit, check_start=file if file.format is None else None)
        text.detach()


def _decompressed(raw: BinaryIO, compression: str | None) -> Any:
    if compression in ("zst", "zstd"):  # Large dumps are made with `zstd --long=31`.
        return zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31})
    openers: dict[str, Callable[[BinaryIO], Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
    return openers[compression](raw) if compression else raw


def _length_without_newline(text: str) -> int:
    return len(text) - 1 if text.endswith("\n") else len(text)


def _lines(text: TextIO, number: int = 1) -> Iterator[tuple[int, str | Fault]]:
    """Yields numbered lines, with a `Fault` for each that is too long or not UTF-8."""
    while line := text.readline(LIMIT + 2):  # Room for the newline, and for one character too many.
        if _length_without_newline(line) > LIMIT:
            yield number, Fault(f"{_TOO_LONG}.")
            while line and not line.endswith("\n"):
                line = text.readline(LIMIT)
        else:
            yield number, line if not_utf8(line) is None else Fault(_NOT_UTF8)
        number += 1


def _text_entries(text: TextIO, text_unit: str, check_start: File | None) -> Iterator[Entry]:
    """Yields a text file whole, by paragraph or by line, without the blank lines around a document.

    `check_start` is the file if its name gives no format, and else None. When such a file is read whole, it is refused
    if it looks like JSON.
    """
    if text_unit == "file":
        content = text.read(LIMIT + 2)
        # The pattern is the start of an array of objects, or a line with one object and the start of a second.
        if check_start and re.match(r'\s*(\{\s*".*\}\s*\n|\[)\s*\{\s*"', content):
            raise InputError(f"{check_start} looks like JSON: end its name with .jsonl, or with .txt if it is not.")
        if _length_without_newline(content) > LIMIT:
            yield 1, 0, Fault(f"{_TOO_LONG}, or set --text-unit (data.text_unit) to `paragraph` or `line`.")
        elif (place := not_utf8(content)) is not None:
            yield 1 + content.count("\n", 0, place), 0, Fault(_NOT_UTF8)
        else:
            yield 1, len(content), Text(content.strip("\n") if content.strip() else "")
        return
    for blank, lines in itertools.groupby(_lines(text), lambda item: isinstance(item[1], str) and item[1].isspace()):
        if blank:
            continue
        if text_unit == "line":
            for line in lines:
                yield _paragraph([line])
        else:
            yield _paragraph(lines)


def _paragraph(lines: Any) -> Entry:
    """Joins numbered lines into one entry, or returns their first fault."""
    parts = []
    size = 0
    for number, line in lines:
        if isinstance(line, Fault):
            return number, 0, line
        parts.append(line)
        size += len(line)
        if size > LIMIT + 1:
            return number - len(parts) + 1, 0, Fault(f"{_TOO_LONG}, or set --text-unit (data.text_unit) to `line`.")
    return number - len(parts) + 1, size, Text("".join(parts).removesuffix("\n"))


def _json_entries(text: TextIO, file: File) -> Iterator[Entry]:
    """Yields the entries of JSON Lines, of a JSON array, or of objects that were printed over several lines."""
    number = 1
    while (start := text.read(1)).isspace():
        if start == "\n":
            number += 1
    if start == "[":
        start += text.read(1)
        if not start[1:].isalnum():  # Not a stray line such as `[INFO] ...`.
            yield from _json_values(text, file, start[1:], number, array=True)
            return
    first = start + text.readline(LIMIT + 1)
    if first.strip() == "{":  # Objects that were printed over several lines.
        yield from _json_values(text, file, first, number, array=False)
        return
    lines = itertools.chain(_lines(io.StringIO(first), number), _lines_after(text, first, number + 1))
    for number, line in lines:
        if isinstance(line, Fault):
            yield number, 0, line
        elif line.strip():
            yield number, len(line), line


def _lines_after(text: TextIO, first: str, number: int) -> Iterator[tuple[int, str | Fault]]:
    """Skips the rest of the line `first`, if that was too long to read whole, and yields the following lines."""
    while first and not first.endswith("\n"):
        first = text.readline(LIMIT)
    yield from _lines(text, number)


def _json_values(text: TextIO, file: File, buffer: str, line: int, *, array: bool) -> Iterator[Entry]:
    """Yields the objects of a JSON array or, without `array`, objects that simply follow each other.

    `buffer` is the text that has been read already, and `line` is the number of the line on which it starts. A broken
    object ends the file with an error, since the next cannot be found.
    """
    decoder = json.JSONDecoder()
    place = 0  # In `buffer`.
    more = True  # Whether the file may have text after `buffer`.
    while True:
        start = _SEPARATORS.match(buffer, place).end()  # type: ignore[union-attr]
        line += buffer.count("\n", place, start)
        place = start
        if array and buffer.startswith("]", place):
            if (buffer[place + 1 :] + text.read(LIMIT)).strip():
                raise InputError(f"{file}, line {line}: more follows the array's end. Give one object a line.")
            return
        if place == len(buffer) and not more and not array:
            return
        try:
            value, end = decoder.raw_decode(buffer, place)
        except (json.JSONDecodeError, RecursionError) as error:
            buffered = len(buffer) - place
            if more and buffered <= LIMIT:
                block = text.read(min(max(buffered, 2**16), LIMIT + 1 - buffered))
                buffer = buffer[place:] + block
                place = 0
                more = bool(block)
                continue
            why = getattr(error, "msg", "nested too deeply")
            at = getattr(error, "pos", place)
            # An error in an open string or at the buffer's very end means that the value was cut off, not malformed.
            too_long = more and (why.startswith("Unterminated") or at > len(buffer) - 8)
            if not too_long:
                line += buffer.count("\n", place, at)
            raise InputError(
                f"{file}, line {line}: " + (f"{_TOO_LONG}." if too_long else f"not JSON ({why}).")
            ) from None
        if (wrong := not_utf8(buffer[place:end])) is not None:
            yield line + buffer.count("\n", place, place + wrong), 0, Fault(_NOT_UTF8)
        else:
            yield line, end - place, value if isinstance(value, dict) else buffer[place:end]
        line += buffer.count("\n", place, end)
        place = end


def _csv_entries(text: TextIO, file: File, keys: Sequence[str], columns: Columns, quoted: bool) -> Iterator[Entry]:
    """Yields the rows of a CSV or TSV file, whose header and delimiter are detected."""
    csv.field_size_limit(max(csv.field_size_limit(), LIMIT))

    def lines() -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline(LIMIT + 2), ""), 1):
            if len(line) > LIMIT + 1:
                raise InputError(f"{file}, line {number}: {_TOO_LONG}.")
            yield line

    source = lines()
    top = list(itertools.islice(source, _HEADER_WITHIN + 1))
    header_line, delimiter, header = _find_header(top, file, keys, columns)
    reader = csv.reader(
        itertools.chain(top[header_line:], source),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=bool(header_line) and f"{delimiter} " in top[header_line - 1],
        strict=True,
    )
    while True:
        number = header_line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:  # Where the row ends is unknown, so it cannot be skipped.
            why = _TOO_LONG if "limit" in str(error) else f"a quoted field does not end well. {_QUOTES}"
            raise InputError(f"{file}, line {number}: {why}.") from None
        if not cells or (len(header) > 1 and len(cells) == 1 and not cells[0].strip()):
            continue
        joined = "".join(cells)
        spanned = delimiter.join(cells).split("\n")  # The lines of the file that the row spans.
        # If each of those lines has all its tabs, a stray quotation mark has most likely swallowed whole rows.
        if delimiter == "\t" and spanned[1:] and all(line.count("\t") == len(header) - 1 for line in spanned):
            raise InputError(f"{file}, line {number}: a quote joins what look like {len(spanned)} rows. {_QUOTES}.")
        if (place := not_utf8(joined)) is not None:
            yield number + joined.count("\n", 0, place), 0, Fault(_NOT_UTF8)
        elif joined and (len(cells) < len(header) or any(cells[len(header) :])):
            why = f"{len(cells)} fields, but the header has {len(header)}. Quote a text that holds {delimiter!r}."
            yield number, 0, Fault(why)
        else:
            yield number, len(joined), CsvRow(zip(header, cells + [""] * len(header), strict=False))


def _find_header(lines: Sequence[str], file: File, keys: Sequence[str], columns: Columns) -> tuple[int, str, list[str]]:
    """Finds the first line that names a wanted column. Titles may stand above it.

    Returns its line number, the delimiter with which it names the column, and the names. The number is 0 for an empty
    file.
    """
    above: list[list[str]] = []  # The cells of each line before the header.
    for number, line in enumerate(lines, 1):
        if not_utf8(line) is not None:
            raise InputError(f"{file}, line {number}: {_NOT_UTF8}")
        delimiter, names = _split_header(line, keys, columns)
        if has_content(list(dict.fromkeys(names)), keys):
            _, below = _split_header(next((line for line in lines[number:] if line.strip()), ""), keys, columns)
            # A lone word such as "text" is only a title if the next line is a wider header with the text's key.
            if len(names) > 1 or not (len(below) > 1 and any(find_key(below, key) for key in keys[-1:])):
                break
        if names and not line.startswith("sep="):  # Excel's hint at the delimiter is no title.
            above.append(names)
    else:
        number = 0
    # If the lines above are as wide as the supposed header, they are the table, and a cell merely equals a key.
    rows_above = len(above) > 1 and 1 < len(names) <= len(above[-1]) == len(above[0])
    if above and (not number or rows_above):
        raise InputError(f"{file}, line 1: {no_key(above[0], keys)}")
    if not number:
        return 0, ",", []
    wanted = [name for name in names if find_key(keys, name)]
    if len(set(wanted)) < len(wanted):
        raise InputError(f"{file}, line {number}: the header has a name twice: {wanted}. Rename one.")
    if above:
        _log.warning("%s: the header is line %d, and what stands above it is left out", file, number)
    return number, delimiter if delimiter in line else "\0", names  # With one column, no mark is a delimiter.


def _split_header(line: str, keys: Sequence[str], columns: Columns) -> tuple[str, list[str]]:
    """Splits a line by the delimiter that finds a wanted column or, failing that, the most columns."""
    by_delimiter = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in ",\t;|"}
    for names in by_delimiter.values():
        while names and not names[-1].strip():
            names.pop()
        names[:] = renamed(names, columns)
    fitting = (item for item in by_delimiter.items() if has_content(list(dict.fromkeys(item[1])), keys))
    return next(fitting, None) or max(by_delimiter.items(), key=lambda item: len(item[1]))


def _arrow_entries(stream: BinaryIO, file: File, keys: Sequence[str], columns: Columns) -> Iterator[Entry]:
    """Yields the rows of a Parquet or Arrow file, reading only the wanted columns."""
    import pyarrow as pa
    import pyarrow.parquet

    def wanted(stored_names: list[str]) -> dict[str, str]:
        """Returns the columns to read, each with its new name."""
        names = renamed(stored_names, columns)
        if not has_content(names, keys):
            raise InputError(f"{file}: {no_key(names, keys)}")
        name_of_key = {key: name for key in keys if (name := find_key(names, key))}
        read = set(names if ALL_COLUMNS in keys[:-1] else name_of_key.values())
        # Unless `data.text_key` is set, an example's images are read too, to be refused and not silently lost.
        if name_of_key.keys() & {*EXAMPLE_KEYS} and len(keys) > 1:
            read.update(IMAGE_KEYS)
        return {stored: name for stored, name in zip(stored_names, names, strict=True) if name in read}

    if file.format == "parquet":
        table = pa.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        selected = wanted(table.schema_arrow.names)
        batches = table.iter_batches(_ARROW_BATCH_ROWS, columns=list(selected), use_threads=False)
    else:
        seekable = stream.read(6) == b"ARROW1"  # Arrow's file format begins so, and its stream format does not.
        stream.seek(0)
        reader = pa.ipc.open_file(stream) if seekable else pa.ipc.open_stream(stream)
        stored_batches = map(reader.get_batch, range(reader.num_record_batches)) if seekable else reader
        selected = wanted(reader.schema.names) if reader.schema.names else {}
        batches = (
            batch.select(list(selected)).slice(n, _ARROW_BATCH_ROWS)
            for batch in stored_batches
            for n in range(0, len(batch), _ARROW_BATCH_ROWS)
        )
    number = 1
    for batch in (stored.rename_columns([selected[name] for name in stored.schema.names]) for stored in batches):
        try:
            rows: list[ArrowRow | Fault] = list(map(ArrowRow, batch.to_pylist()))
        except UnicodeDecodeError:
            rows = [_single_row(batch.slice(n, 1)) for n in range(len(batch))]
        for row in rows:
            size = 0 if isinstance(row, Fault) else max(map(_characters, row.values()))
            yield (number, size, row) if size <= LIMIT else (number, 0, Fault(f"{_TOO_LONG}."))
            number += 1


def _single_row(batch: Any) -> ArrowRow | Fault:
    """Converts a batch of one row, to find which row of a larger batch is not UTF-8."""
    try:
        return ArrowRow(batch.to_pylist()[0])
    except UnicodeDecodeError:
        return Fault(_NOT_UTF8)


def _characters(value: Any) -> int:
    return len(value if isinstance(value, str | bytes) else str(value))
