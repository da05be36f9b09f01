"""Translates a Megatron command line: says what becomes of each flag, and builds the config of the mxla run.

`entry` is the value of `--entry`, which says which of Megatron's scripts the command line was written for.

`mxla megatron` is the caller. `table()` has a row for each of Megatron's flags, and `args.given` holds the flags that
were typed. The module `job` translates the training flags, `data` those of the data and the tokenizer, and `starting`
those that say which checkpoint to load, which `agreement` then checks against the flags.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mxla.config import Config
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, parse
from mxla.formats.megatron.masked import bert_or_t5_settings, t5_refusals, unread_flags
from mxla.formats.megatron.model import is_hybrid
from mxla.formats.megatron.rules import naming_flags
from mxla.formats.megatron.saved import MegatronCheckpoint
from mxla.formats.megatron.tokenizers import tokenizer_options, tokenizer_refusals
from mxla.formats.megatron.verdicts import NO_EFFECT
from mxla.megatron import agreement, data, job, muon, null_tokenizer, starting
from mxla.megatron.checkpoint_args import honoured_rope_factor, settings_beyond_flags, with_saved_model_settings


class MegatronJob(NamedTuple):
    """The mxla run that a Megatron command line describes."""

    config: Config
    folder: Path | None  # The run folder, or None if nothing is to be saved.
    gpus: int
    tensorboard_folder: Path | None  # Where a job without a folder leaves TensorBoard's files and its profiles.


def _require_supported_from_checkpoint(args: Arguments, start: starting.JobStart) -> None:
    """Refuses what the flags have become, if the checkpoint has added those of Megatron Bridge's training."""
    if not (start.source and start.settings.get("checkpoint.megatron_flags")):
        return
    job.check_counts(args)
    if refusals := job.refusals(args):
        listed = "".join(f"\n  {flag}: {why}" for flag, why in refusals.items())
        raise InputError(
            f"{start.source.path} was trained with what these flags stand for, which is unsupported:{listed}\n"
            "Give each flag a supported value, or take only the weights with --finetune."
        )


class Translation:
    """A parsed Megatron command line.

    `entry` names the script that it was written for, such as "mamba", "bert" or "t5". Without it, the flags decide
    between GPT and Mamba. `refusals` has the reason for each unsupported flag. `verdicts` has "honoured", "no_effect"
    or "unsupported", with a reason, for each flag that was typed or is refused.
    """

    def __init__(self, words: Sequence[str], entry: str | None = None) -> None:
        args = parse(words)
        self._args = args
        self._entry = entry
        if entry not in (None, "mamba") and is_hybrid(args):
            raise InputError(f"--entry {entry} contradicts the flags of a hybrid model: use --entry mamba.")
        if entry == "mamba":
            args.is_hybrid_model = True
        self.refusals = job.refusals(args) | t5_refusals(args, entry) | tokenizer_refusals(args)
        # The kind "idle" is for flags that Megatron itself ignores.
        unread = {flag: ("no_effect", NO_EFFECT["idle"]) for flag in unread_flags(args, entry) - self.refusals.keys()}
        self.verdicts = {flag: unread.get(flag, verdict) for flag, verdict in args.verdicts(self.refusals).items()}

    def require_supported(self) -> None:
        """Raises an error that lists all unsupported flags, if there are any."""
        if self.refusals:
            listed = "".join(f"\n  {flag}: {why}" for flag, why in self.refusals.items())
            raise InputError(f"These flags would change the result, and are unsupported:{listed}")

    def job(self, gpus: int | None, *, read_tokenizer: bool) -> MegatronJob:
        """Builds the run for `gpus` devices, or for the fewest that its parallel sizes allow.

        Unless `read_tokenizer` is set, the tokenizer's files are not opened, and --vocab-size gives its size. The
        checkpoint that the job would load is opened either way. Raises `InputError` for flags that are unsupported,
        missing or contradictory, or that disagree with that checkpoint.
        """
        args = self._args
        self.require_supported()
        job.check_counts(args)
        start = starting.find_start(args)
        _require_supported_from_checkpoint(args, start)
        gpus = gpus or job.fewest_gpus(args)
        with naming_flags():  # An error about a setting also names Megatron's flag for it.
            settings = data.data_settings(args) | start.settings
        prefixes = [*settings["data.paths"], *settings.get("data.validation_paths", ())]
        # `start.source` is the checkpoint that the job loads, or None for random weights.
        null_tokenizer.resolve_size(args, start.source, prefixes, resuming=start.resuming)
        with naming_flags():
            settings["data.tokenizer"] = data.tokenizer_name(args)
            settings |= tokenizer_options(args)
            if start.source and args.use_checkpoint_args:
                settings |= settings_beyond_flags(start.source.config.model, args)
            elif start.source:
                settings |= honoured_rope_factor(start.source.config.model, args)
            settings |= bert_or_t5_settings(args, self._entry)
            config = job.job_config(args, gpus, start.scheduler, settings)
        # Megatron counts a schedule's start in samples, and mxla in steps.
        config = config.override({"optimizer.start_step": job.in_steps(start.schedule_start, config.train.batch_size)})
        tokenizer_size = data.tokenizer_size(args, config, start.source, read=read_tokenizer)
        embedding_rows = agreement.embedding_rows(
            start, padded=data.padded_vocab_size(args, tokenizer_size), tokens=tokenizer_size
        )
        config = config.override({"model.vocab_size": embedding_rows})
        if config.model.moe and start.source and (saved_moe := start.source.config.model.moe):
            # The same flags give the router a bias or none, depending on Megatron's release.
            config = config.override({"model.moe.logit_bias": saved_moe.logit_bias})
        if start.source and start.has_optimizer and muon.uses_muon(args):
            config = config.override({"optimizer.muon.exclude": muon.excluded_in(start.source, args)})
        agreement.check_agreement(start, config, args)
        if isinstance(start.source, MegatronCheckpoint) and "checkpoint.take_over" in start.settings:
            muon.check_same_update(args, start.source, has_optimizer=start.has_optimizer)
        if start.source and start.resuming:
            config = with_saved_model_settings(start.source.config, config)
        tensorboard_folder = None if start.folder else starting.tensorboard_folder(args)
        return MegatronJob(config, start.folder, gpus, tensorboard_folder)
