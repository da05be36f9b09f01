"""Works out how many ids NullTokenizer has: --vocab-size + 1 before Megatron 0.18, and --vocab-size since.

In both cases the last id ends a document. A command line does not say which release it was written for, so the count is
inferred from the flags, a checkpoint or the token files. This is a step in translating a Megatron command line, whose
parsed flags are `args`. Below, `size` is the value of --vocab-size, and `count` the number of ids.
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
from mxla.megatron.data import padded_vocab_size

NULL = "NullTokenizer"
_DOCUMENTS_READ = 1000  # How many documents of each file are looked at.
_log = logging.getLogger(__name__)


def null_tokenizer_size(tokenizer: str) -> int | None:
    """Returns N for `numbers:N`, which is mxla's name for NullTokenizer, and None for other tokenizers."""
    match = re.fullmatch(r"numbers:([0-9]+)", tokenizer)
    return int(match[1]) if match else None


def resolve_size(args: Arguments, source: SavedModel | None, prefixes: Sequence[str], *, resuming: bool) -> None:
    """If the tokenizer is NullTokenizer, sets `args.vocab_size` to its number of ids, and its end id to the last.

    `source` is the saved model that the job loads, if any. `resuming` says that it is the run's own checkpoint, which
    then overrules the flags. `prefixes` are the paths of the job's token files.

    If nothing tells the count, it is --vocab-size + 1. But if the choice would change the embedding's padded size or
    the handling of document ends, this raises `InputError` rather than guess.
    """
    if args.tokenizer_type != NULL:
        return
    require(args, "vocab_size", because=NULL)
    size = args.vocab_size
    if args.null_tokenizer_eod_id not in (None, size - 1):
        raise InputError(f"--null-tokenizer-eod-id must be the last id, {size - 1}: mxla ends documents with no other.")
    from_checkpoint = _size_from_checkpoint(source, size) if source else None
    if resuming and from_checkpoint:
        count: int | None = from_checkpoint
    else:
        count = _size_from_flags(args) or from_checkpoint
    if count is None:
        paths = [Path(prefix).expanduser() for prefix in prefixes]
        files = [open_indexed(path) for path in paths if Path(f"{path}.idx").is_file()]
        count = _size_from_token_files(files, size)
        changes_embedding = not source and padded_vocab_size(args, size) != padded_vocab_size(args, size + 1)
        uses_document_ends = args.eod_mask_loss or args.reset_attention_mask or args.reset_position_ids
        if count is None and (changes_embedding or (files and uses_document_ends)):
            raise InputError(
                f"{NULL} with --vocab-size {size} has {size} ids from Megatron 0.18 on, and {size + 1} before. "
                "That changes this job, and neither its flags, a checkpoint nor its token files tell which is meant. "
                f"From 0.18 on, add --null-tokenizer-eod-id {size - 1}. "
                f"For an earlier release, give --vocab-size {size + 1} --null-tokenizer-eod-id {size}."
            )
    args.vocab_size = count or size + 1
    args.null_tokenizer_eod_id = args.vocab_size - 1
    _log.info("%s has %d ids, of which the last ends a document", NULL, args.vocab_size)


def _size_from_flags(args: Arguments) -> int | None:
    """Returns the number of ids if the flags tell it, and otherwise None.

    They tell it by naming the end id, by a padded size that has no room for one more id, or by including a flag that
    exists only before 0.18 or only from 0.18 on.
    """
    if args.null_tokenizer_eod_id is not None or args.padded_vocab_size == args.vocab_size:
        return args.vocab_size
    # `args.given` is the flags on the command line. `releases`, from flags.tsv, is "before 0.18", "from 0.18" or empty.
    releases = {table()[flag].releases for flag in args.given} - {""}
    if len(releases) != 1:
        return None
    return args.vocab_size if releases == {"from 0.18"} else args.vocab_size + 1


def _size_from_checkpoint(source: SavedModel, size: int) -> int | None:
    """Returns the number of ids that the checkpoint implies, if that is `size` or `size + 1`."""
    count = null_tokenizer_size(source.config.data.tokenizer)
    if count in (size, size + 1):
        return count
    if source.config.model.vocabulary == size:
        return size
    if isinstance(source, MegatronCheckpoint) and source.saved_arguments.get("tokenizer_type") == NULL:
        saved = source.saved_arguments
        # Only the later releases save the argument `null_tokenizer_eod_id`.
        count = (saved.get("vocab_size") or 0) + (0 if "null_tokenizer_eod_id" in saved else 1)
        return count if count in (size, size + 1) else None
    return None


def _size_from_token_files(files: Sequence[Indexed], size: int) -> int | None:
    """Returns the number of ids if the token files tell it.

    The id `size` exists only in the earlier releases, and `size - 1` ends all documents only in the later ones.
    """
    ends = [_last_tokens(file) for file in files]
    # `probes` gives slices that are spread over a file, so that not all of it is read.
    samples = [file.tokens[part] for file in files for part in probes(len(file.tokens))]
    if any((tokens == size).any() for tokens in (*ends, *samples)):
        return size + 1
    if any(len(tokens) and (tokens == size - 1).all() for tokens in ends):
        return size
    return None


def _last_tokens(file: Indexed) -> np.ndarray:
    """Returns the last token of each of the file's first documents."""
    # The token offsets between documents. An empty document repeats one, which `unique` drops.
    edges = np.unique(file.offsets(file.documents[: _DOCUMENTS_READ + 1]))
    return file.tokens[edges[edges > 0] - 1]
