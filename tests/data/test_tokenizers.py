"""Each kind of tokenizer file gives its own library's ids."""

import base64
import io
import json

import pytest
import sentencepiece
import tiktoken
import tokenizers
import transformers

import mxla
from mxla import InputError
from mxla.config.run import DataConfig
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.data.tokenizers.restoring import restore_tokenizer
from tests.data.files import TEXTS, as_lines, byte_pairs, prepared, save, save_words, write
from tests.support import small

FILES = {"a.jsonl": as_lines(TEXTS)}


def load(name, **settings):
    return load_tokenizer(DataConfig(tokenizer=str(name), **settings))


def check(folder, name, encode, end, **settings):
    wanted = [[*encode(text), end] for text in TEXTS]
    assert prepared(folder, FILES, tokenizer=str(name), **settings) == wanted
    restored = restore_tokenizer(json.loads(json.dumps(load(name, **settings).description)))
    assert [[*ids, restored.end] for ids in restored.encode(TEXTS)] == wanted
    assert restored.decode(wanted[3]) == TEXTS[3]


def test_gpt2s_two_files_are_the_same_tokenizer_as_their_json(tmp_path):
    inner = byte_pairs()
    inner.save_model(str(tmp_path), "gpt2")
    check(tmp_path, tmp_path / "gpt2-vocab.json", lambda text: inner.encode(text).ids, 0)
    (tmp_path / "gpt2-merges.txt").write_bytes((tmp_path / "gpt2-merges.txt").read_bytes().replace(b"\n", b"\r\n"))
    assert load(tmp_path / "gpt2-vocab.json").fingerprint == load(save(inner, tmp_path / "json")).fingerprint


@pytest.mark.parametrize("cased", [False, True])
def test_a_wordpiece_vocabulary_gives_berts_ids(cased, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "t", "##wo", "cafe", "00", "##7", "na", "NA" * cased]
    (path,) = write(tmp_path, {"bert/vocab.txt": "\ufeff" + "\r\n".join(words)})
    vocabulary = {word: index for index, word in enumerate(filter(None, words))}
    bert = transformers.BertTokenizer(vocab=vocabulary, do_lower_case=not cased)
    check(tmp_path, path, lambda text: bert.encode(text, add_special_tokens=False), 3)


def test_a_sentencepiece_model_gives_its_librarys_ids(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, vocab_size=300, byte_fallback=True, model_type="bpe"
    )
    (path,) = write(tmp_path, {"tokenizer.model": model.getvalue()})
    check(tmp_path, path, sentencepiece.SentencePieceProcessor(path).encode, 2)


@pytest.mark.parametrize("pattern", [r"\d|\D+", r"\d+|\D+"])
def test_a_tiktoken_file_gives_its_librarys_ids(pattern, tmp_path):
    ranks = {token: n for n, token in enumerate([*(bytes([n]) for n in range(256)), b"00", b"on", b"one"])}
    lines = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (path,) = write(tmp_path, {"tokenizer.model": lines})
    encoding = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    check(tmp_path, path, encoding.encode, 259, token_pattern=pattern)


def test_ids_past_16_bits_survive_and_nothing_is_truncated_or_padded(tmp_path):
    name = save_words(tmp_path / "words", {"?": 0, "<stop>": 1, "a": 65535, "b": 65536})
    for source, end_token, end in ((name, None, 1), (f"{name}/tokenizer.json", "?", 0)):
        found = prepared(tmp_path, {"a.txt": "a b b a"}, tokenizer=source, end_token=end_token)
        assert found == [[65535, 65536, 65536, 65535, end]]


def test_an_added_token_past_16_bits_widens_the_file(tmp_path):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(65400)}, "0"))
    inner.add_special_tokens([f"<{n}>" for n in range(65400, 65537)])
    assert prepared(tmp_path, {"a.txt": "7"}, tokenizer=save(inner, tmp_path, eos_token="<65536>")) == [[7, 65536]]


