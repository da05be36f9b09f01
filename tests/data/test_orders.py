"""Which sample comes when: epochs, blends, long runs and large files."""

import logging
import os
import struct
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxla import InputError
from mxla.data.sampling.datasets import Datasets
from mxla.data.sampling.megatron_order import greedy_blend
from mxla.data.sampling.native_order import NativeOrder
from mxla.data.sampling.shuffles import permute
from mxla.data.store.index_cache import cached
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.models.table import sample_builder
from tests.data.files import token_file
from tests.support import small

ORDERS = pytest.mark.parametrize("order", ["native", "megatron"])
LENGTHS = st.lists(st.integers(1, 30), min_size=14, max_size=30)


def counting(prefix, lengths, first=1000):
    """Documents whose tokens count up."""
    return token_file(prefix, np.split(first + np.arange(sum(lengths)), np.cumsum(lengths)[:-1]))


def datasets(paths, samples, length=4, seed=0, **data):
    data = {"paths": paths} | ({} if {"validation_paths", "split"} & data.keys() else {"validation_fraction": 0}) | data
    config = small({"data": data, "train": {"seq_len": length, "seed": seed}, "model.vocab_size": 2**16})
    return Datasets(sample_builder(config), Tokenizer(), samples)


def trained(batch):
    return batch["labels"][batch["loss_mask"] > 0].tolist()


@given(st.integers(1, 300), st.text(max_size=3))
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))


@given(LENGTHS, st.integers(1, 12), st.integers(0, 2**40))
def test_each_epoch_makes_every_token_but_the_first_and_the_tail_a_label_once(tmp_path_factory, lengths, length, epoch):
    path, size = counting(tmp_path_factory.mktemp("epoch") / "a", lengths), (sum(lengths) - 1) // length
    batch = datasets(path, 1, length).batch(range(epoch * size, (epoch + 1) * size))
    assert sorted(trained(batch)) == list(range(1001, 1001 + size * length))
    np.testing.assert_array_equal(batch["labels"], batch["tokens"] + 1)
    owners = np.repeat(np.arange(len(lengths)), lengths)[batch["tokens"] - 1000]
    np.testing.assert_array_equal(batch["documents"], owners - owners[:, :1])
    starts = np.maximum(1000 + (np.cumsum(lengths) - lengths)[owners], batch["tokens"][:, :1])
    np.testing.assert_array_equal(batch["positions"], batch["tokens"] - starts)
    labels = trained(datasets(path, size, length, order="megatron").batch(range(size)))
    assert len(set(labels)) == len(labels) == size * length


