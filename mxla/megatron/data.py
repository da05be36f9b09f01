"""Translates Megatron's arguments for the data, the tokenizer and the padded vocabulary, for `mxla megatron`.

`args` is Megatron's parsed `args`, and `Settings` are mxla's settings by dotted name.
`copy_settings(args, section, "a b")` returns `section.a` and `section.b` from the flags that they simply equal, without
those that are None. `within(section, a=1)` returns `{"section.a": 1}`. `require` refuses missing flags, and
`at_most_one` flags that contradict each other.
"""

import json
import re
from pathlib import Path
from typing import Any

from mxla.checkpoint.source import SavedModel
from mxla.checkpoint.tokenizer import tokenizer_for
from mxla.config import Config
from mxla.config.run import DataConfig
from mxla.data.tokenizers.loading import merges_beside
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, as_list
from mxla.formats.megatron.rules import Settings, at_most_one, copy_settings, require, within
from mxla.formats.megatron.tokenizers import tokenizer_file

_NUMBER = re.compile(r"[-+]?[\d.]*\d\.?([eE][-+]?\d+)?")


def data_settings(args: Arguments) -> Settings:
    """Returns the `data` settings for the blends, the split, the order of samples and the handling of document ends.

    It reads the file of --data-args-path or --per-split-data-args-path, and refuses missing or contradictory flags.
    """
    at_most_one(args, "mock_data", "data_path", "data_args_path", "train_data_path", "per_split_data_args_path")
    # Megatron's rotary embeddings ignore the position ids, and count on through the whole sequence.
    has_learned_positions = (
        args.position_embedding_type == "learned_absolute" and not args.use_rotary_position_embeddings
    )
    settings = copy_settings(args, "data", "mask_end_loss") | within(
        "data",
        order="megatron",
        phases=[step.strip() for step in (args.phase_transition_iterations or "").split(",") if step.strip()],
        isolate_documents=args.reset_attention_mask and args.create_attention_mask_in_dataloader,
        reset_positions=args.reset_position_ids and has_learned_positions and not args.multi_latent_attention,
    )
    settings |= _fim_settings(args)
    if args.train_data_path or args.per_split_data_args_path:
        at_most_one(args, "split", "train_data_path", "per_split_data_args_path")
        if args.per_split_data_args_path:
            train, valid = _read_per_split_file(args.per_split_data_args_path)
        else:
            train = args.train_data_path
            valid = args.valid_data_path
        settings |= _blend(train, per_split=True)
        if valid:
            return settings | _blend(valid, prefix="validation_", per_split=True)
        return settings | {"data.split": "1,0,0"}  # Without a validation blend, nothing is held out.
    if args.valid_data_path:  # There is no --train-data-path here, so this raises.
        require(args, "train_data_path", because="--valid-data-path")
    words = Path(args.data_args_path).read_text("utf-8-sig").split() if args.data_args_path else args.data_path
    if not (words or args.mock_data):
        raise InputError("The job needs --data-path, --train-data-path or --mock-data.")
    split = "969,30,1"  # Megatron's default.
    if args.split:
        split = ",".join(re.findall(r"[\d.]+", args.split)) or args.split
    return settings | _blend(words or ["mock"]) | {"data.split": split}


def _fim_settings(args: Arguments) -> Settings:
    if not args.fim_data:
        return {"data.fim": None}
    if args.fim_split_sample:
        require(args, "fim_fragment_rate", because="--fim-split-sample")
    fragments = " split_token fragment_rate" if args.fim_split_sample else ""
    return copy_settings(
        args, "data.fim", f"rate spm_rate prefix_token middle_token suffix_token skip_prefix{fragments}"
    )


def _read_per_split_file(file: str) -> tuple[Any, Any]:
    """Returns the training and the validation blend in a --per-split-data-args-path file. The second may be None."""
    try:
        blends = json.loads(Path(file).read_bytes())
        train = blends["train"]
        valid = blends.get("valid")
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} must be a JSON object with the key `train`: {error!r}") from None
    if isinstance(train, str):
        train = train.split()
    if isinstance(valid, str):
        valid = valid.split()
    return train, valid


