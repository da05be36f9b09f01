"""BERT's and T5's samples in the native order, their sentences and their special tokens."""

import base64
import io
import itertools
import json
import types

import numpy as np
import pytest
import sentencepiece
from hypothesis import given, strategies

from mxla.checkpoint.tokenizer import tokenizer_for
from mxla.data.readers.entries import Text
from mxla.data.store.conversion import prepare_files
from mxla.data.store.documents import DocumentEncoder, Reading
from mxla.data.store.indexed import open_indexed
from mxla.data.tokenizers.special_tokens import id_of
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.errors import InputError
from mxla.models.masking.orders import _twister
from mxla.models.t5.samples import sentinels
from mxla.models.table import model_family
from tests.data.files import TEXTS, byte_pairs, save, write
from tests.families.cases import asked, config_of, data_of, prose, write_lines
from tests.support import small

WHOLE = {"data": {"validation_fraction": 0, "masking.short_probability": 0}}


def test_the_twister_is_that_of_the_cpp_standard():
    assert next(itertools.islice(_twister(5489), 9999, None)) == 9981545732273789042


def test_prepare_makes_each_sentence_a_sequence(tmp_path):
    sentences = ["Dr. Watson paid $3.50 for it.", "  Did he?", "\n\nYes, 好。", "Twice! "]
    path = write_lines(tmp_path / "a.jsonl", [{"text": "".join(sentences)}, {"text": "One"}])
    prefix, _ = prepare_files([path], str(tmp_path / "a"), {"add_end": False}, None, split_sentences=True)
    indexed = open_indexed(prefix)
    assert [bytes(x.tolist()).decode() for x in np.split(indexed.tokens, indexed.lengths.cumsum()[:-1])] == [
        *sentences,
        "One",
    ]
    assert indexed.documents.tolist() == [0, 4, 5]


@given(strategies.text('aB .?!\n\r\t"é。\u2028', min_size=1).filter(str.strip))
def test_splitting_loses_nothing(text):
    found = DocumentEncoder(Tokenizer(), Reading(split_sentences=True))([("here", (1, 0, Text(text)))])
    assert found.tokens.tolist() == [*text.encode(), 256] and found.lengths.min() > 0


def unmasked(batch, row, tokenizer):
    """A sample's text, put together again."""
    if "token_types" in batch:
        ids = np.where(batch["loss_mask"][row], batch["labels"][row], batch["tokens"][row])
        parts = [ids[(batch["token_types"][row] == n) & ~batch["padding"][row]] for n in (0, 1)]
        return "".join(map(tokenizer.decode, parts[:: -1 if batch["swapped"][row] else 1]))
    answer, gaps = batch["labels"][row][batch["loss_mask"][row] > 0], sentinels(tokenizer)
    filling = {part[0]: part[1:] for part in np.split(answer, np.flatnonzero(np.isin(answer, gaps)))[1:]}
    source = batch["encoder_tokens"][row][~batch["encoder_padding"][row]]
    assert source[-1] == answer[-1] == tokenizer.end and list(filling) == gaps[: len(filling)]
    assert batch["tokens"][row][: len(answer)].tolist() == [id_of(tokenizer, "[BOS]"), *answer[:-1]]
    return tokenizer.decode([n for token in source for n in filling.get(token, [token])])


@pytest.mark.parametrize(("family", "room"), [("bert", 17), ("t5", 26)])
def test_each_epoch_has_all_the_text_under_other_masks(family, room, tmp_path):
    data, tokenizer = data_of(config_of(family, WHOLE, {"data.paths": (path := prose(tmp_path))}))
    texts = [json.loads(line)["text"] for line in (tmp_path / path).read_text().splitlines()]
    wanted = sorted(text[n : n + room] for text in texts for n in range(0, len(text), room))
    epochs = [data.batch(range(first, first + len(wanted))) for first in (0, len(wanted))]
    for batch in epochs:
        assert sorted(unmasked(batch, row, tokenizer) for row in range(len(wanted))) == wanted
    shown = [{data.row_as_text(batch, row)[0] for row in range(len(wanted))} for batch in epochs]
    assert len(shown[0] & shown[1]) < len(wanted) / 5


def test_berts_masks_have_their_shares():
    data, tokenizer = data_of(
        config_of("bert", {"data": {"paths": "mock", "masking.probability": 0.3}, "train.seq_len": 203})
    )
    batch = data.batch(range(300))
    live, tokens = batch["loss_mask"] > 0, batch["tokens"]
    assert live.sum() / (~batch["padding"]).sum() == pytest.approx(0.3, abs=0.02)
    assert np.mean(tokens[live] == id_of(tokenizer, "mask_token")) == pytest.approx(0.8, abs=0.02)
    assert np.mean(tokens[live] == batch["labels"][live]) == pytest.approx(0.1, abs=0.02)
    assert batch["swapped"].mean() == pytest.approx(0.5, abs=0.1) and not live[batch["padding"]].any()


def test_spans_that_the_decoder_has_no_room_for_stay_in_the_text(tmp_path):
    short = {"data": {"paths": prose(tmp_path), "masking": {"probability": 0.6, "sentinels": 2}}, "train.seq_len": 8}
    data, tokenizer = data_of(config_of("t5", WHOLE, short))
    whole = data_of(config_of("t5", WHOLE, {"data.paths": prose(tmp_path)}))
    assert [unmasked(data.batch([n]), 0, tokenizer) for n in range(50)] == [
        unmasked(whole[0].batch([n]), 0, whole[1]) for n in range(50)
    ]


