"""Decides from Megatron's --save, --load and related flags where a job writes, and what it starts from.

It is the part of `mxla megatron` that mirrors the choices of Megatron's `load_checkpoint`. The *run folder* is where
mxla writes a job's checkpoints and logs, and a `Store` lists the checkpoints in one. The *source* is the saved model
that the job loads, in mxla's, Megatron's or Hugging Face's format. Its `progress` is its training state (step, samples
and optimizer), or None if it has only weights.

mxla never writes among Megatron's checkpoints. If --save holds any, the run folder is its sibling `SAVE-mxla`.

A `SavedModel` is a model on disk in any format. Only one in mxla's own format is also a `Checkpoint`.
"""

import dataclasses
import logging
import re
from pathlib import Path

from mxla.checkpoint.megatron_folders import TRACKER, enclosing_megatron_folder, is_megatron_folder
from mxla.checkpoint.run_folder import check_run_folder
from mxla.checkpoint.saved import Checkpoint
from mxla.checkpoint.source import Progress, SavedModel
from mxla.checkpoint.store import Store
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, flag_of
from mxla.formats.megatron.rules import Settings
from mxla.formats.megatron.saved import MegatronCheckpoint
from mxla.formats.megatron.shards import latest
from mxla.formats.opening import open_model
from mxla.megatron.bridge_flags import take_training_flags
from mxla.megatron.checkpoint_args import take_arguments
from mxla.megatron.job import SchedulerState, scheduler_of

_NEED_A_CHECKPOINT = ("finetune", "moe_use_upcycling", "use_checkpoint_args", "ckpt_step")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class JobStart:
    """Where a job saves, what it loads, and the settings that follow from that."""

    folder: Path | None  # The run folder, or None if nothing is to be saved.
    source: SavedModel | None = None  # None for a start from random weights.
    settings: Settings = dataclasses.field(default_factory=dict)  # mxla's settings by dotted name.
    scheduler: SchedulerState | None = None  # The source's schedule in Megatron's form, if the job continues it.
    schedule_start: int = 0  # The samples that had been consumed when the schedule began.
    weights_only: bool = False  # Only the source's weights are loaded, as with --finetune.
    resuming: bool = False  # The source is the run folder's own checkpoint.

    @property
    def has_optimizer(self) -> bool:
        """Whether the job goes on with the state of the source's optimizer."""
        return self.resuming or self.settings.get("checkpoint.take_over") == "optimizer"


def _path(text: str | None) -> Path | None:
    return Path(text).expanduser().resolve() if text else None


def _local_path(text: str | None, flag: str) -> Path | None:
    """Returns a flag's path, and refuses a URL, which would be mistaken for an empty local folder."""
    if text and "://" in text:
        raise InputError(f"{flag} {text} is an address, but must be a folder on a disk: copy or mount it.")
    return _path(text)


def _holds_a_model(folder: Path) -> bool:
    """Whether the folder holds a model in Megatron's, Hugging Face's or mxla's format."""
    markers = "config.json", "record"  # Of a Hugging Face folder, and of one step of an mxla run.
    return (
        is_megatron_folder(folder) or any((folder / name).exists() for name in markers) or bool(Store(folder).steps())
    )


def find_start(args: Arguments) -> JobStart:
    """Decides what the job starts from. With --use-checkpoint-args, it also updates `args` from the checkpoint.

    The first of these that exists is taken: the run folder's own checkpoint, --load, --pretrained-checkpoint, and
    random weights. It refuses random weights if --load is given and differs from --save, or if a flag such as
    --finetune needs a checkpoint. It also refuses a --save in which a file of the user's would be overwritten.
    """
    folder = _run_folder(args)
    weights_only = args.finetune or args.moe_use_upcycling
    if folder and (checkpoint := Store(folder).latest_record()):
        return _resuming(args, folder, checkpoint, weights_only=weights_only)
    _local_path(args.save, "--save")  # Called only to refuse a URL.
    path = _checkpoint_to_load(args)
    if path is None and args.pretrained_checkpoint:
        path = _pretrained(args)
        weights_only = True
    if path is None:
        _require_first_start(args)
        return JobStart(folder)
    source = open_model(path)
    if args.use_checkpoint_args:
        take_arguments(args, source, resuming=False)
    progress = None if weights_only else source.progress
    # In Megatron the count of samples alone says where the data goes on, and --finetune sets that to 0. So mxla must
    # not continue each dataset from the position that the source had reached in it (`data.keep_positions`).
    settings: Settings = {"checkpoint.start_from": str(source.path), "data.keep_positions": False}
    if progress is None:
        return JobStart(folder, source, settings, weights_only=weights_only)
    if args.use_checkpoint_args:
        settings["checkpoint.megatron_flags"] = take_training_flags(args, source)
    # `take_over` says what is loaded besides the weights: the step and the data position, or Adam's state as well.
    if args.no_load_optim:  # Megatron keeps the iteration and the samples, but its scheduler is part of what it skips.
        return JobStart(
            folder, source, settings | {"checkpoint.take_over": "position"}, schedule_start=progress.samples
        )
    progress.moments()  # Raises now if Adam's state cannot be read.
    settings["checkpoint.take_over"] = "optimizer"
    return JobStart(
        folder, source, settings, scheduler=_saved_scheduler(source), schedule_start=_schedule_start(source, progress)
    )


