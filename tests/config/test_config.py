import itertools

import jax
import pydantic
import pytest

from mxla import Config, InputError
from mxla.config.blocks.spec import BlockSpec
from mxla.config.root import presets
from mxla.config.vocabulary import resolve_model_sizes
from mxla.models.building import architecture_of
from mxla.training.train_step import TrainStep

# From the models' published weights or papers.
PARAMETERS = {
    "gpt2-124m": 124_439_808,
    "llama2-7b": 6_738_415_616,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama3.2-1b": 1_235_814_400,
    "mistral-7b": 7_241_732_096,
    "qwen2.5-0.5b": 494_032_768,
    "qwen3-8b": 8_190_735_360,
    "mixtral-8x7b": 46_702_792_704,
    "qwen3-30b-a3b": 30_532_122_624,
    "mamba2-370m": 368_346_624,
    "nemotron-h-8b": 8_100_852_736,
    "gpt3-175b": 174_604_259_328,
    "bert-large": 336_226_108,
    "t5-base": 222_903_552,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_preset_builds_with_the_published_size(name):
    config = resolve_model_sizes(Config.load(name), 257)
    assert TrainStep(config, jax.devices()).sharded_model.parameters == PARAMETERS[name]


@pytest.mark.parametrize("name", [name for name in presets() if name not in PARAMETERS])
def test_any_other_preset_builds_with_the_size_that_its_specs_count(name):
    config = resolve_model_sizes(Config.load(name), 257)
    step = TrainStep(config, jax.devices())
    assert step.sharded_model.parameters == counted_parameters(architecture_of(config.model, step.layout))


def counted_parameters(architecture):
    groups = [*architecture.scan_groups, *architecture.in_training, architecture.shared]
    total = 0
    for stack in itertools.chain.from_iterable(groups):
        (spec,) = [argument for argument in stack.build.args if isinstance(argument, BlockSpec)]
        total += len(stack.indices) * spec.parameters()
    return total


@pytest.mark.parametrize("name", presets())
def test_a_preset_survives_yaml(name, tmp_path):
    config = resolve_model_sizes(Config.load(name), 257)
    (tmp_path / "c.yaml").write_text(config.to_yaml())
    assert Config.load(tmp_path / "c.yaml") == config


@pytest.mark.parametrize(
    "text",
    [
        b"preset: tiny\ntrain:\n  steps: 5000\noptimizer:\n  lr: 0.0003\n",
        b"\xef\xbb\xbfpreset: tiny\r\ntrain.steps: 5_000\r\noptimizer: {lr: 3e-4}\r\nlog:\r\n",
        "---\npreset: tiny\ntrain: {steps: '5000'}\noptimizer.lr: 3.0e-4".encode("utf-16"),
    ],
)
def test_yaml_as_people_write_it_equals_overrides(text, tmp_path):
    (tmp_path / "c.yaml").write_bytes(text)
    assert Config.load(tmp_path / "c.yaml") == Config.load("tiny", ["train.steps=5000", "optimizer.lr=3e-4"])


@pytest.mark.parametrize(("name", "value"), [("tokens", "300B"), ("epochs", "2")])
def test_a_files_length_replaces_its_presets(name, value, tmp_path):
    (tmp_path / "c.yaml").write_text(f"preset: llama3-8b\ntrain:\n  {name}: {value}\n")
    assert Config.load(tmp_path / "c.yaml") == Config.load("llama3-8b", [f"train.{name}={value}"])


def test_text_stays_text_and_lists_and_null_are_read():
    config = Config.load(
        "tiny", ["data.text_key=no", "data.paths=[a, b]", "data.tokenizer=1: 2", "optimizer.clip_norm=null"]
    )
    assert (config.data.text_key, config.data.paths, config.data.tokenizer, config.optimizer.clip_norm) == (
        "no",
        ("a", "b"),
        "1: 2",
        None,
    )
    assert config.override(["data.end_token=[SEP]"]).data.end_token == "[SEP]"
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        config.train.steps = 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=1", r"no setting train.stpes. Did you mean train.steps\?"),
        ("train.lr=1", r"Did you mean optimizer.lr\?"),
        ("optimiser.warmup_step=1", r"Did you mean optimizer.warmup_steps\?"),
        ("optimizer.learning_rate=1", r"Did you mean optimizer.lr\?"),
        ("optimizer=sgd", "optimizer is a section"),
        ("train.steps", "write section.key=value"),
        ("train.steps=0", "train.steps='0'.*greater than 0"),
        ("train.steps=1.5", "train.steps='1.5'.*integer"),
        ("optimizer.lr=nan", "finite"),
        ("model.norm=batch", "'rms' or 'layer'"),
        ("model.heads=5", "width=64 does not divide by heads=5"),
        ("model.rotary.factor=2", "factor has no effect without a scaling"),
        ("optimizer.wsd_steps=2", "wsd_steps has no effect without schedule=wsd"),
        ("train.rampup.start=2", "train.rampup.increment is missing"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(override, message):
    with pytest.raises(InputError, match=message):
        Config.load("tiny", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("preset: tiny\ntrain: {steps: 1}\ntrain: {seed: 1}", "train is given twice"),
        ("preset: tiny\ntrain:\n\tsteps: 1", "not valid YAML"),
        ("preset: tiny\ntrain: {steps: yes}", "expected a number"),
        ("preset: tinny", r"Did you mean tiny\?"),
        ("train: {steps: 1}", "model is missing"),
        ("", "holds no settings"),
    ],
)
def test_a_bad_file_is_explained(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        Config.load(tmp_path / "c.yaml")
