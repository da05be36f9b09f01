"""Files as people save them give the same tokens, or a message that names the line."""

import bz2
import csv
import gzip
import io
import json
import lzma

import fsspec
import pyarrow as pa
import pyarrow.parquet
import pytest

from mxla import InputError
from mxla.data.readers import entries
from mxla.data.readers.files import find_files
from mxla.data.store.conversion import prepare_files
from mxla.data.store.indexed import open_indexed
from mxla.data.store.record import read_record
from tests.data.files import TEXTS, as_lines, byte_pairs, documents, prepared, save, write

RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = as_lines(RECORDS)
BYTES = [[*text.encode(), 256] for text in TEXTS]


def table(header=("id", "text"), rows=None, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *(rows or enumerate(TEXTS))])
    return text.getvalue()


def columns(writer, records=RECORDS):
    rows, sink = pa.Table.from_pylist(records), io.BytesIO()
    with writer(sink, rows.schema) as opened:
        for start in range(0, len(rows), 2):
            opened.write_table(rows.slice(start, 2))
    return sink.getvalue()


def windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


FORMS = {
    "lines": {"a.jsonl": LINES},
    "part": {"a.jsonl.00": LINES},
    "windows lines": {"A.JSONL": windows(LINES)},
    "blank lines, no last newline": {"a.json": "\n" + LINES.replace("}\n", "}\n  \n").rstrip()},
    "null and empty": {"a[1].jsonl": as_lines([None, *TEXTS, ""])},
    "joined files": {"a.jsonl": "".join(windows(as_lines([text])) for text in TEXTS)},
    "gzip": {"a.json.gz": gzip.compress(LINES.encode())},
    "gzip members": {"a.jsonl.GZ": b"".join(gzip.compress(as_lines([text]).encode()) for text in TEXTS)},
    "zstd frames": {"a.jsonl.zst": b"".join(entries.zstd.compress(as_lines([text]).encode()) for text in TEXTS)},
    "bzip2": {"a.jsonl.bz2": bz2.compress(LINES.encode())},
    "xz": {"a.jsonl.xz": lzma.compress(LINES.encode())},
    "array": {"a.json": json.dumps(RECORDS)},
    "windows array": {"a.json": windows(json.dumps(RECORDS, indent=2))},
    "printed objects": {"a.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS)},
    "parquet": {"a.PARQUET": columns(pa.parquet.ParquetWriter, [*RECORDS, {"id": 9, "text": None}])},
    "arrow file": {"a.arrow": columns(pa.ipc.new_file)},
    "arrow stream": {"a.arrow": columns(pa.ipc.new_stream)},
    "csv": {"a.csv": table()},
    "windows csv": {"A.CSV": windows(table(("ID", "Text")))},
    "semicolons": {"a.csv": table(delimiter=";") + "\n;\n"},
    "spaces after commas": {"a.csv": "id, text\n" + "".join(f"1, {table([t], [[]], quoting=1)[:-1]}" for t in TEXTS)},
    "a title that is the key": {"a.csv": "Text\n\n" + table()},
    "one column": {"a.csv": table(["text"], [[text] for text in TEXTS])},
    "tsv": {"a.tsv.gz": gzip.compress(table(delimiter="\t").encode())},
    "text": {f"{n}.{'txt' if n % 2 else 'md'}": text for n, text in enumerate(TEXTS)} | {"empty.txt": ""},
    "windows text": {f"{n}.TXT": windows(f"\n{text}\n\n") for n, text in enumerate(TEXTS)},
}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    inner = byte_pairs()
    return save(inner, tmp_path_factory.mktemp("pairs")), [[*inner.encode(text).ids, 0] for text in TEXTS]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_tokenizers_own_tokens(form, pairs, tmp_path):
    name, wanted = pairs
    assert prepared(tmp_path, FORMS[form], tokenizer=name) == wanted


@pytest.mark.parametrize("form", ["gzip", "parquet", "arrow file", "text"])
def test_an_fsspec_address_is_read_as_a_folder_is(form, tmp_path):
    root = f"memory://{tmp_path.name}"
    for name, content in FORMS[form].items():
        with fsspec.open(f"{root}/{name}", "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
    assert prepared(tmp_path, {}, root) == prepared(tmp_path, {}, f"{root}/*") == BYTES


@pytest.mark.parametrize("path", ["set", "set/**", "set/**/*.txt"])
def test_folders_and_globs_are_read_once_in_sorted_order(path, tmp_path):
    files = {"set/b/c.txt": TEXTS[1], "set/a.txt": TEXTS[0], "set/.hidden/x.txt": "no"}
    assert prepared(tmp_path, files, path) == BYTES[:2]


def test_files_left_out_of_a_folder_are_reported(tmp_path, capsys):
    assert prepared(tmp_path, {"set/a.jsonl": LINES, "set/b.pdf": "%PDF", "set/README.md": "About"}, "set") == BYTES
    assert "left out 2 other files" in capsys.readouterr().err


def test_links_and_backups_do_not_repeat_a_file(tmp_path):
    (tmp_path / "set/v1").mkdir(parents=True)
    (tmp_path / "set/latest").symlink_to("v1")
    assert prepared(tmp_path, {f"set/v1/a.jsonl{end}": LINES for end in ("", ".bak", ".tmp", ".orig")}, "set") == BYTES
    (tmp_path / "set/v1/b.jsonl").symlink_to("gone")
    with pytest.raises(InputError, match=r"Cannot read .*b\.jsonl"):
        prepared(tmp_path, {}, "set/v1/*.jsonl")


def test_a_folder_is_told_from_token_files_of_its_name(tmp_path):
    write(tmp_path, {"set/a.jsonl": LINES})
    name = str(tmp_path / "set")
    for _ in range(2):
        assert documents(prepare_files([name], name, {}, None)[0]) == BYTES
    assert find_files(name).prefixes and find_files(name + "/").raw


def test_quotes_can_be_text(tmp_path):
    found = prepared(tmp_path, {"a.tsv": 'id\ttext\n1\t"a" b\n2\tc"\n'}, quoted_fields=False)
    assert found == [[*b'"a" b', 256], [*b'c"', 256]]


def test_the_output_follows_the_file_and_the_settings(tmp_path):
    assert prepared(tmp_path, {"a.jsonl": '{"text": "a", "body": "b"}'}) == [[97, 256]]
    assert prepared(tmp_path, {}, "a.jsonl", text_key="body") == [[98, 256]]
    assert prepared(tmp_path, {"a.jsonl": '{"text": "a", "body": "c"}'}, text_key="body") == [[99, 256]]


@pytest.mark.parametrize(
    ("unit", "texts"), [("file", ["a\nb\n \nc"]), ("paragraph", ["a\nb", "c"]), ("line", ["a", "b", "c"])]
)
def test_a_text_file_is_cut_as_asked(unit, texts, tmp_path):
    assert prepared(tmp_path, {"a.txt": "a\nb\n \nc\n"}, text_unit=unit) == [[*text.encode(), 256] for text in texts]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": LINES + '{"text": "cut'}, r"a.jsonl, line 6: not JSON"),
        ({"a.jsonl": '\n{"body": "x"}'}, r"line 2: no key 'text' among \['body'\].*--text-key"),
        ({"a.jsonl": '{"text": 3}'}, "line 1: 'text' holds int"),
        ({"a.jsonl": '"text"'}, "line 1: expected an object"),
        ({"a.jsonl": '{"text": "\\ud83d"}'}, "line 1: .*surrogate"),
        ({"a.jsonl": LINES.encode() + b'{"text": "caf\xe9"}'}, "line 6: this is not UTF-8"),
        ({"a.json": '[\n{"text": "a"},\n{"text": "b"'}, "a.json, line 3: not JSON"),
        ({"a.json": '[{"text": "a"}]\n[{"text": "b"}]'}, "more follows the array's end"),
        ({"a.jsonl.gz": gzip.compress(LINES.encode())[:-12]}, "Cannot read .*a.jsonl.gz"),
        ({"a.jsonl.zst": entries.zstd.compress(LINES.encode())[:-3]}, "Cannot read .*a.jsonl.zst"),
        ({"a.txt": "one\ntwo\ncafé".encode("cp1252")}, "line 3: this is not UTF-8"),
        ({"a.txt": "one".encode("utf-16-le")}, "line 1: this is not UTF-8"),
        ({"a.txt": ""}, "no text in"),
        ({"a.csv": "id;body\n1;x"}, r"no key 'text' among \['id', 'body'\]"),
        ({"a.csv": "id,text\n1,x\n2,well, no"}, "line 3: 3 fields, but the header has 2"),
        ({"a.csv": 'id,text\n1,"x\n2,y'}, "line 2: a quoted field does not end well"),
        ({"a.tsv": 'id\ttext\n1\t"It\n2\tis\n3\t6 ft 2"\n'}, "line 2: a quote joins what look like 3 rows"),
        ({"a.csv": "a,x\nb,y\nc,text\nd,z"}, r"no key 'text' among \['a', 'x'\]"),
        ({"a": json.dumps(RECORDS)}, "looks like JSON"),
        ({"a.jsonl": '{"prompt": "a", "completion": 0}'}, "'completion' holds int"),
        ({"a.parquet": "PAR1"}, "Cannot read .*a.parquet"),
        ({"a.parquet": columns(pa.parquet.ParquetWriter, [{"body": "x"}])}, r"no key 'text' among \['body'\]"),
        ({"a.zip": "PK"}, "does not read .zip"),
    ],
)
def test_a_bad_file_is_named_and_leaves_nothing(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, files)
    assert not list(tmp_path.glob(".out/tokens*"))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no data at .*typo.txt"):
        prepared(tmp_path, {"a.txt": "x"}, "a.txt", "typo.txt")


