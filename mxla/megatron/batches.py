"""Translates Megatron's flags for the global batch size: a constant one, a ramp-up, or a schedule of steps."""

import itertools
import re

from mxla.config.training import token_count
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments
from mxla.formats.megatron.rules import Settings, at_most_one, within

_SCHEDULE = "--step-batch-size-schedule"


def batch_size_settings(args: Arguments, data_parallel: int) -> Settings:
    """Returns `train.batch_size`, which is the final size, and `train.rampup`. `args.seq_length` must be known."""
    at_most_one(args, "step_batch_size_schedule", "global_batch_size")
    at_most_one(args, "step_batch_size_schedule", "rampup_batch_size")
    if args.step_batch_size_schedule is not None:
        return _scheduled(args.step_batch_size_schedule, args.seq_length)
    batch = args.global_batch_size or args.micro_batch_size * data_parallel
    ramp = args.rampup_batch_size
    if ramp and ramp[0] != batch:
        return {"train.batch_size": batch} | within("train.rampup", start=ramp[0], increment=ramp[1], samples=ramp[2])
    return within("train", batch_size=batch, rampup=None)


def _scheduled(text: str, seq_len: int) -> Settings:
    """Translates a schedule such as "0:768 250B:1536", in which each size holds from a count of tokens on."""
    entries = sorted((tokens // seq_len, size) for tokens, size in map(_entry, text.replace(",", " ").split()))
    if not entries or entries[0][0]:
        raise InputError(f"{_SCHEDULE} must begin at 0 tokens, as in '0:768 250B:1536'.")
    if len(dict(entries)) < len(entries):
        raise InputError(f"{_SCHEDULE} has two thresholds within one sequence of each other.")
    final = entries[-1][1]
    sizes = [(size, until) for (_, size), (until, _) in itertools.pairwise(entries)]
    while sizes and sizes[-1][0] == final:
        sizes.pop()
    if any(size >= final for size, _ in sizes):
        raise InputError(f"{_SCHEDULE} must rise to its last size, {final}, and stay there.")
    return {"train.batch_size": final} | ({"train.rampup.sizes": sizes} if sizes else {"train.rampup": None})


def _entry(text: str) -> tuple[int, int]:
    tokens, _, size = text.partition(":")
    try:
        return 0 if re.fullmatch("0+[KMBT]?", tokens.upper()) else token_count(tokens), token_count(size)
    except InputError:
        raise InputError(f"{_SCHEDULE}: {text[:40]!r} is not TOKENS:BATCH_SIZE, such as 250B:1536.") from None
