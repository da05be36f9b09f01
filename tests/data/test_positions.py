"""A later blend or run goes on from each source's position: no token comes twice while one is unread."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxla import InputError
from mxla.data.sampling import positions
from mxla.data.sampling.positions import Position
from mxla.data.sampling.shuffles import permute, permute_many
from tests.data.files import as_lines, write
from tests.data.test_orders import counting, datasets, trained

WEIGHTS = st.none() | st.lists(st.integers(1, 5), min_size=2, max_size=2)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Three sources of 2,401 tokens, of which no two are equal."""
    folder = tmp_path_factory.mktemp("sources")
    return [counting(folder / str(n), [1200, 1201], 10_000 * (n + 1)) for n in range(3)]


def stage(paths, origin=None, samples=0, weights=None, **settings):
    """The data of a run that starts from `origin` after so many of its samples, through JSON as in a checkpoint."""
    data = datasets(paths, 10**6, weights=weights or [], **settings)
    if origin:
        record = json.loads(json.dumps(origin.blends.record(samples)))
        saved = list(map(Position.from_record, record["positions"]))
        data.blends.continue_from(saved, first_sample=0, generation=record["generation"])
    return data


def inputs(data, first, last):
    batch = data.batch(range(first, last))
    return batch["tokens"][~batch["padding"]].tolist()


@given(st.integers(1, 300), st.text(max_size=3))
def test_the_shuffle_of_many_equals_that_of_each_and_has_an_inverse(size, key):
    places = np.arange(size)
    rows = permute_many(places, size, key)
    assert rows.tolist() == [permute(place, size, key) for place in range(size)]
    np.testing.assert_array_equal(permute_many(rows, size, key, inverse=True), places)


@given(WEIGHTS, WEIGHTS, WEIGHTS, st.lists(st.sampled_from([3, 4, 8]), min_size=3, max_size=3), st.integers(0, 9))
def test_three_stages_of_any_weights_lengths_and_seeds_repeat_no_token(paths, one, two, three, lengths, seed):
    first = stage(paths[:2], weights=one, length=lengths[0])
    second = stage(paths[:0:-1], first, 30, two, length=lengths[1], seed=seed)
    third = stage(paths[:2], second, 30, three, length=lengths[2])
    read = [token for data in (first, second, third) for token in inputs(data, 0, 30)]
    assert len(set(read)) == len(read)


@pytest.mark.parametrize("length", [4, 2])
def test_the_rest_of_an_epoch_is_exactly_what_was_not_read(paths, length, monkeypatch):
    monkeypatch.setattr(positions, "_BLOCK", 64)
    first = stage(paths[:1])
    second = stage(paths[:1], first, 250, length=length)
    rest = 350 * 4 // length
    assert sorted(inputs(first, 0, 250) + inputs(second, 0, rest)) == list(range(10_000, 12_400))
    assert sorted(inputs(second, rest, rest + 2400 // length)) == list(range(10_000, 12_400))


def test_a_corpus_that_the_release_joined_goes_on_as_separate_sources(paths):
    first = stage(paths[:2], reader_version=1)
    assert len(first.blends.sets) == 1
    read = inputs(first, 0, 200) + inputs(stage(paths[1::-1], first, 200, [3, 1]), 0, 200)
    assert len(set(read)) == len(read)


def test_a_new_source_begins_as_in_a_new_run(paths):
    assert inputs(stage(paths[1:2], stage(paths[:1]), 50), 0, 50) == inputs(stage(paths[1:2]), 0, 50)


def test_an_epoch_of_sources_without_weights_has_each_target_once(tmp_path):
    sizes = [3, 7, 30, 1]
    data = datasets([counting(tmp_path / str(n), [size], 1000 * (n + 1)) for n, size in enumerate(sizes)], 1)
    wanted = [1000 * (n + 1) + place for n, size in enumerate(sizes) for place in range(1, size)]
    assert sorted(trained(data.batch(range(1 + 2 + 8)))) == wanted


def raw_folder(folder, *letters):
    """Files of 300 documents each, which are all different."""
    write(folder, {f"{x}.jsonl": as_lines({"text": f"{x}{n:03}"} for n in range(300)) for x in letters})
    return str(folder)


def documents(data, count):
    """Those that lie wholly within one of the first rows."""
    rows = data.batch(range(count))["tokens"].clip(0, 255).astype(np.uint8)
    return [name for row in rows for name in re.findall(rb"[a-z]\d{3}", row.tobytes())]


@pytest.mark.parametrize("change", ["a file is added", "a file is gone", "the files are named"])
def test_a_raw_folder_is_known_file_by_file(change, tmp_path):
    first = stage([raw_folder(tmp_path, "b", "d")], length=20)
    read, paths = documents(first, 30), [str(tmp_path)]
    record = json.loads(json.dumps(first.blends.record(30)))
    if change == "a file is added":
        raw_folder(tmp_path, "c")
    elif change == "a file is gone":
        (tmp_path / "b.jsonl").unlink()
    else:
        paths = [str(tmp_path / "d.jsonl"), str(tmp_path / "b.jsonl")]
    second = stage(paths, length=20)
    second.blends.continue_from(list(map(Position.from_record, record["positions"])), first_sample=0)
    read += documents(second, 30)
    assert len(set(read)) == len(read) > 150


def test_examples_in_other_rows_are_refused_until_all_have_been_read(tmp_path):
    paths = write(tmp_path, {"a.jsonl": as_lines({"prompt": f"{n}", "completion": "a"} for n in range(20))})
    first = stage(paths, length=32)
    with pytest.raises(InputError, match=r"read in part \(5 of 20 rows\).* data\.keep_positions=false"):
        stage(paths, first, 5, length=64)
    assert stage(paths, first, 21, length=64).batch([0])["loss_mask"].any()
