"""From Megatron's arguments to the data, the tokenizer and the padded vocabulary."""

import json
import re
from pathlib import Path
from typing import Any

from mxla.config import Config
from mxla.config.run import DataConfig
from mxla.data.tokenizers.loading import load_tokenizer, merges_beside
from mxla.data.tokenizers.special_tokens import with_special_tokens
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, as_list
from mxla.formats.megatron.rules import Settings, at_most_one, copied, require, within


def data_settings(args: Arguments) -> Settings:
    """All but the tokenizer."""
    at_most_one(args, "mock_data", "data_path", "data_args_path", "train_data_path", "per_split_data_args_path")
    # Megatron's rotary positions ignore the ids, and count on through the whole sequence.
    learned = args.position_embedding_type == "learned_absolute" and not args.use_rotary_position_embeddings
    settings = copied(args, "data", "mask_end_loss") | within(
        "data",
        order="megatron",
        isolate_documents=args.reset_attention_mask and args.create_attention_mask_in_dataloader,
        reset_positions=args.reset_position_ids and learned and not args.multi_latent_attention,
    )
    if args.train_data_path or args.per_split_data_args_path:
        at_most_one(args, "split", "train_data_path", "per_split_data_args_path")
        train, valid = args.train_data_path, args.valid_data_path
        if file := args.per_split_data_args_path:
            try:
                listed = json.loads(Path(file).read_bytes())
                train, valid = (x.split() if isinstance(x, str) else x for x in (listed["train"], listed.get("valid")))
            except (ValueError, KeyError, TypeError) as error:
                raise InputError(f"{file} must be a JSON object with the key `train`: {error!r}") from None
        settings |= _blend("", train, alone=True)
        return settings | (_blend("validation_", valid, alone=True) if valid else {"data.split": "1,0,0"})
    if args.valid_data_path:
        require(args, "train_data_path", because="--valid-data-path")
    words = Path(args.data_args_path).read_text("utf-8-sig").split() if args.data_args_path else args.data_path
    if not (words or args.mock_data):
        raise InputError("The job needs --data-path, --train-data-path or --mock-data.")
    split = ",".join(re.findall(r"[\d.]+", args.split)) or args.split if args.split else "969,30,1"
    return settings | _blend("", words or ["mock"]) | {"data.split": split}


def _blend(kind: str, words: Any, *, alone: bool = False) -> Settings:
    """Prefixes, or a weight before each. With `alone`, Megatron ignores the weight of a single one."""
    paths, weights = [str(word).strip() for word in as_list(words)], list[float]()
    if len(paths) % 2 == 0 and all(re.fullmatch(r"[-+]?[\d.]*\d\.?([eE][-+]?\d+)?", x) for x in paths[::2]):
        paths, weights = paths[1::2], paths[::2] * (len(paths) > 2 or not alone)  # type: ignore[assignment]
    return {f"data.{kind}paths": paths, f"data.{kind}weights": weights}


def tokenizer_name(args: Arguments) -> str:
    """NullTokenizer's size must have been settled."""
    kind = args.tokenizer_type or "GPT2BPETokenizer"
    if kind == "NullTokenizer":
        return f"numbers:{args.vocab_size}"
    file = args.vocab_file if kind.startswith(("GPT2BPE", "BertWordPiece")) else args.tokenizer_model
    return file or DataConfig().tokenizer  # A check can do without it.


def tokenizer_size(args: Arguments, config: Config, *, read: bool) -> int | None:
    """Unless the files are `read`, --vocab-size stands in for them."""
    kind = args.tokenizer_type or "GPT2BPETokenizer"
    if not read and kind != "NullTokenizer":
        return args.vocab_size
    if kind == "GPT2BPETokenizer":
        require(args, "vocab_file", "merge_file", because=f"--tokenizer-type {kind}")
        vocabulary, merges = Path(args.vocab_file).expanduser(), Path(args.merge_file).expanduser()
        if vocabulary.exists() and (merges_beside(vocabulary) or vocabulary).resolve() != merges.resolve():
            raise InputError(f"--merge-file {merges} must lie beside --vocab-file {vocabulary}, as merges.txt.")
    elif kind != "NullTokenizer":
        require(args, "vocab_file" if "WordPiece" in kind else "tokenizer_model", because=f"--tokenizer-type {kind}")
    tokenizer = load_tokenizer(DataConfig(tokenizer=tokenizer_name(args)))
    if "WordPiece" in kind and _lowers(tokenizer) != ("Lower" in kind):
        raise InputError(
            f"--tokenizer-type {kind} contradicts the case of the words in --vocab-file {args.vocab_file}."
        )
    return with_special_tokens(tokenizer, config).size


def _lowers(tokenizer: Tokenizer) -> bool:
    return bool((tokenizer.description.get("definition", {}).get("normalizer") or {}).get("lowercase"))


def padded(args: Arguments, size: int | None) -> int | None:
    """Megatron's further rows are ordinary weights, and take part in the softmax."""
    if args.padded_vocab_size and args.padded_vocab_size < (size or 0):
        raise InputError(f"--padded-vocab-size {args.padded_vocab_size} is less than the tokenizer's {size} tokens.")
    multiple = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size if args.pad_vocab_size else 1
    return args.padded_vocab_size or (size and size + -size % multiple)
