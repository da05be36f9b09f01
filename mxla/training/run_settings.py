"""Turns the arguments of `mxla.train` into a run folder and the run's settings.

The settings come from a preset or a starting model, a YAML file, the run's checkpoint and the user's overrides. Paths
in them are made absolute. What depends on the tokenizer or the data is filled in later, by `resolving.py`.

A preset is a built-in YAML file of settings, such as `llama3-8b`. The run folder is `--out`, which holds the run's
config.yaml, its metrics and, by default, its checkpoints.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mxla.checkpoint.run_folder import check_run_folder
from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.store import Store
from mxla.config import Config
from mxla.config.root import Overrides, parse_overrides, presets, read_settings
from mxla.config.sources import config_sources, user_set_keys
from mxla.errors import InputError
from mxla.formats.loading import model_and_tokenizer_settings, require_tokenizer, vit_settings
from mxla.formats.opening import is_hub_name, open_model
from mxla.inference.tasks import is_task_file
from mxla.training.inheritance import settings_kept_on_resume

type PathLike = str | os.PathLike[str]


class UnmergedSettings(NamedTuple):
    """A run's settings before they are merged into a `Config` and validated."""

    base: Sequence[Overrides]  # From the preset, the YAML file and so on. Each overrides those before it.
    overrides: Overrides  # The user's `name=value` arguments, which override all of `base`.
    user_keys: Collection[str]  # The dotted names of the settings that the user has set.
    checkpoint: Checkpoint | None  # The run folder's latest checkpoint, if it has one.


def collect_settings(
    folder: Path,
    config: Config | PathLike | None,
    *,
    model: str | None,
    start_from: PathLike | None,
    data: PathLike | Sequence[PathLike] | None,
    tokenizer: PathLike | None,
    overrides: Overrides,
) -> UnmergedSettings:
    """Collects the settings for a run in `folder`. The other arguments are those of `mxla.train`.

    Each of these overrides those before it:

    1. The preset `model`, or the architecture and tokenizer of the saved model `start_from`.
    2. The architecture of the pretrained vision encoder in `checkpoint.vision_from`.
    3. `config`, which is usually a YAML file.
    4. On a resume, the checkpoint's schedules and the like, unless the user has set them again.
    5. `data` and `tokenizer`.
    6. `overrides`.

    Without `model`, `start_from` and `config`, the folder's own `config.yaml` takes the place of 1 to 4.
    """
    if model is not None and start_from is not None:
        raise InputError("Give --model or --from, not both: --from takes the model from its checkpoint.")

    base = config_sources(model, config)  # The preset's settings, and then those of `config`.
    if start_from is not None:
        overrides = {"checkpoint.start_from": start_from} | parse_overrides(overrides)
    given: dict[str, Any] = {}  # All that the arguments set, by dotted name.
    for settings in (*base, overrides):
        given |= parse_overrides(settings)
    checkpoint = Store(folder).latest_record()
    has_preset = model is not None or (isinstance(config, str) and config in presets())
    num_model_sources = 1 if has_preset else 0  # The entries at the front of `base` that describe a whole model.
    if model is None and given.get("checkpoint.start_from") is not None:
        num_model_sources += 1
        # `mock` data is random token ids, which need no tokenizer.
        needs_tokenizer = tokenizer is None and data not in ("mock", ["mock"])
        base.insert(0, _settings_of_starting_model(given, checkpoint, needs_tokenizer=needs_tokenizer))
    if base and given.get("checkpoint.vision_from") is not None:
        # The encoder's settings override a preset's or a starting model's, and nothing else.
        base.insert(num_model_sources, vit_settings(str(given["checkpoint.vision_from"]), checkpoint))
    user_keys = user_set_keys(overrides, model, config)
    if base and checkpoint:
        # A flag that is left out of the resuming command must not change the schedules or the samples.
        set_by_user = {name: value for name, value in given.items() if name in user_keys}
        base.append(settings_kept_on_resume(checkpoint, given=set_by_user))
    if not base:
        if not (folder / "config.yaml").is_file():
            raise InputError("There is no model to train: give --model PRESET, --from MODEL or a YAML file.")
        base.append(read_settings(folder / "config.yaml"))
    if data is not None:
        paths = [data] if isinstance(data, str | os.PathLike) else data
        base.append({"data.paths": [os.fspath(path) for path in paths]})
    if tokenizer is not None:
        base.append({"data.tokenizer": tokenizer})
    return UnmergedSettings(base, overrides, user_keys, checkpoint)


