"""Every setting states what a resume does with it, and a resume follows that statement."""

from types import SimpleNamespace

import pytest

from mxla import Config, InputError
from mxla.config.on_resume import OnResume
from mxla.config.root import fields, resume_rule
from mxla.training.inheritance import settings_kept_on_resume
from mxla.training.resume import check_resume

# In these sections one rule is true by nature, so their settings need no marker of their own.
SECTIONS_WITH_ONE_RULE = {"parallel", "cluster", "offload", "kernels", "eval", "log", "train.rampup", "data.fim"}
RAMPUP = {"train.rampup": {"start": 2, "increment": 2, "samples": 64}}
BLEND = {"data.paths": ["a", "b"], "data.weights": [1, 1]}


def checkpoint_with(settings):
    """Returns the parts of a checkpoint that the rules read."""
    config = Config.load("tiny", settings)
    return SimpleNamespace(config=config, requested=config, path="run", record={"data": None, "samples": 0, "step": 1})


def test_every_setting_has_exactly_one_marker():
    sections = {name.rpartition(".")[0] for name, _ in fields()}
    for name, field in fields():
        markers = [item for item in field.metadata if isinstance(item, OnResume)]
        if name in sections:
            expected = 1 if name in SECTIONS_WITH_ONE_RULE else 0
            assert len(markers) == expected, f"the section {name} needs {expected} OnResume markers"
        elif name.rpartition(".")[0] not in SECTIONS_WITH_ONE_RULE:
            assert len(markers) == 1, f"say what a resume does with {name}: Annotated[TYPE, OnResume.RULE]"


def test_a_setting_takes_the_marker_of_its_section():
    assert resume_rule("parallel.tensor") is OnResume.FREE
    assert resume_rule("train.rampup.start") is OnResume.INHERITED_AND_FIXED


@pytest.mark.parametrize(
    ("saved", "name", "value"),
    [
        ({}, "model.norm_epsilon", 1e-3),
        ({}, "optimizer.name", "muon"),
        (RAMPUP, "train.rampup.samples", 32),
        ({"lora.rank": 2}, "lora.unfrozen", "norm"),
        ({"checkpoint.start_from": "a"}, "checkpoint.start_from", "b"),
        ({}, "data.overlong", "truncate"),
        ({"data.overlong": "truncate"}, "data.overlong", "drop"),
        (BLEND | {"data.order": "megatron"}, "data.weights", [1, 2]),
    ],
    ids=str,
)
def test_a_change_of_a_fixed_setting_is_refused(saved, name, value):
    checkpoint = checkpoint_with(saved)
    with pytest.raises(InputError, match=f"{name} was .* and is now"):
        check_resume(checkpoint, checkpoint.config.override({name: value}), None)


@pytest.mark.parametrize(
    ("saved", "name", "value"),
    [
        ({}, "model.dropout", 0.1),
        ({}, "optimizer.beta1", 0.5),
        ({}, "parallel.tensor", 2),
        ({}, "train.micro_batch_size", 1),
        ({"data.paths": "a"}, "data.paths", "moved"),
        ({"checkpoint.start_from": "a"}, "checkpoint.start_from", None),
        ({}, "data.overlong", "drop"),
        (BLEND, "data.weights", [1, 2]),
    ],
    ids=str,
)
def test_any_other_change_is_logged(saved, name, value, caplog):
    checkpoint = checkpoint_with(saved)
    with caplog.at_level("INFO", logger="mxla"):
        check_resume(checkpoint, checkpoint.config.override({name: value}), None)
    assert f"changed since the checkpoint: {name} was" in caplog.text


@pytest.mark.parametrize(
    ("saved", "given", "name", "is_inherited"),
    [
        ({}, {}, "optimizer.lr", True),
        ({}, {"optimizer.lr": 1.0}, "optimizer.lr", False),
        ({}, {"train.epochs": 2}, "train.steps", False),
        ({}, {}, "train.seed", False),
        ({}, {}, "log.every", False),
        ({}, {}, "train.rampup", True),
        (RAMPUP, {}, "train.rampup.start", True),
        (RAMPUP, {"train.rampup": None}, "train.rampup.start", False),
        ({"lora.rank": 2}, {"lora.rank": 2}, "lora.unfrozen", True),
        ({"lora.rank": 2}, {}, "lora.unfrozen", False),
        ({"train.micro_batch_size": 1, "checkpoint.start_from": "a"}, {}, "train.micro_batch_size", True),
        ({"train.micro_batch_size": 1}, {}, "train.micro_batch_size", False),
    ],
    ids=str,
)
def test_only_an_inherited_setting_that_is_left_out_keeps_its_value(saved, given, name, is_inherited):
    assert (name in settings_kept_on_resume(checkpoint_with(saved), given)) == is_inherited
