"""Gives a job that continues one of Megatron Bridge the training flags that it does not type itself.

They come from the checkpoint's run_config.yaml. The run keeps them in `checkpoint.megatron_flags`, so that it resumes
with them even when that checkpoint is gone. A *typed* flag is one that stands on the command line.
"""

import logging
import shlex

from mxla.checkpoint.source import SavedModel
from mxla.formats.megatron.bridge_training import training_flags
from mxla.formats.megatron.flags import Arguments, parse, table
from mxla.formats.megatron.saved import MegatronCheckpoint

# Attributes of `args` that say one thing between them. If any is typed, none is taken.
_GROUPS = (
    {"train_iters", "train_samples"},
    {"global_batch_size", "rampup_batch_size", "step_batch_size_schedule"},
    {"lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction"},
    {"lr_decay_iters", "lr_decay_samples"},
    {"lr_wsd_decay_iters", "lr_wsd_decay_samples"},
    {"weight_decay", "start_weight_decay", "end_weight_decay", "weight_decay_incr_style"},
    {"bf16", "fp16"},
    {"split", "train_data_path", "per_split_data_args_path"},
)
_log = logging.getLogger(__name__)


def take_training_flags(args: Arguments, source: SavedModel) -> list[str]:
    """Copies into `args` how Bridge trained the source, unless typed flags say otherwise.

    Returns the run's `checkpoint.megatron_flags`, which are empty unless the source goes back to a job of Bridge.
    """
    typed = {table()[flag].name for flag in args.given}
    typed = typed.union(*(group for group in _GROUPS if group & typed))
    if isinstance(source, MegatronCheckpoint):
        words = training_flags(source.path, without=typed) if source.is_from_bridge else []
    else:
        words = list(source.config.checkpoint.megatron_flags)
    if not words:
        return words
    for flag, value in parse(words).given.items():
        if table()[flag].name not in typed:
            setattr(args, table()[flag].name, value)
    _log.info("unless the command line says otherwise, the job trains as in Megatron Bridge: %s", shlex.join(words))
    return words
