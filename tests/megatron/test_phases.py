"""Jobs whose batch grows in steps, and jobs whose data changes in phases."""

from unittest import mock

import numpy as np
import pytest

import mxla
from mxla import InputError
from mxla.checkpoint.saved import Checkpoint
from mxla.config import schedules
from mxla.data.sampling.datasets import Datasets
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.models.table import sample_builder
from mxla.training.batch_display import step_as_text
from mxla.training.extending import require_no_jump
from mxla.training.resume import check_resume
from mxla.training.stages import resumed_counters
from tests.megatron.jobs import TINY, config_of, recorded

SCHEDULE = "--step-batch-size-schedule"


@pytest.mark.parametrize("case", recorded("schedules"), ids=lambda case: case["options"]["lr_decay_style"])
def test_each_step_of_a_batch_schedule_has_megatrons_size_and_rate(case):
    options = [word for name, value in case["options"].items() for word in (f"--{name.replace('_', '-')}", value)]
    config = config_of(TINY.replace("--train-iters 100", ""), options)
    train = config.train
    steps = []
    for samples in (schedules.run_samples(train, step) for step in range(train.steps)):
        rate = schedules.learning_rate(config.optimizer, samples, train.batch_size, schedules.run_samples(train))
        steps.append([schedules.batch_size(train, samples), rate])
    # Megatron takes a last step that goes past --train-samples.
    wanted = case["steps"][:-1] if "train_samples" in case["options"] else case["steps"]
    np.testing.assert_allclose(steps, wanted, rtol=1e-9, atol=1e-18)


def test_a_scheduled_batch_trains_and_resumes(tmp_path):
    config = config_of(
        TINY, "--num-layers 1 --train-iters 5 --log-interval 1 --exit-interval 3", [SCHEDULE, "0:2 32:4 96:6"]
    )
    for _ in range(2):
        run = mxla.train(config.override({"parallel.data": 1}), out=tmp_path)
    assert [row["tokens"] // 8 for row in run.metrics] == [2, 4, 8, 12, 18]


@pytest.mark.parametrize(
    ("schedule", "is_allowed"),
    [("0:2 160:4 320:6", True), ("0:2 192:4", True), ("0:2 160:6", True), ("0:2", True), ("0:2 16:4", False)],
)
def test_a_resume_may_change_the_future_of_a_batch_schedule(schedule, is_allowed):
    by_samples = TINY.replace("--train-iters 100", "--train-samples 60 --lr-warmup-samples 12")
    old, new = (config_of(by_samples, [SCHEDULE, text]) for text in ("0:2 160:4", schedule))
    record = {"data": None, "step": 2, "samples": 4, "tokens": 32}
    checkpoint = mock.Mock(Checkpoint, config=old, requested=old, record=record, clock=None, path="run")
    if not is_allowed:
        with pytest.raises(InputError, match=r"train\.rampup\.sizes was"):
            check_resume(checkpoint, new, None)
        return
    check_resume(checkpoint, new, None)
    counters = resumed_counters(checkpoint, new, None)
    require_no_jump(checkpoint, new, counters)
    rate = schedules.learning_rate(new.optimizer, *counters.after_step(new.train).schedule_time(new.train))
    assert rate == pytest.approx(1e-3 * 6 / 12)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([SCHEDULE, "0:2 1K:4", "--global-batch-size", 4], "contradict"),
        ([SCHEDULE, "8:2 1K:4"], "must begin at 0"),
        ([SCHEDULE, ""], "must begin at 0"),
        ([SCHEDULE, "0:2 4:4"], "within one sequence"),
        ([SCHEDULE, "0:8 1K:4"], "must rise"),
        ([SCHEDULE, "0:2 1K"], "is not TOKENS:BATCH_SIZE"),
        ([SCHEDULE, "0:3 1K:4"], r"sizes\[0\]"),
        ([SCHEDULE, "0:2 1K:4", "--phase-transition-iterations", 5], "one batch size"),
        (["--phase-transition-iterations", "5,100"], "never begins"),
        (["--phase-transition-iterations", "x"], "--phase-transition-iterations"),
    ],
)
def test_a_mistake_in_a_schedule_is_named(more, message):
    with pytest.raises(InputError, match=message):
        config_of(TINY, more)


def test_each_phase_reads_its_own_data_from_the_start(prefixes, tmp_path, caplog):
    def job(*data):
        words = ["--data-path", *data, "--save", tmp_path, "--phase-transition-iterations", "5, 2"]
        words += ["--eval-interval", 2, "--eval-iters", 1, "--exit-interval", 2]
        config = config_of(TINY.replace("--mock-data", ""), "--num-layers 1 --train-iters 7 --save-interval 1", words)
        return config.override({"parallel.data": 1})

    def first_batch(config, samples):
        config = config.override({"data": {"phases": [], "samples": samples}})
        return Datasets(sample_builder(config), load_tokenizer(config.data), samples).batch([0, 1])["tokens"]

    first, second = job(prefixes[0]), job(1, prefixes[0], 3, prefixes[1])
    assert "eval_loss" in mxla.train(first, out=tmp_path).metrics[-1]
    assert "resume with the next phase's data" in (tmp_path / "events.jsonl").read_text()
    trainer = mxla.Trainer(second, out=tmp_path)
    assert trainer.steps_done == 2 and "is read from its start again" in caplog.text
    np.testing.assert_array_equal(trainer.datasets.batch([4, 5])["tokens"], first_batch(second, 6))
    trainer.step()
    trainer.save()
    with pytest.raises(InputError, match="Cannot resume"):  # Within a phase, its data is fixed.
        mxla.Trainer(first, out=tmp_path)
    with pytest.raises(InputError, match="begins at another sample"):
        mxla.Trainer(second.override({"data.phases": [5]}), out=tmp_path)
    trainer.step(), trainer.step()
    with pytest.raises(InputError, match="another phase"):
        trainer.step()
    trainer.save()
    run = mxla.train(job(prefixes[1]).override({"train.stop_every": None}), out=tmp_path)
    assert run.metrics[-1]["step"] == 7
    shown = "".join(step_as_text(tmp_path, run.config, 1))
    assert " ".join(map(str, first_batch(first, 4)[0, 1:4])) in shown
    assert mxla.Trainer(first.override({"checkpoint.resume_step": 1}), out=tmp_path).steps_done == 1