def test_t5_reads_a_prompt_and_writes_its_completion(tmp_path, caplog):
    lines = [
        {"prompt": "two", "completion": "zwei"},
        {"prompt": "x" * 28, "completion": "y"},
        {"prompt": "x", "completion": "y" * 20},
    ]
    config = config_of("t5", {"data": {"paths": write_lines(tmp_path / "a.jsonl", lines), "validation_fraction": 0}})
    data, _ = data_of(config.override({"data.overlong": "drop"}))
    assert data.row_as_text(data.batch([5]), 0) == ["two<|endoftext|>\n--- decoder\n[BOS]⟦zwei<|endoftext|>⟧"]
    assert "1 examples do not fit in model.encoder.seq_len=28 and are left out; the longest needs 29" in caplog.text
    assert "1 examples do not fit in train.seq_len=20 and are left out; the longest needs 21" in caplog.text
    batch = data_of(config.override({"data.overlong": "truncate"}))[0].batch(range(3))
    assert sorted(data.row_as_text(batch, row)[0] for row in range(3))[1:] == [
        f"x<|endoftext|>\n--- decoder\n[BOS]⟦{'y' * 20}⟧",
        f"{'x' * 27}<|endoftext|>\n--- decoder\n[BOS]⟦y<|endoftext|>⟧",
    ]


def saved_tokenizer(kind, folder):
    if kind == "sentencepiece":
        sizes = {"vocab_size": 300, "byte_fallback": True, "model_type": "bpe"}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS), model_writer=(file := io.BytesIO()), **sizes
        )
        return write(folder, {"tokenizer.model": file.getvalue()})[0]
    if kind == "tiktoken":
        return write(
            folder, {"a.tiktoken": "".join(f"{base64.b64encode(bytes([n])).decode()} {n}\n" for n in range(256))}
        )[0]
    return kind if kind == "bytes" else save(byte_pairs(), folder / "json")


@pytest.mark.parametrize("kind", ["bytes", "json", "sentencepiece", "tiktoken"])
def test_any_tokenizer_gets_the_tokens_that_it_lacks_and_keeps_its_files(kind, tmp_path):
    name = saved_tokenizer(kind, tmp_path)
    prefix, _ = prepare_files([prose(tmp_path)], str(tmp_path / "a"), {"tokenizer": name}, None)
    data, tokenizer = data_of(config_of("t5", {"data": {"paths": prefix, "tokenizer": name}}))
    assert len(set(gaps := sentinels(tokenizer))) == 100 and max(gaps) == tokenizer.size - 1
    assert gaps[7] in tokenizer.encode(["a <extra_id_7> b"])[0]
    assert "<extra_id_0>" in data.row_as_text(data.batch(range(9)), 3)[0]


@pytest.mark.parametrize(
    ("family", "line", "settings", "message"),
    [
        ("bert", asked("a"), {}, "holds conversations, which BERT cannot learn from"),
        ("t5", asked("a"), {}, "a.jsonl, line 1: T5 takes a `prompt` and a `completion`"),
        ("bert", {"text": "One sentence."}, {"data.order": "megatron"}, "has no document of 2 or more sentences"),
        ("bert", {"text": "1 2"}, {"data.tokenizer": "numbers:9"}, r"needs the tokens \[CLS\], \[SEP\], \[MASK\]"),
        ("bert", {"text": "a"}, {"train.seq_len": 4}, "train.seq_len=4 leaves no room for text"),
        ("bert", {"text": "a"}, {"data.packing": False}, "data.packing has no effect without a decoder"),
        ("bert", {"text": "a"}, {"model.encoder.layers": 1}, "bert and encoder make different models"),
        ("t5", {"text": "a"}, {"model.moe.experts": 4}, "T5 cannot have moe"),
        ("t5", {"text": "a"}, {"parallel.context": 2}, "T5 has no context parallelism"),
        ("t5", {"text": "a"}, {"train.frozen": "projector"}, "name some of cross_attention, decoder, encoder"),
    ],
)
def test_what_a_masked_model_cannot_take_is_named(family, line, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        data_of(config_of(family, {"data.paths": write_lines(tmp_path / "a.jsonl", [line])}, settings))


@pytest.mark.parametrize("kind", ["bytes", "json", "sentencepiece", "tiktoken"])
@pytest.mark.parametrize("order", ["native", "megatron"])
def test_added_marks_keep_their_ids_in_every_later_run(kind, order, tmp_path):
    config = config_of("t5", {"data": {"tokenizer": saved_tokenizer(kind, tmp_path), "order": order}})
    first = tokenizer_for(config, None)
    config = config.override(model_family(config.model).special_token_settings(first))
    source = types.SimpleNamespace(config=config, tokenizer=json.loads(json.dumps(first.description)), path="run")
    assert tokenizer_for(config, source).description == tokenizer_for(config, None).description == first.description
    for change in [{"data.order": "megatron"}, {"data.order": "native"}, {"data.added_tokens": "<box>"}][
        : 2 + (kind == "json")
    ]:
        later = tokenizer_for(config.override(change), source, may_extend=True)
        assert later.special.items() >= first.special.items() and later.accepts(first.description["extends"][0])


def test_a_decoder_is_warned_of_sentences_without_an_end(tmp_path, caplog):
    prefix, _ = prepare_files([prose(tmp_path)], str(tmp_path / "a"), {"add_end": False}, None, split_sentences=True)
    data_of(small({"data.paths": prefix}))
    assert "will not learn where a text ends" in caplog.text