def _blend(words: Any, *, prefix: str = "", per_split: bool = False) -> Settings:
    """Returns the settings `data.{prefix}paths` and `data.{prefix}weights` for one of Megatron's blends.

    `words` are paths, or weights and paths in turn. In a `per_split` blend, Megatron ignores the weight of a single
    path.
    """
    paths = [str(word).strip() for word in as_list(words)]
    weights = []
    if len(paths) % 2 == 0 and all(_NUMBER.fullmatch(word) for word in paths[::2]):
        if len(paths) > 2 or not per_split:
            weights = paths[::2]
        paths = paths[1::2]
    return {f"data.{prefix}paths": paths, f"data.{prefix}weights": weights}


def tokenizer_name(args: Arguments) -> str:
    """Returns mxla's `data.tokenizer` for the flags: a file, or `numbers:N` for a NullTokenizer of N ids.

    For that one, `null_tokenizer.resolve_size` must have settled `args.vocab_size` first.
    """
    if args.tokenizer_type == "NullTokenizer":
        return f"numbers:{args.vocab_size}"
    return tokenizer_file(args) or DataConfig().tokenizer  # Only `mxla megatron --check` can do without the file.


def tokenizer_size(args: Arguments, config: Config, source: SavedModel | None, *, read: bool) -> int | None:
    """Checks the tokenizer's flags, and returns its number of tokens, with the model's special tokens.

    If `read` is false no file is opened, and --vocab-size is returned. NullTokenizer has no file, and is always built.
    If the files are gone, the copy in the checkpoint `source` stands in for them.
    """
    tokenizer_type = args.tokenizer_type or "GPT2BPETokenizer"
    if not read and tokenizer_type != "NullTokenizer":
        return args.vocab_size
    if tokenizer_type == "GPT2BPETokenizer":
        require(args, "vocab_file", "merge_file", because=f"--tokenizer-type {tokenizer_type}")
        vocabulary = Path(args.vocab_file).expanduser()
        merges = Path(args.merge_file).expanduser()
        # mxla has no setting for the merges. Its loader finds them with `merges_beside`, so they must be that file.
        if vocabulary.exists() and (merges_beside(vocabulary) or vocabulary).resolve() != merges.resolve():
            raise InputError(f"--merge-file {merges} must lie beside --vocab-file {vocabulary}, as merges.txt.")
    elif tokenizer_type != "NullTokenizer":
        require(
            args,
            "vocab_file" if "WordPiece" in tokenizer_type else "tokenizer_model",
            because=f"--tokenizer-type {tokenizer_type}",
        )
    tokenizer = tokenizer_for(config, source, may_extend=True)
    if "WordPiece" in tokenizer_type and _lowercases(tokenizer) != ("Lower" in tokenizer_type):
        raise InputError(
            f"--tokenizer-type {tokenizer_type} contradicts the case of the words in --vocab-file {args.vocab_file}."
        )
    if args.fim_data and "--fim-eod-token" in args.given and args.fim_eod_token != tokenizer.end_token:
        raise InputError(f"--fim-eod-token {args.fim_eod_token} must be the end of a document, {tokenizer.end_token}.")
    return tokenizer.size


def _lowercases(tokenizer: Tokenizer) -> bool:
    """Whether the normalizer in the tokenizer's tokenizer.json turns text into lower case."""
    return bool((tokenizer.description.get("definition", {}).get("normalizer") or {}).get("lowercase"))


def padded_vocab_size(args: Arguments, size: int | None) -> int | None:
    """Returns the embedding's rows after Megatron has padded a vocabulary of `size` tokens.

    In Megatron the extra rows are ordinary weights, and take part in the softmax. A given --padded-vocab-size is
    returned as it is, and refused if it is below `size`. Without that flag, an unknown `size` gives None.
    """
    if args.padded_vocab_size and args.padded_vocab_size < (size or 0):
        raise InputError(f"--padded-vocab-size {args.padded_vocab_size} is less than the tokenizer's {size} tokens.")
    multiple = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size if args.pad_vocab_size else 1
    if args.padded_vocab_size:
        return args.padded_vocab_size
    if not size:
        return size
    return size + -size % multiple  # Rounds up to a multiple.
