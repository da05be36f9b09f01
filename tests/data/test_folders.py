"""A folder is read as the `datasets` library reads it, and no document is read twice.

Each file holds its own name as its text, so the tokens show which files were read.
"""

import io
import json
import re
import shutil
import subprocess
import sys

import fsspec
import numpy as np
import pyarrow as pa
import pytest

from mxla import InputError
from mxla.data.sampling.evaluation_data import streams_of_files
from mxla.data.sampling.splits import open_splits
from mxla.data.store.conversion import merge_files, prepare_files
from mxla.data.store.sources import find
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.models.table import sample_builder
from tests.data.files import as_lines, documents, prepared, token_file, write
from tests.support import small

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def content(name):
    texts = [f"<{name}>"] * 60
    if not name.endswith(".arrow"):
        return as_lines(texts) if name.endswith(".jsonl") else "\n".join(texts)
    table, sink = pa.table({"text": texts}), io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def folder_of(path, names, others=None):
    others = {name: x if isinstance(x, str) else json.dumps(x) for name, x in (others or {}).items()}
    write(path, {name: content(name) for name in names} | others)
    return str(path)


def names_in(*streams):
    texts = (Tokenizer().decode(stream.read(0, len(stream))) for stream in streams)
    return sorted({name for text in texts for name in re.findall(r"<([^<>]+)>", text)})


def splits(*paths, **data):
    """The files that are trained on, and those that are validated on."""
    found = open_splits(sample_builder(small({"data": {"paths": paths, **data}})), Tokenizer())
    return tuple(names_in(*(source.stream for source in sources)) for sources in found)


def saved(*names):
    return {"_data_files": [{"filename": name} for name in names]}


def card(configs):
    return {"README.md": f"\ufeff---\r\nlicense: mit\r\nconfigs: {json.dumps(configs)}\r\n---\r\n<README.md>"}


