"""The examples that a fine-tune holds out are a seeded sample, and a saved run keeps the ones that it had."""

import json
import re

import numpy as np
import pytest

import mxla
from mxla import InputError
from mxla.checkpoint.saved import sealed_record
from mxla.checkpoint.store import latest_checkpoint
from mxla.checkpoint.tokenizer import tokenizer_for
from mxla.data.sampling.datasets import Datasets
from mxla.models.table import sample_builder
from mxla.models.tokenization import resolve_with_tokenizer
from tests.data.files import as_lines, write
from tests.data.test_orders import counting, datasets, trained
from tests.data.test_positions import stage
from tests.support import small

COUNT = 200
TENTH = {"validation_fraction": 0.1}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A folder of two files. The prompts differ in length, and each completion has its example's number."""
    folder = tmp_path_factory.mktemp("examples")
    rows = [{"prompt": "p" * (1 + n % 7), "completion": f"<{n}>"} for n in range(COUNT)]
    write(folder, {"a.jsonl": as_lines(rows[:90]), "b.jsonl": as_lines(rows[90:])})
    return str(folder)


def numbers(*batches):
    """Those of the examples that are trained on. All that is trained must be whole completions."""
    text = "".join(chr(token) if token < 256 else "$" for batch in batches for token in trained(batch))
    assert re.fullmatch(r"(<\d+>\$)*", text)
    return list(map(int, re.findall(r"\d+", text)))


def sides(data):
    """The numbers of an epoch's examples, and of the validation examples."""
    epoch = data.batch(range(data.blends.sets[0].rows.size))
    return sorted(numbers(epoch)), sorted(numbers(*data.validation(0)))


@pytest.mark.parametrize("packing", [True, False])
def test_each_example_is_trained_or_held_out_and_the_sample_covers_the_source(source, packing):
    training, held_out = sides(datasets(source, 1, 32, packing=packing, **TENTH))
    assert sorted(training + held_out) == list(range(COUNT))
    # A resumed run draws the sample again, so it must never change.
    assert held_out == [13, 16, 42, 47, 49, 52, 54, 88, 94, 104, 110, 112, 117, 129, 136, 140, 160, 162, 179, 199]
    assert {number * 4 // COUNT for number in held_out} == {0, 1, 2, 3}


def test_only_its_own_seed_moves_the_sample(source):
    def held_out(**settings):
        return sides(datasets(source, 1, 32, **TENTH, **settings))[1]

    assert held_out() == held_out(seed=5) != held_out(validation_seed=1)
    assert held_out(validation_seed=None) == list(range(180, 200))
    with pytest.raises(InputError, match="validation_seed"):
        small({"data": {"validation_paths": [source], "validation_seed": 1}})


def test_the_test_share_of_a_split_is_on_neither_side(source):
    training, held_out = sides(datasets(source, 1, 32, split="7,1,2"))
    assert (len(training), len(held_out), len({*training, *held_out})) == (140, 20, 160)
    assert held_out[0] < 100 < held_out[-1]


def test_an_encoder_and_decoder_gets_the_same_sample_with_each_prompt_beside_its_completion(source):
    config = mxla.Config.load("tiny-t5", {"data": {"paths": source} | TENTH})
    tokenizer = tokenizer_for(config, None)
    data = Datasets(sample_builder(resolve_with_tokenizer(config, tokenizer)), tokenizer, 1)
    assert sides(data) == sides(datasets(source, 1, 32, **TENTH))
    batch = data.batch(range(20))
    assert (batch["encoder_tokens"] == ord("p")).sum(axis=1).tolist() == [1 + n % 7 for n in numbers(batch)]


def test_text_holds_out_its_end(tmp_path):
    data = datasets(counting(tmp_path / "a", [10] * 10), 1, **TENTH)
    assert [token for batch in data.validation(0) for token in trained(batch)] == list(range(1091, 1100))


def test_a_later_run_goes_on_in_the_same_sample_and_refuses_another(tmp_path):
    """The examples are equally long, so the token counts cannot tell one sample from another."""
    paths = write(tmp_path, {"a.jsonl": as_lines({"prompt": "p", "completion": f"<{n}>"} for n in range(100, 200))})
    settings = TENTH | {"length": 32}
    first = stage(paths, **settings)
    second = stage(paths, first, 30, **settings)
    assert sorted(numbers(first.batch(range(30)), second.batch(range(60)))) == sides(first)[0]
    for seed in (1, None):
        with pytest.raises(InputError, match="read in part"):
            stage(paths, first, 30, validation_seed=seed, **settings)


@pytest.mark.parametrize("saved_before_the_setting", [True, False])
def test_a_resume_and_a_run_from_it_keep_the_held_out_examples(source, tmp_path, saved_before_the_setting):
    config = small({"data": {"paths": source} | TENTH, "train.seq_len": 32})
    seed = None if saved_before_the_setting else 3
    first = mxla.Trainer(config.override({"data.validation_seed": seed}), out=tmp_path / "run")
    first.save()
    if saved_before_the_setting:
        checkpoint = latest_checkpoint(tmp_path / "run")
        record = checkpoint.record
        for stored in (record["config"], record.get("requested", {"data": {}})):
            stored["data"].pop("validation_seed", None)
        checksums = record.pop("checksums")
        (checkpoint.path / "record" / "metadata").write_text(json.dumps(sealed_record(record, checksums)))
    resumed = mxla.Trainer(config, out=tmp_path / "run")
    later = mxla.Trainer(config.override({"checkpoint.start_from": str(tmp_path / "run")}))
    assert sides(first.datasets) == sides(resumed.datasets) == sides(later.datasets)
    np.testing.assert_array_equal(resumed.datasets.batch(range(9))["tokens"], first.datasets.batch(range(9))["tokens"])
    with pytest.raises(InputError, match=rf"data.validation_seed was {seed} and is now 0"):
        mxla.Trainer(config.override({"data.validation_seed": 0}), out=tmp_path / "run")
