"""A Megatron command line, from its words to its verdicts and its run."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mxla.config import Config
from mxla.errors import InputError
from mxla.formats.megatron.flags import parse
from mxla.formats.megatron.model import is_hybrid
from mxla.formats.megatron.rules import naming_flags
from mxla.formats.megatron.verdicts import NO_EFFECT
from mxla.megatron import data, job, null_tokenizer, starting
from mxla.megatron.checkpoint_args import spelt_as
from mxla.megatron.masked import idle_flags, masked_refusals, masked_settings


class MegatronJob(NamedTuple):
    config: Config
    folder: Path | None  # None if nothing is to be kept.
    gpus: int
    charts: Path | None  # Where a job without a folder leaves TensorBoard's files and its profiles.


class Translation:
    """`entry` is the kind of Megatron's script. By default the flags tell."""

    def __init__(self, words: Sequence[str], entry: str | None = None) -> None:
        self._args, self._entry = (args := parse(words)), entry
        if entry not in (None, "mamba") and is_hybrid(args):
            raise InputError(f"--entry {entry} contradicts the flags of a hybrid model: use --entry mamba.")
        args.is_hybrid_model |= entry == "mamba"
        self.refusals = job.refusals(args) | masked_refusals(args, entry)
        idle = {flag: ("no_effect", NO_EFFECT["idle"]) for flag in idle_flags(args, entry) - self.refusals.keys()}
        self.verdicts = {flag: idle.get(flag, verdict) for flag, verdict in args.verdicts(self.refusals).items()}

    def require_supported(self) -> None:
        if self.refusals:
            listed = "".join(f"\n  {flag}: {why}" for flag, why in self.refusals.items())
            raise InputError(f"These flags would change the result, and are unsupported:{listed}")

    def job(self, gpus: int | None, *, read_tokenizer: bool) -> MegatronJob:
        """By default on the fewest GPUs that its layout takes."""
        args = self._args
        self.require_supported()
        job.check_counts(args)
        start, gpus = starting.find_start(args), gpus or job.fewest_gpus(args)
        with naming_flags():
            settings = data.data_settings(args) | start.settings
        prefixes = [*settings["data.paths"], *settings.get("data.validation_paths", ())]
        null_tokenizer.settle_size(args, start.source, prefixes, resuming=start.resuming)
        with naming_flags():
            settings["data.tokenizer"] = data.tokenizer_name(args)
            settings |= masked_settings(args, self._entry) if self._entry in ("bert", "t5") else {}
            config = job.job_config(args, gpus, start.scheduler, settings)
        config = config.override({"optimizer.start_step": job.in_steps(start.schedule_start, config.train.batch_size)})
        tokens = data.tokenizer_size(args, config, read=read_tokenizer)
        config = config.override({"model.vocab_size": starting.vocabulary(start, data.padded(args, tokens), tokens)})
        starting.check_agreement(start, config, args)
        if start.source and start.resuming:
            config = spelt_as(start.source.config, config)
        return MegatronJob(config, start.folder, gpus, None if start.folder else starting.charts_folder(args))