SHARD = "data-00000-of-00001.arrow"
# The train split, the validation split, the files that are left out, and the files that describe the dataset.
LAYOUTS = {
    "files": (["train.jsonl"], ["validation.jsonl"], ["test.jsonl", "all.jsonl"], {}),
    "words": (["a.train.1.txt", "training2.txt"], ["my_dev.txt", "val-0.txt"], ["eval.txt", "x testing.txt"], {}),
    "no words": (["contest.txt", "devil.txt", "license_plates.txt", "tests/trainer.txt"], [], [], {}),
    "folders": (["en/train/a.txt", "train.txt", "train_2/test.txt"], ["valid/train.txt"], ["test/a/b.txt"], {}),
    "folders and files": (
        ["a/train/0.txt", "b/train.txt", "training_data/train.txt"],
        ["a/dev/0.txt", "b/dev.txt", "training_data/dev.txt"],
        ["a/test/0.txt", "b/test.txt", "training_data/test.txt"],
        {},
    ),
    "metadata": (["train.txt"], [], ["test.txt"], {"sources.csv": "a,b", "stats.json": list(range(900))}),
    "more notices": (
        ["datasheet_555.txt", "readme_0001.md", "terms.txt"],
        [],
        ["readme_zh.md", "Readme.zh-CN.md", "DATASHEET.md", "CHANGELOG.md", "license-mit.txt", "DATA_LICENSE.txt"],
        {},
    ),
    "in a folder": (["training_data/train.txt"], ["training_data/dev.txt"], ["training_data/test.txt"], {}),
    "no train split": (["a.txt", "b.txt"], ["valid.txt"], ["Test.txt"], {}),
    "no validation split": (["train.txt"], [], ["test.txt"], {"test-2.txt": POINTER}),
    "notices": (["a.txt"], [], ["README.md", "LICENSE.txt", "b/Licence.md", "LICENSE-MIT.txt", "__x/a.txt"], {}),
    "shards": (
        ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"],
        ["data/validation-00000-of-00001-1a2b.jsonl"],
        ["data/test-00000-of-00001.jsonl", "data/unsupervised-00000-of-00001.jsonl", "raw/train.jsonl"],
        {},
    ),
    "card": (
        ["en/a1.txt", "en/test.txt"],
        ["b.txt"],
        ["train.txt", "c.txt", "en/x/a2.txt"],
        card(
            [
                {"config_name": "other", "data_files": "train.txt"},
                {
                    "config_name": "default",
                    "data_files": [
                        {"split": "train", "path": ["en/a*", "./en/test.txt"]},
                        {"split": "dev", "path": "b.txt"},
                        {"split": "test", "path": "c.txt"},
                    ],
                },
            ]
        ),
    ),
    "card's folder": (["v2/train.txt"], ["v2/dev.txt"], ["v1/train.txt"], card([{"data_dir": "v2"}])),
    "saved": ([SHARD], [], ["cache-1.arrow", "data-00001-of-00002.arrow"], {"state.json": saved(SHARD)}),
    "saved dict": (
        [f"x/train/{SHARD}"],
        [f"x/validation/{SHARD}"],
        [f"x/test/{SHARD}", "x/train/cache-1.arrow", f"x/train_old/{SHARD}"],
        {f"x/{name}/state.json": saved(SHARD) for name in ("train", "validation", "test", "train_old")}
        | {"x/dataset_dict.json": {"splits": ["train", "validation", "test"]}},
    ),
    "cache": (
        ["d/0.0.0/a-train-00000-of-00002.arrow", "d/0.0.0/a-train-00001-of-00002.arrow"],
        [],
        ["d/0.0.0/a-test.arrow", "d/0.0.0/cache-1.arrow"],
        {
            "d/0.0.0/dataset_info.json": {
                "dataset_name": "a",
                "splits": {"train": {"shard_lengths": [1, 1]}, "test": {}},
            }
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_is_trained_on_its_train_split_and_validated_on_its_validation_split(layout, tmp_path):
    train, validation, left_out, others = LAYOUTS[layout]
    path = folder_of(tmp_path / "set", train + validation + left_out, others)
    assert splits(path) == (train, validation or train[-1:])
    assert splits(path, validation_fraction=0) == (train, validation)
    found = re.findall(r"<([^<>]+)>", Tokenizer().decode(np.concatenate(prepared(tmp_path, {}, "set"))))
    assert sorted(found) == sorted(train * 60)


def test_settings_names_and_globs_say_otherwise(tmp_path, capsys):
    names = ["README.md", "test.txt", "train.txt", "validation.txt"]
    path, other = folder_of(tmp_path / "set", names), folder_of(tmp_path / "other", ["a.txt"])
    assert splits(path, other) == (["a.txt", "train.txt"], ["a.txt", "validation.txt"])
    assert splits(path, validation_paths=other) == (["train.txt"], ["a.txt"])
    assert splits(other, validation_paths=path) == (["a.txt"], ["validation.txt"])
    assert splits(path, validation_paths=path) == (["train.txt"], ["validation.txt"])
    assert splits(f"{path}/train.txt", f"{path}/test.txt")[0] == ["test.txt", "train.txt"]
    assert splits(f"{path}/*")[0] == splits(f"{path}/**")[0] == names
    assert splits(f"{tmp_path}/s*") == (["train.txt"], ["validation.txt"])
    assert splits(folder_of(tmp_path / "test", ["test-0.txt"]))[0] == ["test-0.txt"]
    assert splits(folder_of(tmp_path / "b", ["train.jsonl", "dev.jsonl"]), split="1,1") == (["train.jsonl"],) * 2
    prepared(tmp_path, {}, "set")
    assert "1 train file, 1 validation file (left out), 1 test file (left out)" in capsys.readouterr().err


def test_a_run_of_the_first_release_reads_every_file(tmp_path):
    path = folder_of(tmp_path, names := ["README.md", "test.txt", "train.txt", "validation.txt"])
    assert splits(path, f"{path}/train.txt", reader_version=1)[0] == names


def test_evaluation_takes_a_held_out_split_and_calibration_the_train_split(tmp_path):
    def read(path, *purpose):
        return names_in(*streams_of_files(sample_builder(small({"data.paths": path})), Tokenizer(), *purpose).values())

    path = folder_of(tmp_path, ["train.txt", "test.txt"])
    assert (read(path), read(path, "converting")) == (["test.txt"], ["train.txt"])
    assert read(folder_of(tmp_path, ["dev.txt"])) == ["dev.txt"]


def test_remote_folders_and_folders_of_token_files_have_splits_too(tmp_path):
    train, validation, left_out, others = LAYOUTS["saved dict"]
    path = folder_of(tmp_path / "set", train + validation + left_out, others)
    fsspec.filesystem("memory").put(path, f"/{tmp_path.name}", recursive=True)
    assert splits(f"memory://{tmp_path.name}") == (train, validation)
    for name in ("train", "valid", "test"):
        token_file(tmp_path / f"tokens/a_{name}_text_document", [[*f"<{name}>".encode(), 256]] * 9)
    assert splits(str(tmp_path / "tokens")) == (["train"], ["valid"])


@pytest.mark.parametrize(
    ("names", "others", "message"),
    [
        (["train-0.txt"], {"train-1.txt": POINTER}, r"train-1\.txt is only a Git LFS pointer"),
        (["a.txt"], {"b.parquet": POINTER}, r"b\.parquet is only a Git LFS pointer"),
        (["test.txt", "dev.txt"], {}, "no train split"),
        (["README.md", "LICENSE.txt"], {}, "besides cards and licences"),
        (["train.txt", "train_and_test.txt"], {}, "stands for the test and the train split"),
        (["basic training.txt", "a.txt", "b.txt", "c.txt"], {}, "would leave out 3 files"),
        (["basic training.txt", "war and peace.txt", "emma.txt"], {}, "would leave out 2 files"),
        (["g/train.txt", "g/test.txt", "web/part-0.txt"], {}, r"leave out 1 file .* web/part-0\.txt.* source of its"),
        (["data/train-00000-of-00001.txt"], {"web/a.txt": "a" * 9000}, "would leave out 1 file"),
        (["train.jsonl", "train.arrow"], {}, "same documents in two forms"),
        (["train.txt", "train/0.txt"], {}, "may be the same documents twice"),
        (["a.txt", "a.txt.gz"], {}, "same documents in two forms"),
        ([SHARD], {"state.json": saved(SHARD, "b.arrow")}, r"b\.arrow is missing"),
        ([SHARD], {"state.json": '{"_data_files": ['}, r"state\.json is damaged"),
        (["a.txt", "b.txt"], card([{"config_name": n, "data_files": f"{n}.txt"} for n in "ab"]), "2 configurations"),
        (["a.txt"], card([{"data_files": {"train": "*.txt", "test": "a*"}}]), "in the train split .* and in another"),
        ([f"data/train_{n}-00000-of-00001.txt" for n in ("sft", "gen")], {}, "the train splits train_gen, train_sft"),
    ],
)
def test_a_folder_that_cannot_be_read_rightly_is_refused(names, others, message, tmp_path):
    with pytest.raises(InputError, match=message):
        splits(folder_of(tmp_path, names, others))


@pytest.fixture
def overlapping(tmp_path, monkeypatch):
    """Raw files, their token files beside their merge, a merge of that, and the same without records."""
    monkeypatch.chdir(tmp_path)
    folder_of(tmp_path / "raw", [f"{name}.jsonl" for name in "abcd"])
    folder_of(tmp_path / "set", ["train.txt", "dev.txt"])
    (tmp_path / "link").symlink_to("raw")
    for name in "abcd":
        prepare_files([f"raw/{name}.jsonl"], f"tokens/{name}", {}, None)
        token_file(tmp_path / "bare" / name, documents(f"tokens/{name}"))
    for folder in ("tokens", "bare"):
        merge_files([f"{folder}/{name}" for name in "abc"], f"{folder}/all")
    merge_files(["tokens/all", "tokens/d"], "more")
    shutil.copytree("tokens", "copy")


@pytest.mark.usefixtures("overlapping")
def test_sources_that_overlap_are_refused():
    for paths in (
        ["raw/a.jsonl", "./raw/a.jsonl"],
        ["raw", "link/b.jsonl"],
        ["raw/[ab].jsonl", "raw/[bc].jsonl"],
        ["set", "set/dev.txt"],
        ["tokens"],
        ["bare"],
        ["bare/c", "bare/all"],
        ["bare/a", "bare/a.bin"],
        ["tokens/b", "more"],
        ["tokens/all", "copy/b"],
        ["raw/b.jsonl", "tokens/all"],
    ):
        with pytest.raises(InputError, match=r"overlap|twice"):
            splits(*paths)
    for path in ("tokens/b", "raw/b.jsonl"):
        with pytest.raises(InputError, match=r"\(training\) and .* \(validation\) overlap"):
            splits("tokens/all", validation_paths=path)
    with pytest.raises(InputError, match="wholly in"):
        splits("tokens/a", "tokens/b", validation_paths="tokens/b")
    with pytest.raises(InputError, match="overlap"):
        prepare_files(["raw", "raw/a.jsonl"], "out", {}, None)
    with pytest.raises(InputError, match="overlap"):
        merge_files(["tokens/b", "tokens/all"], "out")
    assert splits("tokens/all", "raw/d.jsonl")[0] == [f"{name}.jsonl" for name in "abcd"]
    assert splits("raw", validation_paths="raw/d.jsonl") == (["a.jsonl", "b.jsonl", "c.jsonl"], ["d.jsonl"])
    for data in ({"order": "megatron"}, {"reader_version": 1}):
        config = small({"data": {"paths": ["bare/a", "bare/a", "bare/all"], "weights": [1, 2, 3], **data}})
        assert len(open_splits(sample_builder(config), Tokenizer())[0]) == 3


MANY = """
import resource, sys
from mxla.data.store.sources import find
from mxla.data.store.conversion import merge_files
from mxla.data.store.sources import find
from mxla.config import Config
from mxla.data.store.sources import find
from mxla.data.store import memory_maps
from mxla.data.store.sources import find
from mxla.data.sampling.datasets import Datasets
from mxla.data.store.sources import find
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.data.store.sources import find
from mxla.models.table import sample_builder
memory_maps._WORTH_A_MAP = 1  # As with files of a real size.
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
paths = [f"{sys.argv[1]}/{n}" for n in range(100)]
model = {"layers": 1, "width": 8, "heads": 1, "vocab_size": 257}
for order in ("native", "megatron"):
    data = {"paths": paths, "weights": [1] * 100, "order": order, "validation_fraction": 0}
    config = Config.from_settings({"data": data, "train.seq_len": 8, "model": model})
    print(len(set(Datasets(sample_builder(config), Tokenizer(), 200).batch(range(200))["tokens"].min(axis=1).tolist())))
print(merge_files(paths, sys.argv[1] + "/all")[1].documents)
"""


def test_more_sources_than_a_process_may_have_open_files(tmp_path):
    for n in range(100):
        token_file(tmp_path / str(n), [[n] * 9 + [256]] * 4)
    done = subprocess.run([sys.executable, "-c", MANY, tmp_path], capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["100", "100", "400"], done.stderr


def test_only_a_folder_of_its_own_is_taken_for_a_run(tmp_path):
    names = ["a_00.jsonl", "a_metrics.jsonl", "b_00.jsonl"]
    folder = folder_of(tmp_path, [*names, "run/metrics.jsonl"], {"a_config.yaml": "a: 1", "run/config.yaml": "a: 1"})
    assert [file.name for file in find(folder, raw=True).raw] == names
