"""Translates Megatron's tokenizer arguments into `data` settings, and finds the tokenizer that a checkpoint stores."""

from pathlib import Path

from mxla.data.tokenizers.loading import has_tokenizer
from mxla.formats.megatron.flags import Arguments
from mxla.formats.megatron.rules import Settings, within

TOKENIZER = "tokenizer"  # The folder of the tokenizer's files: in a checkpoint or, in an export, beside it.
TIKTOKEN = "TikTokenizer"
_FROM_TRANSFORMERS = "HuggingFaceTokenizer", "GPT2BPETokenizer", None
# The name under which Megatron copies a tokenizer's main file. Any other kind is a folder of Hugging Face's.
_STORED_FILES = {
    "GPT2BPETokenizer": "vocab.json",
    **dict.fromkeys(("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer"), "tokenizer.model"),
    TIKTOKEN: "tokenizer.json",
}


def tokenizer_refusals(args: Arguments) -> dict[str, str]:
    """Returns the reason to refuse --tokenizer-special-tokens, if there is one."""
    if args.special_tokens and args.tokenizer_type not in (TIKTOKEN, *_FROM_TRANSFORMERS):
        return {"--tokenizer-special-tokens": f"Tokens cannot be added to a {args.tokenizer_type}."}
    return {}


def tokenizer_file(args: Arguments) -> str | None:
    """Returns the path or the Hub name of the tokenizer, from the flag that its type reads."""
    has_vocab_file = (args.tokenizer_type or "GPT2BPETokenizer").startswith(("GPT2BPE", "BertWordPiece"))
    return args.vocab_file if has_vocab_file else args.tokenizer_model


def tokenizer_options(args: Arguments) -> Settings:
    """Returns the `data` settings that say how the tokenizer's files are to be read."""
    if args.tokenizer_type in _FROM_TRANSFORMERS:
        return {"data.added_tokens": args.special_tokens} if args.special_tokens else {}
    if args.tokenizer_type != TIKTOKEN:
        return {}
    return within(
        "data",
        token_pattern=f"megatron_{args.tiktoken_pattern or 'v2'}",
        tiktoken_size=args.vocab_size,
        tiktoken_reserved=args.tiktoken_num_special_tokens,
        tiktoken_special=args.special_tokens or args.tiktoken_special_tokens or [],
    )


def stored_tokenizer_settings(checkpoint: Path, args: Arguments) -> Settings:
    """Returns the `data` settings of the tokenizer that is stored with a checkpoint, or nothing if there is none.

    The tokenizer paths in the saved `args` are not used, since they are another machine's.
    """
    folder = checkpoint / TOKENIZER
    path = folder / _STORED_FILES.get(args.tokenizer_type, "")
    if has_tokenizer(folder) and path.exists():
        return {"data.tokenizer": path} | tokenizer_options(args)
    exported = checkpoint.parent / TOKENIZER
    return {"data.tokenizer": exported} if has_tokenizer(exported) else {}
