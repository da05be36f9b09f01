"""Where a job's run folder is, and what it starts from."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any

from mxla.checkpoint.megatron_folders import TRACKER, is_megatrons, megatrons_around
from mxla.checkpoint.run_folder import check_run_folder
from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import Progress, SavedModel
from mxla.checkpoint.store import Store
from mxla.config import Config
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, flag_of
from mxla.formats.megatron.rules import SOURCES, Settings
from mxla.formats.megatron.saved import MegatronCheckpoint
from mxla.formats.megatron.shards import latest
from mxla.formats.opening import open_model
from mxla.megatron.checkpoint_args import take_arguments
from mxla.megatron.job import scheduler_of

_NEED_A_CHECKPOINT = ("finetune", "moe_use_upcycling", "use_checkpoint_args", "ckpt_step")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Start:
    folder: Path | None  # None if nothing is to be kept.
    source: SavedModel | None = None
    settings: Settings = dataclasses.field(default_factory=dict)
    scheduler: dict[str, Any] | None = None  # Megatron's, if the job goes on with it.
    schedule_start: int = 0  # The samples that had been consumed when the schedule began.
    afresh: bool = False  # Only the source's weights are taken.
    resuming: bool = False  # The source is the run folder's own checkpoint.


def _path(text: str | None) -> Path | None:
    return Path(text).expanduser().resolve() if text else None


def _on_disk(text: str | None, flag: str) -> Path | None:
    """Refuses an address, which would pass for a local folder that is empty."""
    if text and "://" in text:
        raise InputError(f"{flag} {text} is an address, but must be a folder on a disk: copy or mount it.")
    return _path(text)


def _holds_a_model(folder: Path) -> bool:
    signs = "config.json", "record"
    return is_megatrons(folder) or any((folder / name).exists() for name in signs) or bool(Store(folder).steps())


def find_start(args: Arguments) -> Start:
    """With --use-checkpoint-args, it changes `args`."""
    folder, afresh = _run_folder(args), args.finetune or args.moe_use_upcycling
    if folder and (own := Store(folder).latest_record()):
        return _resuming(args, folder, own, None if afresh else _path(args.load))
    _on_disk(args.save, "--save")
    path = _checkpoint_to_load(args)
    if path is None and args.pretrained_checkpoint:
        path, afresh = _pretrained(args), True
    if path is None:
        _require_first_start(args)
        return Start(folder)
    source = open_model(path)
    if args.use_checkpoint_args:
        take_arguments(args, source, resuming=False)
    progress = None if afresh else source.progress
    # In Megatron the count of samples alone says where the data goes on, and --finetune sets that to 0.
    origin = {"checkpoint.start_from": str(source.path), "data.keep_positions": False}
    if progress is None:
        return Start(folder, source, origin, afresh=afresh)
    if args.no_load_optim:  # Megatron keeps the iteration and the samples, but its scheduler is part of what it skips.
        return Start(folder, source, origin | {"checkpoint.take_over": "position"}, schedule_start=progress.samples)
    progress.moments()  # Refuses those that cannot be read.
    origin["checkpoint.take_over"] = "optimizer"
    return Start(folder, source, origin, _scheduler(source), _schedule_start(source, progress))


def _require_first_start(args: Arguments) -> None:
    """With nothing to load, only a job that means to start from random weights may."""
    needs = [flag_of(name) for name in _NEED_A_CHECKPOINT if getattr(args, name)]
    if not args.load:
        if needs:
            raise InputError(f"{needs[0]} needs a checkpoint, as --load or --pretrained-checkpoint.")
        return
    missing = f"--load {args.load} holds no checkpoint"
    if args.exit_on_missing_checkpoint:
        raise InputError(f"{missing}, and --exit-on-missing-checkpoint is given.")
    if needs:
        raise InputError(f"{missing}, and {needs[0]} needs one: correct the path, or give --pretrained-checkpoint.")
    if _path(args.load) != _path(args.save):
        raise InputError(
            f"{missing}: correct the path. To start from random weights, leave --load out or make it equal --save."
        )
    _log.info("%s yet, so the job starts from random weights", missing)


def _pretrained(args: Arguments) -> Path:
    folder = _on_disk(args.pretrained_checkpoint, "--pretrained-checkpoint")
    if not (folder and _holds_a_model(folder)):
        raise InputError(f"--pretrained-checkpoint {args.pretrained_checkpoint} holds no checkpoint: correct the path.")
    return _chosen_step(folder, args.ckpt_step)


def _checkpoint_to_load(args: Arguments) -> Path | None:
    """That of --load or, as in Megatron, a non-persistent one that is at least as new."""
    folder = _on_disk(args.load, "--load")
    if folder is None:
        return None
    found = _chosen_step(folder, args.ckpt_step) if _holds_a_model(folder) else None
    if args.ckpt_step or not args.non_persistent_ckpt_type:
        return found
    iteration = _step_of(found) if found else -1
    if args.non_persistent_ckpt_type == "global":
        given = _on_disk(args.non_persistent_global_ckpt_dir, "--non-persistent-global-ckpt-dir")
        other = given or folder / "non_persistent"
        if (other / TRACKER).exists() and _iteration(latest(other)) >= iteration:
            _log.info("the non-persistent checkpoint %s is the newest, so the job loads that", latest(other))
            return other
    if args.non_persistent_ckpt_type == "local" and (local := _path(args.non_persistent_local_ckpt_dir)):
        newest = max(map(_iteration, local.rglob("iter_*")), default=-1)
        if newest > iteration:
            raise InputError(
                f"{local} holds a local checkpoint of iteration {newest}, which is the newest, and which mxla cannot "
                "read. Have Megatron save a persistent one, or leave out --non-persistent-ckpt-type to do without it."
            )
    return found


def _step_of(model: Path) -> int:
    """The step that a saved model of any format records. Bare weights are at 0."""
    progress = open_model(model).progress
    return progress.step if progress else 0


def _iteration(checkpoint: Path) -> int:
    """By Megatron's name for it. A release is at 0."""
    found = re.match(r"iter_([0-9]+)", checkpoint.name)
    return int(found[1]) if found else 0