def _require_first_start(args: Arguments) -> None:
    """Refuses to start from random weights if the flags show that the job expects a checkpoint."""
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
    """Returns the path of the model that --pretrained-checkpoint names, which must exist."""
    folder = _local_path(args.pretrained_checkpoint, "--pretrained-checkpoint")
    if not (folder and _holds_a_model(folder)):
        raise InputError(f"--pretrained-checkpoint {args.pretrained_checkpoint} holds no checkpoint: correct the path.")
    return _chosen_step(folder, args.ckpt_step)


def _checkpoint_to_load(args: Arguments) -> Path | None:
    """Returns the checkpoint in --load or, as Megatron does, a non-persistent one that is at least as new."""
    folder = _local_path(args.load, "--load")
    if folder is None:
        return None
    persistent = _chosen_step(folder, args.ckpt_step) if _holds_a_model(folder) else None
    if args.ckpt_step or not args.non_persistent_ckpt_type:
        return persistent
    iteration = _step_of(persistent) if persistent else -1
    if args.non_persistent_ckpt_type == "global":
        configured = _local_path(args.non_persistent_global_ckpt_dir, "--non-persistent-global-ckpt-dir")
        non_persistent = configured or folder / "non_persistent"
        if (non_persistent / TRACKER).exists() and _iteration(latest(non_persistent)) >= iteration:
            _log.info("the non-persistent checkpoint %s is the newest, so the job loads that", latest(non_persistent))
            return non_persistent
    if args.non_persistent_ckpt_type == "local" and (local := _path(args.non_persistent_local_ckpt_dir)):
        newest = max(map(_iteration, local.rglob("iter_*")), default=-1)
        if newest > iteration:
            raise InputError(
                f"{local} holds a local checkpoint of iteration {newest}, which is the newest, and which mxla cannot "
                "read. Have Megatron save a persistent one, or leave out --non-persistent-ckpt-type to do without it."
            )
    return persistent


def _step_of(model: Path) -> int:
    """Returns the step that a saved model of any format records, or 0 if it holds only weights."""
    progress = open_model(model).progress
    return progress.step if progress else 0


def _iteration(checkpoint: Path) -> int:
    """Returns the iteration in the name of a Megatron checkpoint, or 0 for a `release`."""
    match = re.match(r"iter_([0-9]+)", checkpoint.name)
    return int(match[1]) if match else 0


def _chosen_step(folder: Path, step: int | None) -> Path:
    """Returns the path of the --ckpt-step `step` in a folder or, without one, the folder itself.

    Without a step, it refuses a Megatron folder whose job mxla has continued, since the later steps lie beside it.
    """
    if step:
        return folder / (f"iter_{step:07d}" if is_megatron_folder(folder) else f"checkpoints/{step}")
    if is_megatron_folder(folder) and (later := Store(_mxla_sibling(folder)).steps()):
        raise InputError(
            f"The job of {folder} has gone on to step {later[-1]} in {_mxla_sibling(folder)}: "
            f"load that folder, or name Megatron's checkpoint itself, {latest(folder)}."
        )
    return folder


def _mxla_sibling(folder: Path) -> Path:
    """Returns the folder in which mxla continues the job of a folder of Megatron's checkpoints."""
    return folder.with_name(f"{folder.name}-mxla")


def _run_folder(args: Arguments) -> Path | None:
    """Returns the run folder for --save, after checking that the job would overwrite nothing there."""
    folder = _path(args.save)
    if folder and (megatron_folder := enclosing_megatron_folder(folder)):
        folder = _mxla_sibling(megatron_folder) / folder.relative_to(megatron_folder)
        _log.info(
            "%s holds Megatron's checkpoints, which stay as they are: the run folder is %s", megatron_folder, folder
        )
    if folder:
        check_run_folder(folder)
    return folder