def _settings_of_starting_model(
    given: Mapping[str, Any], checkpoint: Checkpoint | None, *, needs_tokenizer: bool
) -> dict[str, Any]:
    """Returns the settings of the architecture and the tokenizer of the model in `checkpoint.start_from`.

    Once the run has a `checkpoint` they come from that, so the starting model may be deleted. With `needs_tokenizer`,
    a starting model without a tokenizer is refused, unless the `given` settings name one.
    """
    if checkpoint:
        return model_and_tokenizer_settings(checkpoint)
    starting_model = open_model(str(given["checkpoint.start_from"]))
    if needs_tokenizer and not {"data.tokenizer", "data.token_pattern"} & given.keys():
        require_tokenizer(starting_model)
    return model_and_tokenizer_settings(starting_model)


def run_folder_of(out: PathLike) -> Path:
    """Returns the absolute run folder that `out` names, or raises an `InputError` if no run can be written there."""
    folder = Path(out).expanduser().absolute()
    if "://" in os.fspath(out):
        raise InputError(
            f"The run folder must be on a disk. For checkpoints in an object store, set checkpoint.folder={out}."
        )
    check_run_folder(folder)
    return folder


def with_absolute_paths(config: Config, checkpoint: Checkpoint | None) -> Config:
    """Makes every local path absolute, so that the saved config means the same from any working directory.

    `checkpoint` is the run's latest one, if it has any.
    """
    data = config.data
    settings: dict[str, Any] = {}
    for name in ("start_from", "vision_from"):
        saved_path = getattr(checkpoint.config.checkpoint, name) if checkpoint else None
        settings[f"checkpoint.{name}"] = _absolute_model(getattr(config.checkpoint, name), saved_path)
    if teacher := config.distill.teacher:
        settings["distill.teacher"] = _absolute_model(
            teacher, checkpoint.config.distill.teacher if checkpoint else None
        )
    if rewards := config.grpo.reward:
        settings["grpo.reward"] = [_absolute(name) if ".py:" in name else name for name in rewards]
    checkpoint_folder = config.checkpoint.folder
    settings["checkpoint.folder"] = (
        checkpoint_folder if checkpoint_folder is None or "://" in checkpoint_folder else _absolute(checkpoint_folder)
    )
    if data.paths:  # Otherwise a resume inherits them.
        settings["data.paths"] = [_absolute_data(path) for path in data.paths]
    if config.stages:
        settings["stages"] = [_with_absolute_data(stage) for stage in config.stages]
    settings["eval.tasks"] = [_absolute(name) if is_task_file(name) else name for name in config.eval.tasks]
    settings["data.validation_paths"] = [_absolute_data(path) for path in data.validation_paths]
    settings["data.image_folder"] = data.image_folder and _absolute_data(data.image_folder)
    template = data.chat_template
    settings["data.chat_template"] = template if template is None or template == "plain" else _absolute_data(template)
    if data.tokenizer != "bytes" and Path(data.tokenizer).expanduser().exists():
        settings["data.tokenizer"] = _absolute_data(data.tokenizer)
    return config.override(settings)


def _with_absolute_data(stage: dict[str, Any]) -> dict[str, Any]:
    paths = stage.get("data.paths")
    return stage | {"data.paths": list(map(_absolute_data, paths))} if paths else stage


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _absolute_data(path: str) -> str:
    """Makes a data path absolute, and keeps a final slash, which means a folder.

    URLs and the names of the built-in data sets stay as they are.
    """
    if path in ("demo", "mock", "") or "://" in path:
        return path
    return f"{_absolute(path)}/" if path.endswith("/") else _absolute(path)


def _absolute_model(path: str | None, saved_path: str | None) -> str | None:
    """Makes a model's path absolute, but leaves URLs and Hugging Face Hub names as they are.

    `saved_path` is the same setting in the run's checkpoint. If it shows that the name was a local folder, the name
    stays one, even though the folder has been deleted and the name now looks like the Hub's.
    """
    if not path or "://" in path:
        return path
    if is_hub_name(path) and saved_path != os.path.abspath(path):
        return path
    return _absolute(path)
