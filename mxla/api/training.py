"""`mxla.train`: a whole run in one call. It gathers the settings, builds a `Trainer` and runs the loop."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mxla.api.run import Run
from mxla.checkpoint.run_folder import check_run_folder, claim_run_folder
from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.store import Store
from mxla.cluster.distributed import init_distributed
from mxla.cluster.gpus import claim_memory_share
from mxla.cluster.signals import stopping
from mxla.config import Config
from mxla.config.root import Overrides, parse_overrides, read_settings
from mxla.config.sources import config_sources, user_set_keys
from mxla.errors import InputError
from mxla.formats.loading import inherited, require_tokenizer
from mxla.formats.opening import is_hub_name, open_model, open_vit
from mxla.monitoring.progress import showing_log
from mxla.monitoring.sinks import check_sinks
from mxla.planning.auto_layout import advising, with_planned_layout
from mxla.planning.search import unchosen
from mxla.training.inheritance import kept_on_resume
from mxla.training.loop import run_to_end
from mxla.training.resolving import resolve
from mxla.training.trainer import Trainer

type PathLike = str | os.PathLike[str]


@showing_log()
@stopping()
def train(
    config: Config | PathLike | None = None,
    *,
    out: PathLike,
    model: str | None = None,
    start_from: PathLike | None = None,
    data: PathLike | Sequence[PathLike] | None = None,
    tokenizer: PathLike | None = None,
    overrides: Overrides = (),
    auto_layout: bool = False,
) -> Run:
    """Trains to the end of the run, resuming `out` if it holds a checkpoint.

    Settings come from the preset `model` or the saved model `start_from`, then `config`, then `data` and
    `tokenizer`, then `overrides`. Given none of the first three, they come from `out`. A resume keeps the schedules
    that are not given again. With `auto_layout`, the planner chooses the layout's settings that are not given.
    """
    claim_memory_share()
    began = time.monotonic()
    folder = Path(out).expanduser().absolute()
    if "://" in os.fspath(out):
        raise InputError(
            f"The run folder must be on a disk. For checkpoints in an object store, set checkpoint.folder={out}."
        )
    check_run_folder(folder)
    if model is not None and start_from is not None:
        raise InputError("Give --model or --from, not both: --from takes the model from its checkpoint.")

    # The sources of settings, each of which overrides those before it.
    sources = config_sources(model, config)
    if start_from is not None:
        overrides = {"checkpoint.start_from": start_from} | parse_overrides(overrides)
    given: dict[str, Any] = {}
    for source in (*sources, overrides):
        given |= parse_overrides(source)
    saved = Store(folder).latest_record()
    if model is None and given.get("checkpoint.start_from") is not None:
        needs_tokenizer = tokenizer is None and data not in ("mock", ["mock"])
        sources.insert(0, _inherited_settings(given, saved, needs_tokenizer=needs_tokenizer))
    if sources and given.get("checkpoint.vision_from") is not None:
        # The encoder's settings override a preset's or a starting model's, and nothing else.
        has_base = model is not None or "checkpoint.start_from" in given
        sources.insert(1 if has_base else 0, _vision_settings(given, saved))
    user_keys = user_set_keys(overrides, model, config)
    if sources and saved:
        sources.append(kept_on_resume(saved, {name: value for name, value in given.items() if name in user_keys}))
    if not sources:
        if not (folder / "config.yaml").is_file():
            raise InputError("There is no model to train: give --model PRESET, --from MODEL or a YAML file.")
        sources.append(read_settings(folder / "config.yaml"))
    if data is not None:
        paths = [data] if isinstance(data, str | os.PathLike) else data
        sources.append({"data.paths": [os.fspath(path) for path in paths]})
    if tokenizer is not None:
        sources.append({"data.tokenizer": tokenizer})
    if auto_layout:
        sources.append(unchosen(user_keys))
    settings = _with_absolute_paths(Config.from_settings(*sources, overrides), saved)
    check_sinks(settings)

    job = init_distributed(settings.cluster)
    if auto_layout:
        start = settings.checkpoint.start_from
        if start and not saved:  # The layout depends on the sequence length, and a fine-tune's length on its data.
            settings = resolve(settings, open_model(start), resumes=False, reads_files=True).config
        settings = with_planned_layout(settings, user_keys)
    with claim_run_folder(folder, job.group), advising(settings):
        trainer = Trainer(settings, out=folder)
        try:
            run_to_end(trainer, began)
        finally:
            trainer.release()
    return Run(folder)


def _inherited_settings(given: Mapping[str, Any], saved: Checkpoint | None, *, needs_tokenizer: bool) -> dict[str, Any]:
    """Returns the settings that a run takes from the model of `checkpoint.start_from`.

    Once the run has a checkpoint they come from that, so the starting model may be deleted.
    """
    if saved:
        return inherited(saved)
    origin = open_model(str(given["checkpoint.start_from"]))
    if needs_tokenizer and not {"data.tokenizer", "data.token_pattern"} & given.keys():
        require_tokenizer(origin)
    return inherited(origin)


def _vision_settings(given: Mapping[str, Any], saved: Checkpoint | None) -> dict[str, Any]:
    """Returns the settings of the encoder of `checkpoint.vision_from`, from the run's own checkpoint if it has one."""
    if saved and saved.config.model.vision:
        return {"model.vision": saved.config.model.vision.model_dump()}
    return {"model.vision": open_vit(str(given["checkpoint.vision_from"])).settings}


def _with_absolute_paths(config: Config, saved: Checkpoint | None) -> Config:
    """Makes every local path absolute, so that the saved config means the same from any working directory."""
    data = config.data
    settings: dict[str, Any] = {}
    for name in ("start_from", "vision_from"):
        saved_path = getattr(saved.config.checkpoint, name) if saved else None
        settings[f"checkpoint.{name}"] = _absolute_model(getattr(config.checkpoint, name), saved_path)
    store = config.checkpoint.folder
    settings["checkpoint.folder"] = store if store is None or "://" in store else _absolute(store)
    settings["data.paths"] = [_absolute_data(path) for path in data.paths]
    settings["data.validation_paths"] = [_absolute_data(path) for path in data.validation_paths]
    settings["data.image_folder"] = data.image_folder and _absolute_data(data.image_folder)
    template = data.chat_template
    settings["data.chat_template"] = template if template is None or template == "plain" else _absolute_data(template)
    if data.tokenizer != "bytes" and Path(data.tokenizer).expanduser().exists():
        settings["data.tokenizer"] = _absolute_data(data.tokenizer)
    return config.override(settings)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _absolute_data(path: str) -> str:
    """Leaves built-in names and URLs as they are, and keeps a final slash, which means a folder."""
    if path in ("demo", "mock", "") or "://" in path:
        return path
    return f"{_absolute(path)}/" if path.endswith("/") else _absolute(path)


def _absolute_model(path: str | None, saved_path: str | None) -> str | None:
    """Leaves URLs and Hub names as they are. A name that the run has saved as a local path is one, even if deleted."""
    if not path or "://" in path:
        return path
    if is_hub_name(path) and saved_path != os.path.abspath(path):
        return path
    return _absolute(path)