@pytest.mark.parametrize(("start", "end"), [(True, True), (False, True), (True, False)])
def test_start_and_end_tokens_appear_at_most_once(start, end, tmp_path):
    inner = byte_pairs()
    word = inner.encode("one").ids
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A <|endoftext|>", special_tokens=[("<s>", 1), ("<|endoftext|>", 0)]
    )
    files = {"a.jsonl": as_lines(["one", "<s>one<|endoftext|>"])}
    found = prepared(tmp_path, files, tokenizer=save(inner, tmp_path), add_start=start, add_end=end)
    assert found == [[1] * start + word + [0] * end, [1, *word, 0]]


def test_a_run_keeps_its_tokenizer_and_refuses_another(tmp_path, corpus):
    name = save_words(tmp_path / "words", {"?": 0, "<stop>": 1, "times": 2, "is": 3})
    config = small({"model.vocab_size": None, "train.steps": 2})
    run = mxla.train(config, data=corpus, tokenizer=name, out=tmp_path / "run")
    prepared(tmp_path, {}, corpus, tokenizer=name)
    assert run.config.model.vocab_size == 4
    save_words(tmp_path / "words", {"?": 0, "<stop>": 1, "times": 3, "is": 2})
    assert set(run.generate("is", temperature=5).split()) <= {"?", "times", "is"}
    with pytest.raises(InputError, match="another tokenizer"):
        mxla.train(out=run.path, overrides={"train.steps": 3})
    with pytest.raises(InputError, match=r"tokens was prepared with the tokenizer .*words"):
        mxla.train(config, data=tmp_path / ".out/tokens", tokenizer=name, out=tmp_path / "other")
    (tmp_path / "words/tokenizer.json").unlink()
    assert run.evaluate() == run.metrics[-1]["eval_loss"]


def test_a_tokenizer_that_cannot_be_used_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read the tokenizer .*missing.json"):
        load(tmp_path / "missing.json")
    with pytest.raises(InputError, match=r"data\.end_token"):
        load(save_words(tmp_path, {"?": 0}, eos=None))
    with pytest.raises(InputError, match="is for tiktoken files"):
        load("bytes", token_pattern="gpt2")


@pytest.mark.parametrize("form", ["sentencepiece", "llama 2", "vocabulary", "json"])
def test_tokens_beside_the_tokenizers_file_and_spelt_out_ones_get_transformers_ids(form, tmp_path):
    if form in ("sentencepiece", "llama 2"):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS), model_writer=model, vocab_size=300, byte_fallback=True, model_type="bpe"
        )
        write(tmp_path, {"tokenizer.model": model.getvalue()})
        size, settings = 300, {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    else:
        inner = byte_pairs()
        inner.save_model(str(tmp_path)) if form == "vocabulary" else save(inner, tmp_path)
        size, settings = inner.get_vocab_size(), {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>"}
    if form == "llama 2":
        inner = transformers.LlamaTokenizer.from_pretrained(tmp_path).backend_tokenizer
        steps = [tokenizers.normalizers.Prepend("\u2581"), tokenizers.normalizers.Replace(" ", "\u2581")]
        inner.normalizer, inner.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None
        save(inner, tmp_path)
    if form == "vocabulary":
        write(tmp_path, {"added_tokens.json": json.dumps({"<go>": size})})
    else:
        settings["added_tokens_decoder"] = {size: {"content": "<go>", "special": True, "normalized": False}}
    write(tmp_path, {"tokenizer_config.json": json.dumps(settings)})
    for text in ("<s>one two<go>two", "one<go> two"):
        wanted = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
        assert load(tmp_path).encode_spans(text, [])[0] == wanted and size in wanted


def test_an_added_token_is_special_if_the_template_has_it_and_must_decode(tmp_path):
    name = save(byte_pairs(), tmp_path / "t", chat_template="{{ messages }}<stop>")
    assert {"<stop>", "<word>"} & load(name, added_tokens=["<stop>", "<word>"]).special.keys() == {"<stop>"}
    with pytest.raises(InputError, match="cannot spell"):
        load(name, added_tokens=["caf\u00e9s"])
