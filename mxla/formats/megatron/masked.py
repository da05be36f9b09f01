"""Translates the flags of Megatron's scripts for masked language models, pretrain_bert.py and pretrain_t5.py.

`entry` is the value of `mxla megatron --entry`, which names the script that a command line was written for. `args` is
that command line, parsed, and `args.given` holds the flags that were typed. `table()` has a row for each flag that
Megatron has. `Settings` are mxla's, by dotted name.
"""

from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, table
from mxla.formats.megatron.rules import Settings, require, within

_MASKING_FLAGS = {"--mask-prob", "--short-seq-prob"}
_T5_FLAGS = {"--decoder-num-layers", "--decoder-seq-length", "--vocab-extra-ids"}
_RELATIVE_POSITION_FLAGS = {"--relative-attention-max-distance", "--relative-attention-num-buckets"}
_PACKING_FLAGS = {"--reset-attention-mask", "--reset-position-ids", "--eod-mask-loss"}


def t5_refusals(args: Arguments, entry: str | None) -> dict[str, str]:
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


def unread_flags(args: Arguments, entry: str | None) -> set[str]:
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


def bert_or_t5_settings(args: Arguments, entry: str | None) -> Settings:
    """Returns the settings for a BERT or a T5, which override those derived for a decoder. Other scripts add none.

    For a T5, `model.layers` and `train.seq_len` become the decoder's, and the encoder's go into `model.encoder`.
    Raises `InputError` if a T5 lacks --decoder-seq-length or --vocab-extra-ids.
    """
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
