"""An output replaces only what came from the same inputs, and a killed command's draft does not stay."""

import hashlib
import json
import subprocess
import sys
import threading

import pytest

from mxla import InputError
from mxla.data.store.conversion import merge_files, prepare_files
from mxla.data.store.sources import find
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.formats.exporting import atomic_directory
from tests.data.files import as_lines, documents, token_file, write


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {f"in/{name}.txt": name for name in "abc"})


def prepare(*inputs, out="out"):
    prepare_files(inputs, out, {}, None)
    return "".join(chr(document[0]) for document in documents(out))


def test_token_files_of_other_inputs_are_not_replaced(tmp_path):
    assert prepare("in/a.txt", "in/b.txt") == "ab" and prepare("in/c.txt", out="c") == "c"
    for command in (lambda: prepare("in/c.txt"), lambda: prepare("in/b.txt"), lambda: merge_files(["c"], "out")):
        with pytest.raises(InputError, match=r"out\.bin holds the tokens of other inputs, such as .*a\.txt"):
            command()
    assert documents("out") == [[97, 256], [98, 256]]
    write(tmp_path, {"in/a.txt": "x"})
    assert prepare("./in/a.txt", f"{tmp_path}/in/b.txt") == "xb"
    assert prepare("in/a.txt", "in/b.txt", "in/c.txt") == prepare("in/") == "xbc"
    (tmp_path / "out.idx").unlink()
    write(tmp_path, {"in/d.txt": "d"})
    assert prepare("in") == "xbcd"


def test_a_merge_is_made_again_only_of_its_own_parts(tmp_path):
    for name in "abc":
        prepare(f"in/{name}.txt", out=f"parts/{name}")
        merge_files(["parts"], "parts/all")
    assert documents("parts/all") == [[97, 256], [98, 256], [99, 256]]
    for command in (
        lambda: merge_files(["parts/a", "parts/b"], "parts/all"),
        lambda: prepare("in/a.txt", out="parts/all"),
    ):
        with pytest.raises(InputError, match="other inputs"):
            command()


def test_what_megatron_or_a_user_put_in_the_place_of_ours_is_not_replaced(tmp_path):
    prepare("in")
    token_file(tmp_path / "out", [[1, 2, 3]])
    with pytest.raises(InputError, match="no record that describes it"):
        prepare("in")
    assert documents("out") == [[1, 2, 3]]
    write(tmp_path, {"mine.partial/notes.txt": "mine"})
    with pytest.raises(InputError, match=r"holds notes\.txt"):
        prepare("in", out="mine")


def test_a_record_of_the_first_release_yields_only_to_the_same_unchanged_files(tmp_path):
    prepare("in/a.txt")
    fields = json.loads((tmp_path / "out.mxla.json").read_text())
    del fields["made_from"], fields["contents"]
    reading = {"text_key": None, "text_unit": "file", "add_start": True, "add_end": True, "quoted_fields": True}
    reading |= {"split_sentences": False, "pairs_apart": False, "pictures": None}
    fields["inputs"] = ""
    for value in (json.dumps([1, Tokenizer().description, reading], sort_keys=True), find("in/a.txt").raw[0].stamp()):
        fields["inputs"] = hashlib.sha256(json.dumps([fields["inputs"], value]).encode()).hexdigest()[:32]
    write(tmp_path, {"out.mxla.json": json.dumps(fields)})
    with pytest.raises(InputError, match="inputs that are not these"):
        prepare("in/b.txt")
    assert prepare("in/a.txt") == "a"


KILLED = """
import os, pathlib, sys
from mxla.data.store.drafts import scratch_folder
with scratch_folder(pathlib.Path("out")) as one, scratch_folder(pathlib.Path("other")) as two:
    (one / "half").touch(), (two / "half").touch()
    os._exit(9)
"""


def test_an_export_removes_dead_drafts_and_no_living_one(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED], check=False).returncode == 9
    write(tmp_path, {".out.a1b2c3d4/export/half": "of the first release", ".out.personal/notes": "mine"})
    errors = []

    def again():
        with pytest.raises(InputError, match="already there") as error, atomic_directory(tmp_path / "out", last="a"):
            pass
        errors.append(error)

    with atomic_directory(tmp_path / "out", last="a") as draft:
        (draft / "a").touch()
        (second := threading.Thread(target=again)).start()
        with atomic_directory(tmp_path / "third", last="a"):
            second.join(0.2)
    second.join()
    assert errors and [path.name for path in (tmp_path / "out").iterdir()] == ["a"]
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out", "third", ".out.personal"}


def test_the_same_folder_does_not_replace_the_tokens_of_a_file_that_is_gone(tmp_path):
    write(tmp_path / "raw", {"en.jsonl": as_lines([{"text": "one"}])})
    command = [str(tmp_path / "raw")], str(tmp_path / "tokens")
    prepare_files(*command, {}, None)
    before = (tmp_path / "tokens.bin").read_bytes()
    (tmp_path / "raw/en.jsonl").rename(tmp_path / "en.jsonl")
    write(tmp_path / "raw", {"de.jsonl": as_lines([{"text": "eins"}])})
    with pytest.raises(InputError, match="would be lost"):
        prepare_files(*command, {}, None)
    assert (tmp_path / "tokens.bin").read_bytes() == before