def test_bad_lines_are_skipped_and_counted_only_on_request(tmp_path, capsys):
    files = {"a.jsonl": b'[INFO] a\n{"text": "\xe9"}\n{"body": 1}\n{"text": null}\n' + LINES.encode()}
    assert prepared(tmp_path, files, skip_bad_lines=True) == BYTES
    record = read_record(tmp_path / ".out/tokens", open_indexed(tmp_path / ".out/tokens"))
    assert record.summary().endswith("in 5 documents, 1 empty skipped, 3 bad skipped")
    assert "a.jsonl, line 2: this is not UTF-8" in capsys.readouterr().err
    with pytest.raises(InputError, match="line 1: not JSON"):
        prepared(tmp_path, {}, "a.jsonl")


LONG = {
    "a.txt": lambda text: text,
    "a.jsonl": lambda text: as_lines([text]),
    "a.json": lambda text: json.dumps([{"text": text}]),
    "a.csv": lambda text: table(rows=[(1, text)]),
    "a.parquet": lambda text: columns(pa.parquet.ParquetWriter, [{"text": text}]),
}


@pytest.mark.parametrize("name", LONG)
def test_a_book_is_kept_whole_and_a_document_past_the_limit_is_refused(name, tmp_path):
    (book,) = prepared(tmp_path, {name: LONG[name]("word " * 10**5)})
    assert book == [*b"word " * 10**5, 256]
    with pytest.raises(InputError, match="at most 33,554,432 characters"):
        prepared(tmp_path, {name: LONG[name]("x" * (entries.LIMIT + 1))})


@pytest.mark.parametrize(
    ("setting", "value", "idle", "used"),
    [
        ("text_key", "text", "a.txt", "a.csv"),
        ("text_unit", "line", "a.csv", "a.txt"),
        ("quoted_fields", False, "a.txt", "a.csv"),
    ],
)
def test_a_setting_that_none_of_the_files_can_use_gets_a_warning(tmp_path, capsys, setting, value, idle, used):
    prepared(tmp_path, {idle: "text\none", used: "text\ntwo"}, **{setting: value})
    assert "no effect" not in capsys.readouterr().err
    prepared(tmp_path / "alone", {idle: "text\none"}, **{setting: value})
    assert f"data.{setting} has no effect on files such as {tmp_path / 'alone' / idle}" in capsys.readouterr().err
