"""A run is extended, reweighted, resumed with a flag left out, or followed by a second stage."""

import json
import shutil

import pytest

import mxla
from mxla import InputError
from mxla.api.show import batch_as_text
from mxla.checkpoint.saved import sealed_record
from mxla.checkpoint.store import latest_checkpoint
from tests.data.files import as_lines, write
from tests.support import SMALL, small

SHORT = {"parallel.data": 1, "log.every": 1, "eval.every": 0, "train.scan_layers": True}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each has some 450 rows, and no two rows are equal."""
    files = {f"{x}.jsonl": as_lines({"text": f"{x}{n:04}"} for n in range(1500)) for x in "ab"}
    return write(tmp_path_factory.mktemp("sources"), files)


@pytest.fixture(scope="module")
def first(sources, tmp_path_factory):
    """A finished run of 3 steps, whose cosine has ended."""
    settings = {"data": {"paths": sources, "weights": [3, 1]}, "train.steps": 3, "optimizer.decay_steps": None}
    return mxla.train(small(SHORT, settings), out=tmp_path_factory.mktemp("first"))


@pytest.fixture
def copy(first, tmp_path):
    return shutil.copytree(first.path, tmp_path / "copy")


def rows(run, *steps):
    return [text for step in steps for text in list(batch_as_text(run, step))[2::2]]


def as_the_release_wrote_it(run):
    """Without the positions and the settings that came later."""
    checkpoint = latest_checkpoint(run)
    record = checkpoint.record
    del record["data"]["order"], record["first_sample"]
    for name in ("reader_version", "overlong", "keep_positions", "validation_seed"):
        del record["config"]["data"][name]
    record["config"]["precision"]["reduce"] = None
    checksums = record.pop("checksums")
    (checkpoint.path / "record" / "metadata").write_text(json.dumps(sealed_record(record, checksums)))


def test_a_resume_takes_new_weights_repeats_nothing_and_every_step_is_shown_as_trained(first, copy):
    before = rows(copy, 1, 2, 3)
    changes = {"data.weights": [1, 5], "train.steps": 5, "optimizer.decay_steps": 3}
    trainer = mxla.Trainer(first.config.override(changes), out=copy)
    batch = trainer.datasets.batch(range(72, 96))
    loss = float(trainer.step()["loss"])
    run = mxla.train(out=copy, overrides=changes)
    after = rows(copy, 4, 5)
    assert rows(copy, 1, 2, 3) == before and len(set(before + after)) == 5 * 24
    assert [sum("a" in row for row in part) for part in (before, after)] == [54, 8]
    labels = ["".join("<|endoftext|>" if n == 256 else chr(n) for n in row) for row in batch["labels"]]
    assert [row.partition("⟦")[2].removesuffix("⟧") for row in after[:24]] == labels
    assert run.metrics[3]["loss"] == loss


@pytest.mark.parametrize("release", [False, True])
def test_a_second_stage_goes_on_in_each_source_that_it_shares(first, copy, sources, release, tmp_path):
    if release:
        as_the_release_wrote_it(copy)
    settings = SHORT | {"train": {"steps": 2, "batch_size": 24}}
    second = mxla.train(start_from=copy, data=sources[::-1], out=tmp_path / "second", overrides=settings)
    assert len(set(rows(first.path, 1, 2, 3) + rows(second.path, 1, 2))) == 5 * 24
    assert second.config.optimizer.lr == 2e-5 and second.config.data.reader_version == 2


def test_the_positions_can_be_dropped(first, sources, tmp_path):
    settings = {"train": {"steps": 1, "batch_size": 24}, "data": {"weights": [3, 1], "keep_positions": False}}
    again = mxla.train(start_from=first, data=sources, out=tmp_path, overrides=SHORT | settings)
    assert rows(again.path, 1) == rows(first.path, 1)


def test_taking_over_keeps_the_optimizer_the_batch_and_the_count_of_tokens(first, sources, tmp_path):
    settings = SHORT | {"checkpoint.take_over": "optimizer", "data.weights": [1, 3]}
    with pytest.raises(InputError, match=r"set train\.steps above 3"):
        mxla.train(start_from=first, data=sources, out=tmp_path, overrides=settings)
    settings |= {"train": {"tokens": 3 * 24 * 20 + 2 * 24 * 10, "seq_len": 10}}
    second = mxla.train(start_from=first, data=sources, out=tmp_path, overrides=settings)
    assert [(row["step"], row["tokens"], row["lr"]) for row in second.metrics] == [(4, 1680, 0.001), (5, 1920, 0.001)]
    assert (second.config.optimizer.lr, second.config.optimizer.weight_decay) == (0.01, 0.1)
    assert mxla.train(start_from=first, data=sources, out=tmp_path, overrides=settings).config == second.config
    with pytest.raises(InputError, match="look in that run"):
        rows(tmp_path, 3)


def test_in_megatrons_order_a_second_stage_that_would_repeat_is_refused(sources, tmp_path):
    order = SHORT | {"data.order": "megatron", "train": {"steps": 1, "batch_size": 24}}
    mxla.train(small(order), data=sources, out=tmp_path / "a")
    with pytest.raises(InputError, match="would repeat samples"):
        mxla.train(start_from=tmp_path / "a", data=sources, out=tmp_path / "b", overrides=order)


def test_a_length_that_would_move_the_rate_is_refused_with_both_remedies(copy):
    with pytest.raises(InputError, match=r"from 0\.001 to 0\.00978 .* optimizer\.decay_steps=3\. .* --from this one"):
        mxla.train(out=copy, overrides={"train.steps": 30})
    moving = {"optimizer": {"decay_steps": 3, "final_weight_decay": 0.2}, "train.steps": 30}
    with pytest.raises(InputError, match=r"weight decay from 0\.2 to 0\.11 .* optimizer\.weight_decay_steps=3\."):
        mxla.train(out=copy, overrides=moving)
    assert mxla.train(out=copy, overrides={"train.steps": 4, "optimizer.decay_steps": 3}).metrics[-1]["lr"] == 0.001


def test_flags_that_a_resume_leaves_out_keep_their_values(sources, tmp_path):
    (config,) = write(tmp_path, {"a.yaml": json.dumps({"preset": "tiny", "model": SMALL["model"]})})
    flags = {
        "train": {"steps": 2, "seq_len": 20, "batch_size": 24},
        "optimizer": {"lr": 0.02, "warmup_steps": 0, "schedule": "constant"},
        "train.loss_average": "microbatch",
        "data": {"weights": [1, 2], "isolate_documents": False, "reset_positions": True, "mask_end_loss": True},
        "checkpoint": {"keep": 10, "every": 7},
    }
    started = mxla.train(config, data=sources, out=tmp_path / "run", overrides=SHORT | flags | {"train.stop_every": 1})
    wanted = started.config.override({"train.stop_every": None})
    resumed = mxla.train(config, data=sources, out=tmp_path / "run", overrides=SHORT)
    assert resumed.config == wanted and [row["lr"] for row in resumed.metrics] == [0.02, 0.02]


def test_a_run_of_the_release_keeps_its_rules_under_the_command_that_started_it(sources, copy):
    as_the_release_wrote_it(copy)
    config = mxla.Trainer(small(SHORT, {"data.paths": sources, "optimizer.decay_steps": 3}), out=copy).config
    assert (config.data.reader_version, config.data.overlong, config.precision.reduce) == (1, "drop", None)