def _chosen_step(folder: Path, step: int | None) -> Path:
    if step:
        return folder / (f"iter_{step:07d}" if is_megatrons(folder) else f"checkpoints/{step}")
    if is_megatrons(folder) and (later := Store(_beside(folder)).steps()):
        raise InputError(
            f"The job of {folder} has gone on to step {later[-1]} in {_beside(folder)}: "
            f"load that folder, or name Megatron's checkpoint itself, {latest(folder)}."
        )
    return folder


def _beside(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}-mxla")


def _run_folder(args: Arguments) -> Path | None:
    folder = _path(args.save)
    if folder and (theirs := megatrons_around(folder)):
        folder = _beside(theirs) / folder.relative_to(theirs)
        _log.info("%s holds Megatron's checkpoints, which stay as they are: the run folder is %s", theirs, folder)
    if folder:
        check_run_folder(folder)
    return folder


def charts_folder(args: Arguments) -> Path | None:
    return _on_disk(args.tensorboard_dir, "--tensorboard-dir")


def _resuming(args: Arguments, folder: Path, own: Checkpoint, load: Path | None) -> Start:
    step, back = own.record["step"], None
    if load and load != folder and _holds_a_model(load) and not args.ckpt_step:
        if (iteration := _step_of(load)) > step:
            raise InputError(
                f"--load {args.load} is at iteration {iteration}, past the step {step} that {folder} would resume "
                "from: give another --save."
            )
    elif load and (back := args.ckpt_step) and back not in Store(folder).steps():
        raise InputError(f"{folder} has gone on to step {step}, and has no --ckpt-step {back}: give another --save.")
    if _path(args.load) != folder:
        _log.info("%s has checkpoints of its own, so the job resumes from those, whatever --load is", folder)
    if args.use_checkpoint_args:
        take_arguments(args, own, resuming=True)
    settings = {
        "checkpoint.resume_step": back,
        "data.reader_version": own.config.data.reader_version,
        "data.keep_positions": own.config.data.keep_positions,
    }
    return Start(folder, own, settings, _scheduler(own), _schedule_start(own, own.progress), resuming=True)


def _scheduler(source: SavedModel) -> dict[str, Any] | None:
    if isinstance(source, MegatronCheckpoint):
        return source.common.get("opt_param_scheduler")
    return scheduler_of(source.config)


def _schedule_start(source: SavedModel, progress: Progress) -> int:
    """Megatron's scheduler lags the data by the steps that were skipped, and by all before a --no-load-optim."""
    if not isinstance(source, MegatronCheckpoint):
        return round(source.config.optimizer.start_step * source.config.train.batch_size)
    scheduled = (_scheduler(source) or {}).get("num_steps", progress.samples)
    if scheduled > progress.samples:
        raise InputError(
            f"The schedule of {source.path} stands at sample {scheduled:,}, ahead of the {progress.samples:,} that it "
            "has consumed. mxla cannot go on from there: start the schedule again with --no-load-optim."
        )
    return progress.samples - scheduled


def vocabulary(start: Start, padded: int | None, tokens: int | None) -> int | None:
    """A checkpoint keeps its rows, whatever the layout that padded them."""
    if not start.source:
        return padded
    rows = start.source.config.model.vocabulary
    if rows < (tokens or 0):
        raise InputError(
            f"{start.source.path} has {rows:,} rows of embedding, but the tokenizer has {tokens:,} tokens."
        )
    if padded and padded != rows:
        _log.warning(
            "the vocabulary keeps the checkpoint's %d rows, where these flags would pad it to %d", rows, padded
        )
    return rows


def check_agreement(start: Start, config: Config, args: Arguments) -> None:
    """A model that starts afresh may get a longer reach, further depths of prediction or, by upcycling, experts."""
    if not start.source:
        return
    free = ("rotary.", "window", "mtp_layers") * start.afresh + ("moe.", "mlp_width") * args.moe_use_upcycling
    saved, ours, changes = start.source.config.model.architecture_fields(), config.model.architecture_fields(), []
    for name in saved | ours:
        if saved.get(name) != ours.get(name) and not name.startswith(free):
            flag = f" ({flag_of(SOURCES[key])})" if (key := f"model.{name}") in SOURCES else ""
            flag = " (--swiglu, --squared-relu, --no-bias-gelu-fusion)" if name == "activation" else flag
            changes.append(f"\n  {key}{flag} is {saved.get(name)} in the checkpoint, and {ours.get(name)} by the flags")
    if changes:
        raise InputError(f"{start.source.path} disagrees with the flags:{''.join(changes)}")
    if config.checkpoint.take_over != "weights" and start.source.progress:
        start.source.progress.require_fit(config.train, start.source.path)
