"""Translates a Megatron command line: says what becomes of each flag, and builds the config of the mxla run.

`entry` is the value of `--entry`, which says which of Megatron's scripts the command line was written for. The flags of
pretrain_bert.py and pretrain_t5.py are translated at the end of this module.

`mxla megatron` is the caller. `table()` has a row for each of Megatron's flags, and `args.given` holds the flags that
were typed. The module `job` translates the training flags, `data` those of the data and the tokenizer, and `starting`
those that say which checkpoint to load.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mxla.config import Config
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, parse, table
from mxla.formats.megatron.model import is_hybrid
from mxla.formats.megatron.rules import Settings, naming_flags, require, within
from mxla.formats.megatron.verdicts import NO_EFFECT
from mxla.megatron import agreement, data, job, null_tokenizer, starting
from mxla.megatron.checkpoint_args import with_saved_model_settings

_MASKING_FLAGS = {"--mask-prob", "--short-seq-prob"}
_T5_FLAGS = {"--decoder-num-layers", "--decoder-seq-length", "--vocab-extra-ids"}
_RELATIVE_POSITION_FLAGS = {"--relative-attention-max-distance", "--relative-attention-num-buckets"}
_PACKING_FLAGS = {"--reset-attention-mask", "--reset-position-ids", "--eod-mask-loss"}


class MegatronJob(NamedTuple):
    """The mxla run that a Megatron command line describes."""

    config: Config
    folder: Path | None  # The run folder, or None if nothing is to be saved.
    gpus: int
    tensorboard_folder: Path | None  # Where a job without a folder leaves TensorBoard's files and its profiles.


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
        self.refusals = job.refusals(args) | _t5_refusals(args, entry)
        # The kind "idle" is for flags that Megatron itself ignores.
        unread = {flag: ("no_effect", NO_EFFECT["idle"]) for flag in _unread_flags(args, entry) - self.refusals.keys()}
        self.verdicts = {flag: unread.get(flag, verdict) for flag, verdict in args.verdicts(self.refusals).items()}

    def require_supported(self) -> None:
        """Raises an error that lists all unsupported flags, if there are any."""
        if self.refusals:
            listed = "".join(f"\n  {flag}: {why}" for flag, why in self.refusals.items())
            raise InputError(f"These flags would change the result, and are unsupported:{listed}")

    def job(self, gpus: int | None, *, read_tokenizer: bool) -> MegatronJob:
        """Builds the run for `gpus` devices, or for the fewest that its parallel sizes allow.

        Unless `read_tokenizer` is set, the tokenizer's files are not opened, and --vocab-size gives its size.
        """
        args = self._args
        self.require_supported()
        job.check_counts(args)
        start = starting.find_start(args)
        gpus = gpus or job.fewest_gpus(args)
        with naming_flags():  # An error about a setting also names Megatron's flag for it.
            settings = data.data_settings(args) | start.settings
        prefixes = [*settings["data.paths"], *settings.get("data.validation_paths", ())]
        # `start.source` is the checkpoint that the job loads, or None for random weights.
        null_tokenizer.resolve_size(args, start.source, prefixes, resuming=start.resuming)
        with naming_flags():
            settings["data.tokenizer"] = data.tokenizer_name(args)
            settings |= _bert_or_t5_settings(args, self._entry)
            config = job.job_config(args, gpus, start.scheduler, settings)
        # Megatron counts a schedule's start in samples, and mxla in steps.
        config = config.override({"optimizer.start_step": job.in_steps(start.schedule_start, config.train.batch_size)})
        tokenizer_size = data.tokenizer_size(args, config, read=read_tokenizer)
        embedding_rows = agreement.embedding_rows(
            start, padded=data.padded_vocab_size(args, tokenizer_size), tokens=tokenizer_size
        )
        config = config.override({"model.vocab_size": embedding_rows})
        agreement.check_agreement(start, config, args)
        if start.source and start.resuming:
            config = with_saved_model_settings(start.source.config, config)
        tensorboard_folder = None if start.folder else starting.tensorboard_folder(args)
        return MegatronJob(config, start.folder, gpus, tensorboard_folder)


def _t5_refusals(args: Arguments, entry: str | None) -> dict[str, str]:
    """Returns the flags that ask for a T5 although `entry` is another script, each with the reason."""
    if entry == "t5":
        return {}
    flags = []
    for flag in sorted(_T5_FLAGS):
        if flag in args.given and args.given[flag] != table()[flag].default:
            flags.append(flag)
    if args.position_embedding_type == "relative":
        flags.append("--position-embedding-type")
    return dict.fromkeys(flags, "It needs --entry t5.")


def _unread_flags(args: Arguments, entry: str | None) -> set[str]:
    """Returns the flags that the script `entry` accepts but does not read, though another script does."""
    if entry == "bert":
        read = _MASKING_FLAGS | {"--bert-no-binary-head"}
    elif entry == "t5":
        read = _MASKING_FLAGS | _T5_FLAGS
    else:
        read = _PACKING_FLAGS
    if args.position_embedding_type == "relative":
        read = read | _RELATIVE_POSITION_FLAGS
    bert_or_t5_flags = {flag.flag for flag in table().values() if flag.kind == "masked"}
    return (bert_or_t5_flags | _PACKING_FLAGS) - read


def _bert_or_t5_settings(args: Arguments, entry: str | None) -> Settings:
    """Returns the settings for a BERT or a T5, which override those derived for a decoder. Other scripts add none."""
    if entry not in ("bert", "t5"):
        return {}
    # `within(section, name=value)` is the setting `{"section.name": value}`.
    settings = within("data", isolate_documents=True, reset_positions=None, mask_end_loss=False)
    settings |= within("data.masking", probability=args.mask_prob, short_probability=args.short_seq_prob)
    if entry == "bert":
        token_types = 2 if args.bert_binary_head else 0
        settings |= within("model.bert", token_types=token_types, sentence_order=args.bert_binary_head)
        return settings | {"model.head_bias": True}
    require(args, "decoder_seq_length", because="--entry t5")
    if args.vocab_extra_ids < 1:
        raise InputError("--entry t5 needs sentinels for its masked spans: give --vocab-extra-ids 100.")
    layers = args.encoder_num_layers or args.num_layers
    settings |= within("model", layers=args.decoder_num_layers or layers)
    settings |= within("model.encoder", layers=layers, seq_len=args.seq_length or args.encoder_seq_length)
    if args.position_embedding_type == "relative":
        settings |= within(
            "model.encoder",
            buckets=args.relative_attention_num_buckets,
            max_distance=args.relative_attention_max_distance,
        )
    return settings | {
        "model.head_bias": not args.untie_embeddings_and_output_weights,
        "train.seq_len": args.decoder_seq_length,
        "data.masking.sentinels": args.vocab_extra_ids,
    }
