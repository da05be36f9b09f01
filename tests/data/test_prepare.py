"""Token files are whole or absent, and the same however they came about."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxla import InputError
from mxla.data.store import prepare
from mxla.data.store.conversion import merge_files, prepare_files
from mxla.data.store.indexed import IndexedWriter, open_indexed
from tests.data.files import as_lines, documents, prepared, save_words, token_file, write

TEXTS = [f"{n} " * (1 + n % 50) for n in range(3000)]
WANTED = [[*text.encode(), 256] for text in TEXTS]
# The command, with chunks so small that a little text keeps the workers and the journal busy.
COMMAND = """
import signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for a job in the background.
from mxla.cli.main import main
from mxla.data.store import prepare
prepare._CHUNK, prepare._WORTH_WORKERS, prepare._JOURNAL_SECONDS = 2000, 0, 0
add, pause = prepare._add, float(sys.argv.pop())
prepare._add = lambda *arguments: (time.sleep(pause), add(*arguments))[1]
main()
"""


@pytest.fixture
def inputs(tmp_path):
    return write(tmp_path, {f"in/{n}.jsonl": as_lines(TEXTS[1000 * n : 1000 * (n + 1)]) for n in range(3)})


def start(folder, workers, pause=0):
    arguments = [folder / "in", "--out", folder / "out", "--tokenizer", "bytes", "--workers", workers, pause]
    command = [sys.executable, "-c", COMMAND, "data", "prepare", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def contents(prefix):
    return [prefix.with_suffix(suffix).read_bytes() for suffix in (".bin", ".idx")]


@pytest.mark.parametrize("workers", [1, 3])
def test_the_bytes_do_not_depend_on_the_workers(workers, inputs, tmp_path):
    assert "tokens in 3,000 documents" in start(tmp_path, workers).communicate()[0]
    assert prepared(tmp_path, {}, "in") == WANTED
    assert contents(tmp_path / "out") == contents(tmp_path / ".out/tokens")
    assert {path.name for path in tmp_path.iterdir()} == {"in", ".out", "out.bin", "out.idx", "out.mxla.json"}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_goes_on_where_it_was(how, inputs, tmp_path):
    process, journal = start(tmp_path, 2, pause=0.05), tmp_path / "out.partial/journal"
    while process.poll() is None and not (journal.exists() and journal.read_text().count("\n") > 5):
        time.sleep(0.05)
    process.send_signal(how)
    assert "Traceback" not in process.communicate()[1] and process.returncode
    assert [path.name for path in tmp_path.glob("out*")] == ["out.partial"]
    assert "going on from" in start(tmp_path, 1).communicate()[1]
    assert documents(tmp_path / "out") == WANTED


def test_mending_a_line_keeps_the_work_on_earlier_files_and_no_other(inputs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(prepare, "_CHUNK", 2000)
    monkeypatch.setattr(prepare, "_JOURNAL_SECONDS", 0)
    write(tmp_path, {"in/2.jsonl": as_lines(["other"] * 1000) + "{"})
    with pytest.raises(InputError, match=r"2.jsonl, line 1001"):
        prepared(tmp_path, {}, "in")
    assert prepared(tmp_path, {"in/2.jsonl": as_lines(TEXTS[2000:])}, "in") == WANTED
    assert "going on from 1,9" in capsys.readouterr().err


def test_a_failure_keeps_the_earlier_output_and_foreign_files_are_never_replaced(tmp_path):
    prepared(tmp_path, {"a.jsonl": as_lines(["a"])})
    with pytest.raises(InputError, match="not JSON"):
        prepared(tmp_path, {"a.jsonl": "{{"})
    assert documents(tmp_path / ".out/tokens") == [[97, 256]]
    with pytest.raises(InputError, match=r"theirs.bin exists"):
        prepare_files(write(tmp_path, {"a.txt": "a"}), token_file(tmp_path / "theirs", [[1]]), {}, None)


def test_merged_parts_equal_the_whole_and_another_tokenizer_is_refused(inputs, tmp_path):
    parts = [str(prepare_files([path], f"{path}-part", {}, None)[0]) for path in inputs]
    merge_files(parts, str(tmp_path / "merged"))
    prepare_files(inputs, str(tmp_path / "whole"), {}, None)
    assert contents(tmp_path / "merged") == contents(tmp_path / "whole")
    prepare_files(inputs[:1], parts[0], {"tokenizer": save_words(tmp_path / "words", {"?": 0, "<stop>": 1})}, None)
    with pytest.raises(InputError, match=r"made with the tokenizer .*words, but"):
        merge_files(parts, str(tmp_path / "merged"))


def test_a_merge_widens_the_type(tmp_path):
    merge_files([token_file(tmp_path / "a", [[65535]]), token_file(tmp_path / "b", [[65536]], "<i4")], f"{tmp_path}/c")
    assert documents(tmp_path / "c") == [[65535], [65536]]


@given(st.lists(st.lists(st.lists(st.integers(0, 65535), max_size=5), max_size=3), max_size=6), st.integers(0, 6))
def test_an_index_makes_the_round_trip_also_across_two_writers(tmp_path_factory, written, cut):
    folder, extent = tmp_path_factory.mktemp("trip"), ()
    for part in (written[:cut], written[cut:]):
        sequences = [sequence for document in part for sequence in document]
        with IndexedWriter(folder, "<u2", *extent) as writer:
            lengths, counts = (np.array(list(map(len, runs)), int) for runs in (sequences, part))
            writer.add(np.array([token for x in sequences for token in x]), lengths, counts, None)
            writer.finish(modes=False)
        extent = (writer.extent,)
    for name in ("bin", "idx"):
        (folder / name).replace(folder / f"a.{name}")
    assert documents(folder / "a") == [[token for x in document for token in x] for document in written]
    assert open_indexed(folder / "a").lengths.tolist() == [len(x) for document in written for x in document]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".idx", lambda raw: raw[:-5], "a.idx is truncated"),
        (".idx", lambda raw: raw[:12], "a.idx is truncated"),
        (".idx", lambda raw: b"", "a.idx is truncated"),
        (".idx", lambda raw: b"TNTIDX\0\0" + raw[8:], "a.idx is not a Megatron index"),
        (".idx", lambda raw: raw[:9] + b"\2" + raw[10:], "a.idx has version 2"),
        (".idx", lambda raw: raw[:34] + b"\7" + raw[35:], "a.idx is damaged"),
        (".bin", lambda raw: raw[:-2], "a.bin has 8 bytes, but .*a.idx describes 10"),
        (".bin", lambda raw: raw + raw, "a.bin has 20 bytes"),
    ],
)
def test_a_damaged_pair_is_refused_by_name(suffix, damage, message, tmp_path):
    path = (tmp_path / token_file(tmp_path / "a", [[1, 2], [3, 4, 5]])).with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        open_indexed(tmp_path / "a")


def test_preparing_needs_no_jax():
    program = "import sys, mxla.cli.main, mxla.data.store.conversion; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], env=os.environ, check=False).returncode == 0


def test_a_damaged_file_is_not_merged(tmp_path):
    prepared(tmp_path, {"a.txt": "one"})
    (tmp_path / ".out/tokens.bin").write_bytes(b"x" + (tmp_path / ".out/tokens.bin").read_bytes()[1:])
    with pytest.raises(InputError, match="fails its checksum"):
        merge_files([str(tmp_path / ".out/tokens")], str(tmp_path / "all"))
