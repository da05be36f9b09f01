"""A later blend or run goes on from each source's position: no token comes twice while one is unread."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxla.data import positions
from mxla.data.positions import Position
from mxla.data.shuffles import permute, permute_many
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
        data.blends.follow(0, list(map(Position.restored, record["positions"])), record["generation"], ())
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