def tensorboard_folder(args: Arguments) -> Path | None:
    """Returns the path of --tensorboard-dir, if it is given."""
    return _local_path(args.tensorboard_dir, "--tensorboard-dir")


def _resuming(args: Arguments, folder: Path, checkpoint: Checkpoint, *, weights_only: bool) -> JobStart:
    """Returns the start of a job whose run folder has a checkpoint of its own, the latest of which is `checkpoint`.

    With `weights_only`, --load and --ckpt-step only name the job's first weights, so they play no part here.
    """
    resume_step = None
    if args.load and not weights_only:
        if args.ckpt_step:
            resume_step = _rollback_step(args, folder, checkpoint)
        else:
            _refuse_later_load(args, folder, checkpoint)
    if _path(args.load) != folder:
        _log.info("%s has checkpoints of its own, so the job resumes from those, whatever --load is", folder)
    if args.use_checkpoint_args:
        take_arguments(args, checkpoint, resuming=True)
    progress = checkpoint.progress
    assert progress is not None, "a run's own checkpoint has its training state"
    settings = {
        "checkpoint.resume_step": resume_step,
        "checkpoint.megatron_flags": take_training_flags(args, checkpoint),
        # Later checkpoints go on recording where the run began, which `_rollback_step` relies on.
        "checkpoint.start_from": checkpoint.config.checkpoint.start_from,
        # These decide which samples come next, and no flag sets them: the version of the data readers' rules, which
        # examples are held out, and whether each dataset went on from where the starting model had left it.
        "data.reader_version": checkpoint.config.data.reader_version,
        "data.validation_seed": checkpoint.config.data.validation_seed,
        "data.keep_positions": checkpoint.config.data.keep_positions,
    }
    return JobStart(
        folder,
        checkpoint,
        settings,
        scheduler=_saved_scheduler(checkpoint),
        schedule_start=_schedule_start(checkpoint, progress),
        resuming=True,
    )


def _rollback_step(args: Arguments, folder: Path, checkpoint: Checkpoint) -> int | None:
    """Returns the step of the run folder that --ckpt-step goes back to, and refuses one that the folder lacks.

    Returns None if the flag names the checkpoint that the run began from, as when a scheduler requeues the command.
    """
    named = _chosen_step(Path(args.load).expanduser().resolve(), args.ckpt_step)
    if named == _path(checkpoint.config.checkpoint.start_from):
        return None
    if args.ckpt_step not in Store(folder).steps():
        raise InputError(
            f"{folder} has gone on to step {checkpoint.record['step']}, and has no --ckpt-step {args.ckpt_step}: "
            "give another --save."
        )
    return args.ckpt_step


def _refuse_later_load(args: Arguments, folder: Path, checkpoint: Checkpoint) -> None:
    """Refuses a --load that is further along than the run folder's `checkpoint`, since a resume would pass it over."""
    load = _path(args.load)
    if not load or load == folder or not _holds_a_model(load):
        return
    iteration = _step_of(load)
    step = checkpoint.record["step"]
    if iteration > step:
        raise InputError(
            f"--load {args.load} is at iteration {iteration}, past the step {step} that {folder} would resume "
            "from: give another --save."
        )


def _saved_scheduler(source: SavedModel) -> SchedulerState | None:
    """Returns the source's schedule as Megatron's OptimizerParamScheduler saves it, if it has one."""
    if isinstance(source, MegatronCheckpoint):
        # `common` is the part of Megatron's state dict that is not sharded.
        return source.common.get("opt_param_scheduler")
    return scheduler_of(source.config)


def _schedule_start(source: SavedModel, progress: Progress) -> int:
    """Returns how many samples had been consumed when the source's schedule began.

    Megatron's scheduler lags the data by the steps that were skipped, and by all steps before a --no-load-optim.
    """
    if not isinstance(source, MegatronCheckpoint):
        return round(source.config.optimizer.start_step * source.config.train.batch_size)
    scheduler = _saved_scheduler(source)
    scheduled = scheduler.get("num_steps", progress.samples) if scheduler else progress.samples
    if scheduled > progress.samples:
        raise InputError(
            f"The schedule of {source.path} stands at sample {scheduled:,}, ahead of the {progress.samples:,} that it "
            "has consumed. mxla cannot go on from there: start the schedule again with --no-load-optim."
        )
    return progress.samples - scheduled
