"""`mxla megatron`: trains the job that a Megatron-LM command line describes.

A `Translation` holds the parsed flags, says of each whether it is supported, and turns them into mxla's settings. This
module joins the other processes, and passes those settings to `mxla.train`.
"""

import logging
import tempfile
from pathlib import Path

from mxla.api.training import train
from mxla.cluster.devices import find_devices
from mxla.cluster.distributed import init_distributed
from mxla.config import Config
from mxla.config.machine import ClusterConfig
from mxla.config.run import LogConfig
from mxla.errors import InputError
from mxla.megatron.checking import checked
from mxla.megatron.translation import Translation
from mxla.monitoring.sinks import check_sinks, missing_sinks

_log = logging.getLogger(__name__)


def run(translation: Translation) -> None:
    """Trains a translated command line, and refuses one with unsupported flags.

    A job without `--save` must have a single process. It runs in a temporary folder, so its weights are lost.
    """
    translation.require_supported()
    process_job = init_distributed(ClusterConfig())
    # `checked` builds the settings for these devices, and refuses a model or batch that the layout cannot split.
    # `folder` is the run folder, or None if nothing is to be saved. Only then is `tensorboard_dir` used.
    config, folder, _, tensorboard_dir = checked(translation, len(find_devices()), read_tokenizer=True)
    if ignored := [flag for flag, (support, _) in translation.verdicts.items() if support == "no_effect"]:
        _log.info("these have no effect here (--check says why): %s", " ".join(ignored))
    if folder is None:
        if process_job.group.size > 1:
            raise InputError("A job of several processes needs a folder to save in, on a disk that they share.")
        _run_without_saving(config, tensorboard_dir)
        return
    # Launch scripts often ask for TensorBoard or W&B by habit, so one that is not installed is only turned off.
    for name, module in missing_sinks(config).items():
        _log.warning("the run goes on without log.%s, which needs %s: pip install 'mxla[%s]'", name, module, name)
        config = config.override({f"log.{name}": getattr(LogConfig(), name)})  # The default, which is off.
    train(config, out=folder)


def _run_without_saving(config: Config, tensorboard_dir: Path | None) -> None:
    """Trains in a temporary folder. Symbolic links lead its logs and profiles to folders that outlast it."""
    check_sinks(config)  # TensorBoard or W&B would be the job's only record, so a missing one is an error.
    if config.log.profile_steps and tensorboard_dir is None:
        raise InputError("--profile needs a folder for its results: give --save or --tensorboard-dir.")
    links = {}  # By the name of the subfolder that the run, or W&B, writes into its run folder.
    if tensorboard_dir:
        links["tensorboard"] = tensorboard_dir
        if config.log.profile_steps:
            links["profiles"] = tensorboard_dir / "profiles"
    if config.log.wandb:
        links["wandb"] = (tensorboard_dir or Path.cwd()) / "wandb"
    _log.warning("the job has no --save, so its weights are not kept")
    with tempfile.TemporaryDirectory() as scratch:
        for name, target in links.items():
            try:
                target.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"Cannot make {target}: {error.strerror}. Give another --tensorboard-dir.") from None
            Path(scratch, name).symlink_to(target, target_is_directory=True)
        train(config.override({"checkpoint": {"every": 0, "keep_every": None}}), out=scratch)
