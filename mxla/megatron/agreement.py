"""Checks a Megatron command line against the saved model that its job loads.

Megatron does this in `check_checkpoint_args`. `start.source` is that model, or None if the job starts from random
weights, and `start.source.progress` is its training state, or None if it has only weights.
"""

import logging
from pathlib import Path

from mxla.checkpoint.source import Progress
from mxla.config import Config
from mxla.config.equivalence import architecture_settings
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, flag_of
from mxla.formats.megatron.rules import ARGUMENT_OF_SETTING
from mxla.megatron.starting import JobStart

_log = logging.getLogger(__name__)


def embedding_rows(start: JobStart, *, padded: int | None, tokens: int | None) -> int | None:
    """Returns the number of rows of the embedding: the source's if the job loads one, or else `padded`.

    `padded` is the padded vocabulary size that the flags give, and `tokens` is the tokenizer's size, which the source's
    rows must cover.
    """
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


def check_agreement(start: JobStart, config: Config, args: Arguments) -> None:
    """Refuses flags that describe another architecture than the checkpoint's, or another batch size.

    A job that loads only the weights may change the rotary embeddings, the attention window and the number of
    multi-token prediction layers. Upcycling may add experts. The batch size is checked only if the job goes on from the
    source's step, not for a job that takes just its weights.
    """
    if not start.source:
        return
    may_differ: tuple[str, ...] = ()
    if start.weights_only:
        may_differ += ("rotary.", "window", "mtp_layers")
    if args.moe_use_upcycling:
        may_differ += ("moe.", "mlp_width")
    saved = architecture_settings(start.source.config.model)
    asked = architecture_settings(config.model)
    changes = []
    for name in saved | asked:
        if saved.get(name) == asked.get(name) or name.startswith(may_differ):
            continue
        setting = f"model.{name}"
        if name == "activation":
            flags = " (--swiglu, --squared-relu, --no-bias-gelu-fusion)"
        elif setting in ARGUMENT_OF_SETTING:
            flags = f" ({flag_of(ARGUMENT_OF_SETTING[setting])})"
        else:
            flags = ""
        changes.append(
            f"\n  {setting}{flags} is {saved.get(name)} in the checkpoint, and {asked.get(name)} by the flags"
        )
    if changes:
        raise InputError(f"{start.source.path} disagrees with the flags:{''.join(changes)}")
    if start.has_optimizer and start.source.progress:
        _check_optimizer(start.source.progress, config, start.source.path)
    continues_steps = config.checkpoint.take_over != "weights"  # By default, a job takes over only the weights.
    if (continues_steps or start.resuming) and start.source.progress:
        # The source's steps, at this job's batch size, must give the samples that it has consumed.
        start.source.progress.require_same_batch_sizes(config.train, start.source.path)


def _check_optimizer(progress: Progress, config: Config, path: Path) -> None:
    """Refuses Adam's state for a job with Muon, and the reverse. A weight under Muon has no second moment."""
    moments = progress.moments()
    has_muon = any(f"nu.{name[3:]}" not in moments for name in moments if name.startswith("mu."))
    if has_muon != (config.optimizer.name == "muon"):
        saved = "muon" if has_muon else "adam"
        raise InputError(
            f"{path} holds the state of --optimizer {saved}: give that, or start a fresh optimizer with "
            "--no-load-optim and another --save."
        )
