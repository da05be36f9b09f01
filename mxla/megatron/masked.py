"""What pretrain_bert.py and pretrain_t5.py make of Megatron's arguments."""

from mxla.errors import InputError
from mxla.formats.megatron.flags import Arguments, table
from mxla.formats.megatron.rules import Settings, require, within

_OF_BOTH = {"--mask-prob", "--short-seq-prob"}
_OF_T5 = {"--decoder-num-layers", "--decoder-seq-length", "--vocab-extra-ids"}
_OF_DISTANCES = {"--relative-attention-max-distance", "--relative-attention-num-buckets"}
_OF_PACKING = {"--reset-attention-mask", "--reset-position-ids", "--eod-mask-loss"}


def masked_refusals(args: Arguments, entry: str | None) -> dict[str, str]:
    flags = [flag for flag in sorted(_OF_T5) if args.given.get(flag, table()[flag].default) != table()[flag].default]
    flags += ["--position-embedding-type"] * (args.position_embedding_type == "relative")
    return {} if entry == "t5" else dict.fromkeys(flags, "It needs --entry t5.")


def idle_flags(args: Arguments, entry: str | None) -> set[str]:
    """Those that this script does not read."""
    read = {"bert": _OF_BOTH | {"--bert-no-binary-head"}, "t5": _OF_BOTH | _OF_T5}.get(entry or "", _OF_PACKING)
    read = read | (_OF_DISTANCES if args.position_embedding_type == "relative" else set())
    return ({flag.flag for flag in table().values() if flag.kind == "masked"} | _OF_PACKING) - read


def masked_settings(args: Arguments, entry: str) -> Settings:
    """They replace a decoder's."""
    settings = within("data", isolate_documents=True, reset_positions=None, mask_end_loss=False)
    settings |= within("data.masking", probability=args.mask_prob, short_probability=args.short_seq_prob)
    if entry == "bert":
        own = within("model.bert", token_types=2 * args.bert_binary_head, sentence_order=args.bert_binary_head)
        return settings | own | {"model.head_bias": True}
    require(args, "decoder_seq_length", because="--entry t5")
    if args.vocab_extra_ids < 1:
        raise InputError("--entry t5 needs sentinels for its masked spans: give --vocab-extra-ids 100.")
    layers = args.encoder_num_layers or args.num_layers
    settings |= within("model", layers=args.decoder_num_layers or layers)
    settings |= within("model.encoder", layers=layers, seq_len=args.seq_length or args.encoder_seq_length)
    if args.position_embedding_type == "relative":
        buckets, distance = args.relative_attention_num_buckets, args.relative_attention_max_distance
        settings |= within("model.encoder", buckets=buckets, max_distance=distance)
    return settings | {
        "model.head_bias": not args.untie_embeddings_and_output_weights,
        "train.seq_len": args.decoder_seq_length,
        "data.masking.sentinels": args.vocab_extra_ids,
    }
