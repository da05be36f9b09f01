"""A whole run in one call."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from mxla.api.run import Run
from mxla.checkpoint.run_folder import check_run_folder, claiming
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
    began, folder = time.monotonic(), Path(out).expanduser().absolute()
    if "://" in os.fspath(out):
        raise InputError(
            f"The run folder must be on a disk. For checkpoints in an object store, set checkpoint.folder={out}."
        )
    check_run_folder(folder)
    if model is not None and start_from is not None:
        raise InputError("Give --model or --from, not both: --from takes the model from its checkpoint.")
    layers = config_sources(model, config)
    if start_from is not None:
        overrides = {"checkpoint.start_from": start_from} | parse_overrides(overrides)
    given = {name: value for layer in (*layers, overrides) for name, value in parse_overrides(layer).items()}
    saved = Store(folder).latest_record()
    if model is None and (start := given.get("checkpoint.start_from")) is not None:
        source = saved or open_model(str(start))  # Once the new run has saved, its source may go.
        names_tokenizer = tokenizer is not None or {"data.tokenizer", "data.token_pattern"} & given.keys()
        if not (saved or names_tokenizer or data in ("mock", ["mock"])):
            require_tokenizer(source)
        layers.insert(0, inherited(source))
    if layers and (encoder := given.get("checkpoint.vision_from")) is not None:
        vision = saved and saved.config.model.vision  # Here too, the source may go.
        own = vision.model_dump() if vision else open_vit(str(encoder)).settings
        layers.insert(int(model is not None or "checkpoint.start_from" in given), {"model.vision": own})
    held = user_set_keys(overrides, model, config)
    if layers and saved:
        layers.append(kept_on_resume(saved, {name: value for name, value in given.items() if name in held}))
    if not layers:
        if not (folder / "config.yaml").is_file():
            raise InputError("There is no model to train: give --model PRESET, --from MODEL or a YAML file.")
        layers.append(read_settings(folder / "config.yaml"))
    if data is not None:
        layers.append(
            {"data.paths": [os.fspath(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]}
        )
    if tokenizer is not None:
        layers.append({"data.tokenizer": tokenizer})
    if auto_layout:
        layers.append(unchosen(held))
    settings = _with_absolute_paths(Config.from_settings(*layers, overrides), saved)
    check_sinks(settings)
    group = init_distributed(settings.cluster)
    if auto_layout:
        start = settings.checkpoint.start_from
        if start and not saved:  # The layout depends on the length, and that on the data.
            settings = resolve(settings, open_model(start), resumes=False, reads_files=True).config
        settings = with_planned_layout(settings, held)
    with claiming(folder, group), advising(settings):
        trainer = Trainer(settings, out=folder)
        try:
            run_to_end(trainer, folder, began)
        finally:
            trainer._release()
    return Run(folder)


def _with_absolute_paths(config: Config, saved: Checkpoint | None) -> Config:
    """So that the saved config means the same from any working directory."""

    def absolute(path: str) -> str:
        if path in ("demo", "mock", "") or "://" in path:
            return path
        return os.path.abspath(os.path.expanduser(path)) + "/" * path.endswith("/")  # The slash means a folder.

    def model(name: str) -> str | None:
        source, before = getattr(config.checkpoint, name), saved and getattr(saved.config.checkpoint, name)
        if source and "://" not in source and (not is_hub_name(source) or before == os.path.abspath(source)):
            return os.path.abspath(os.path.expanduser(source))
        return source

    data, template, store = config.data, config.data.chat_template, config.checkpoint.folder
    local = data.tokenizer != "bytes" and Path(data.tokenizer).expanduser().exists()
    return config.override(
        {
            **{f"checkpoint.{name}": model(name) for name in ("start_from", "vision_from")},
            "checkpoint.folder": store
            if store is None or "://" in store
            else os.path.abspath(os.path.expanduser(store)),
            "data.paths": list(map(absolute, data.paths)),
            "data.validation_paths": list(map(absolute, data.validation_paths)),
            "data.image_folder": data.image_folder and absolute(data.image_folder),
            "data.chat_template": template if template in (None, "plain") else absolute(template or ""),
        }
        | ({"data.tokenizer": absolute(data.tokenizer)} if local else {})
    )