@given(LENGTHS, st.integers(1, 12))
def test_padding_keeps_a_long_document_whole_and_mixes_none(tmp_path_factory, lengths, length):
    path = counting(tmp_path_factory.mktemp("padded") / "a", lengths := [*lengths, 40])
    batch = datasets(path, 1, length, packing=False).batch(range(sum(-(-(n - 1) // length) for n in lengths)))
    firsts = 1000 + np.cumsum(lengths) - lengths
    assert sorted(trained(batch)) == sorted(set(range(1000, 1000 + sum(lengths))) - set(firsts))


def test_a_real_end_token_keeps_its_weight_when_padding_has_the_same_id(tmp_path):
    batch = datasets(token_file(tmp_path / "a", [[5, 300, 0]]), 1, packing=False).batch([0])
    assert batch["labels"].tolist() == [[300, 0, 0, 0]] and batch["loss_mask"].tolist() == [[1, 1, 0, 0]]


@given(st.lists(st.floats(0.01, 9), min_size=1, max_size=3), st.integers(1, 60), st.integers(0, 2**31))
def test_a_longer_native_run_begins_with_a_shorter_ones_samples(tmp_path_factory, weights, samples, seed):
    folder = tmp_path_factory.mktemp("longer")
    paths = [counting(folder / str(n), [9, 20, 7], 1000 * (n + 1)) for n in range(len(weights))]
    short, long = (datasets(paths, n, seed=seed, weights=weights).batch(range(samples)) for n in (samples, 10**15))
    assert trained(short) == trained(long)


def test_epochs_and_seeds_shuffle_differently(tmp_path):
    path = counting(tmp_path / "a", [1001])
    orders = [
        datasets(path, 1, 10, seed).batch(range(first, first + 100))["tokens"][:, 0]
        for first, seed in ((0, 0), (100, 0), (0, 1))
    ]
    assert np.abs(np.corrcoef([*orders, np.arange(100)]) - np.eye(4)).max() < 0.3


@given(st.lists(st.floats(0.001, 9), min_size=1, max_size=9), st.integers(0, 2**50))
def test_a_native_blend_keeps_its_shares_and_skips_no_sample(weights, first):
    order = NativeOrder([None] * len(weights), weights, [])
    counts = order.counts(first)
    for index in range(first, first + 40):
        which, taken = order.locate(index)
        assert taken == counts[which]
        counts[which] += 1
    assert counts == order.counts(first + 40)
    np.testing.assert_allclose(counts, np.divide(weights, sum(weights)) * (first + 40), atol=2.5)


@given(st.lists(st.integers(1, 2000), min_size=1, max_size=12), st.booleans())
def test_the_lanes_of_megatrons_blend_equal_its_plain_loop(sizes, limited):
    weights, size = np.divide(sizes, sum(sizes)), sum(sizes) if limited else 3000
    counts, wanted = np.zeros(len(sizes)), []
    for index in range(size):
        which = np.where(limited & (counts == sizes), -np.inf, weights * max(index, 1) - counts).argmax()
        wanted.append((which, counts[which]))
        counts[which] += 1
    np.testing.assert_array_equal(
        np.transpose(greedy_blend(weights, size, np.array(sizes) if limited else None)), wanted
    )


@ORDERS
def test_a_lopsided_blend_runs_to_its_end_and_reports_its_epochs(order, tmp_path, caplog):
    paths = [counting(tmp_path / "large", [100] * 8 + [1]), counting(tmp_path / "small", [16, 1], 5000)]
    data = datasets(paths, 4000, order=order, weights=[0.999, 0.001])
    assert (data.batch(range(4000))["tokens"][:, 0] >= 5000).sum() == 4
    with caplog.at_level(logging.INFO, "mxla"):
        data.report()
    assert "large: 99.9% of the run, 20 epochs" in caplog.text
    assert f"small: 0.1% of the run, {1 if order == 'native' else 0.941} epochs" in caplog.text


@given(LENGTHS, st.integers(1, 12), st.sampled_from([{"validation_fraction": 0.3}, {"split": "6,4"}]))
def test_validation_covers_its_targets_once_and_shares_none_with_training(tmp_path_factory, lengths, length, split):
    data = datasets(counting(tmp_path_factory.mktemp("split") / "a", [13, *lengths]), 1, length, **split)
    cut, labels = len(data.sources[0].stream), [x for batch in data.validation(0) for x in trained(batch)]
    assert max(trained(data.batch(range((cut - 1) // length)))) < 1000 + cut
    assert labels == list(range(1001 + cut, 1013 + sum(lengths)))


def test_a_bad_id_is_refused_with_its_place(tmp_path):
    with pytest.raises(InputError, match=r"a holds the id 65536 at token 4, in document 1"):
        datasets(token_file(tmp_path / "a", [[1, 2, 3], [4, 65536, 6]], "<i4"), 1)


@ORDERS
def test_samples_are_read_across_2_31_and_2_32_tokens(order, tmp_path):
    """A sparse file of three sequences, in which only the tokens around those places are written."""
    lengths, length = np.array([2**31 - 1, 2**31 - 1, 2**20]), 2**14
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 4)
    arrays = lengths.astype("<i4"), 2 * (lengths.cumsum() - lengths), np.arange(4)
    (tmp_path / "a.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    with (tmp_path / "a.bin").open("wb") as file:
        file.truncate(2 * lengths.sum())
        for place, mark in ((2**31, 31), (2**32, 32), (2**32 + 2**19, 33)):
            file.seek(2 * (place + 5))
            file.write(np.uint16(mark).tobytes())
    data = datasets(str(tmp_path / "a"), 1, length, order=order)
    rows = data._train.sets[0] if order == "megatron" else data.blends.sets[0].rows
    assert rows.size == (lengths.sum() - 1) // length
    for place, mark in ((2**31, 31), (2**32, 32), (2**32 + 2**19, 33)):
        index, column = divmod(place + 5, length)
        if order == "megatron":
            sequence = lengths.cumsum().searchsorted(place)
            before = lengths[rows.order[: rows.order.tolist().index(sequence)]].sum()
            window, column = divmod(before + place + 5 - lengths[:sequence].sum(), length)
            index = rows.shuffle.tolist().index(window)
        assert rows.row(index).tokens[column] == mark


def test_processes_that_start_at_once_build_an_index_once(tmp_path):
    program = (
        "import time, numpy as np; from mxla.data.store.index_cache import cached\n"
        "def build(): print('built'); time.sleep(1); return np.arange(10**5), np.ones(3)\n"
        "print([x.sum().item() for x in cached('key', 2, build)])"
    )
    options = {"env": os.environ | {"MXLA_CACHE_DIR": str(tmp_path)}, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", program], **options) for _ in range(4)]
    printed = "".join(process.communicate()[0] for process in processes)
    assert printed.count("built") == 1 and printed.count("[4999950000, 3.0]") == 4


def test_a_cut_index_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MXLA_CACHE_DIR", str(tmp_path))
    cached("key", 1, lambda: (np.arange(1000),))
    os.truncate(next(tmp_path.rglob("*.npy")), 500)
    assert cached("key", 1, lambda: (np.arange(1000),))[0].tolist() == list(range(1000))
