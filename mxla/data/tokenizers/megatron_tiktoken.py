"""Describes the vocabulary of Megatron's TikTokenizer: a JSON list of byte-pair ranks, as Nemotron's models have.

The special tokens take the first ids, and the ranks follow them. The file names neither those nor how text is split.
"""

from typing import Any

from mxla.config.run import DataConfig
from mxla.data.tokenizers.tokenizer import TokenizerDescription
from mxla.errors import InputError

_SPECIAL = "<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>"
_LARGEST_BY_DEFAULT = 2**17
_RESERVED = 1000


def describe_ranks(ranks: list[dict[str, Any]], config: DataConfig) -> TokenizerDescription:
    """Returns the description of a file's entries, without its `pattern`."""
    reserved = config.tiktoken_reserved or _RESERVED
    available = reserved + len(ranks)
    size = config.tiktoken_size or min(available, _LARGEST_BY_DEFAULT)
    if not reserved + 256 <= size <= available:
        raise InputError(
            f"data.tiktoken_size={size} (--vocab-size) must lie between {reserved + 256} and {available}: there are "
            f"{reserved} special tokens, and {config.tokenizer} has {len(ranks)} ranks."
        )
    if [repr(entry["rank"]) for entry in ranks] != list(map(str, range(len(ranks)))):
        raise ValueError("its ranks are not whole numbers that count up from 0")
    named = config.tiktoken_special or _SPECIAL
    names = [*named, *(f"<SPECIAL_{index}>" for index in range(len(named), reserved))]
    if len(set(names)) != reserved or len(names) != reserved:
        raise InputError(f"data.tiktoken_special must be at most data.tiktoken_reserved={reserved} different tokens.")
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    return {
        "kind": "tiktoken",
        "model": "\n".join(f"{entry['token_bytes']} {entry['rank'] + reserved}" for entry in ranks[: size - reserved]),
        "special": {name: index for index, name in enumerate(names)},
        "special_first": True,
        "size": size,
        "end_token": config.end_token or "</s>",
        "named_tokens": {role: name for role, name in roles.items() if name in named},
    }
