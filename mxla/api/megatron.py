"""What `mxla megatron` does."""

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
    translation.require_supported()
    group = init_distributed(ClusterConfig())
    config, folder, _, charts = checked(translation, len(find_devices()), read_tokenizer=True)
    if idle := [flag for flag, (verdict, _) in translation.verdicts.items() if verdict == "no_effect"]:
        _log.info("these have no effect here (--check says why): %s", " ".join(idle))
    if folder is None:
        if group.size > 1:
            raise InputError("A job of several processes needs a folder to save in, on a disk that they share.")
        _run_without_saving(config, charts)
        return
    for name, module in missing_sinks(config).items():  # Megatron's jobs name them by habit.
        _log.warning("the run goes on without log.%s, which needs %s: pip install 'mxla[%s]'", name, module, name)
        config = config.override({f"log.{name}": getattr(LogConfig(), name)})
    train(config, out=folder)


def _run_without_saving(config: Config, charts: Path | None) -> None:
    """Trains in a temporary folder, in which links lead the files that the job asks for to where they last."""
    check_sinks(config)  # They would be its only record.
    if config.log.profile_steps and charts is None:
        raise InputError("--profile needs a folder for its results: give --save or --tensorboard-dir.")
    links = {}
    if charts:
        links["tensorboard"] = charts
        if config.log.profile_steps:
            links["profiles"] = charts / "profiles"
    if config.log.wandb:
        links["wandb"] = (charts or Path.cwd()) / "wandb"
    _log.warning("the job has no --save, so its weights are not kept")
    with tempfile.TemporaryDirectory() as scratch:
        for name, target in links.items():
            try:
                target.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"Cannot make {target}: {error.strerror}. Give another --tensorboard-dir.") from None
            Path(scratch, name).symlink_to(target, target_is_directory=True)
        train(config.override({"checkpoint": {"every": 0, "keep_every": None}}), out=scratch)
