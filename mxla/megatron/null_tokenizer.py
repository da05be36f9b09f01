"""How many ids NullTokenizer has: --vocab-size + 1 before Megatron 0.18, and --vocab-size since.

Either way the last id ends a document.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mxla.checkpoint.source import SavedModel
from mxla.data.store.indexed import Indexed, open_indexed, probes
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, table
from mxla.formats.megatron.rules import require
from mxla.formats.megatron.saved import MegatronCheckpoint
from mxla.megatron.data import padded

NULL = "NullTokenizer"
_DOCUMENTS_READ = 1000  # Of each file.
_log = logging.getLogger(__name__)


def count_of(tokenizer: str) -> int | None:
    """The ids of our `numbers:N`, or None for another tokenizer."""
    found = re.fullmatch(r"numbers:([0-9]+)", tokenizer)
    return int(found[1]) if found else None


def settle_size(args: Arguments, source: SavedModel | None, prefixes: Sequence[str], *, resuming: bool) -> None:
    """Makes `args.vocab_size` the count of ids. It refuses to guess where the count would change the job."""
    if args.tokenizer_type != NULL:
        return
    require(args, "vocab_size", because=NULL)
    size = args.vocab_size
    if args.null_tokenizer_eod_id not in (None, size - 1):
        raise InputError(f"--null-tokenizer-eod-id must be the last id, {size - 1}: mxla ends documents with no other.")
    of_source = _by_checkpoint(source, size) if source else None
    count = (of_source if resuming else None) or _by_flags(args) or of_source
    if count is None:
        files = [open_indexed(path) for x in prefixes if Path(f"{(path := Path(x).expanduser())}.idx").is_file()]
        count = _by_token_files(files, size)
        changes_rows = not source and padded(args, size) != padded(args, size + 1)
        ends_count = args.eod_mask_loss or args.reset_attention_mask or args.reset_position_ids
        if count is None and (changes_rows or (files and ends_count)):
            raise InputError(
                f"{NULL} with --vocab-size {size} has {size} ids from Megatron 0.18 on, and {size + 1} before. "
                "That changes this job, and neither its flags, a checkpoint nor its token files tell which is meant. "
                f"From 0.18 on, add --null-tokenizer-eod-id {size - 1}. "
                f"For an earlier release, give --vocab-size {size + 1} --null-tokenizer-eod-id {size}."
            )
    args.vocab_size = count or size + 1
    args.null_tokenizer_eod_id = args.vocab_size - 1
    _log.info("%s has %d ids, of which the last ends a document", NULL, args.vocab_size)


def _by_flags(args: Arguments) -> int | None:
    """A flag that only some releases have tells the release."""
    if args.null_tokenizer_eod_id is not None or args.padded_vocab_size == args.vocab_size:
        return args.vocab_size
    releases = {table()[flag].releases for flag in args.given} - {""}
    if len(releases) != 1:
        return None
    return args.vocab_size if releases == {"from 0.18"} else args.vocab_size + 1


def _by_checkpoint(source: SavedModel, size: int) -> int | None:
    if (count := count_of(source.config.data.tokenizer)) in (size, size + 1):
        return count
    if source.config.model.vocabulary == size:
        return size
    if isinstance(source, MegatronCheckpoint) and source.saved_arguments.get("tokenizer_type") == NULL:
        saved = source.saved_arguments
        count = (saved.get("vocab_size") or 0) + (0 if "null_tokenizer_eod_id" in saved else 1)
        return count if count in (size, size + 1) else None
    return None


def _by_token_files(files: Sequence[Indexed], size: int) -> int | None:
    """The id `size` exists only in the earlier releases, and only in the later ones does `size - 1` end documents."""
    ends = [_last_tokens(file) for file in files]
    samples = [file.tokens[part] for file in files for part in probes(len(file.tokens))]
    if any((tokens == size).any() for tokens in (*ends, *samples)):
        return size + 1
    if any(len(tokens) and (tokens == size - 1).all() for tokens in ends):
        return size
    return None


def _last_tokens(file: Indexed) -> np.ndarray:
    edges = np.unique(file.offsets(file.documents[: _DOCUMENTS_READ + 1]))
    return file.tokens[edges[edges > 0] - 1]
