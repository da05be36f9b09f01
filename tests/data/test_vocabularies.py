"""A tokenizer without a tokenizer.json gives transformers' ids, or is refused."""

import base64
import io
import json

import pytest
import sentencepiece
import tokenizers
import transformers

from mxla import InputError, Trainer
from mxla.checkpoint.store import latest_checkpoint
from mxla.checkpoint.tokenizer import tokenizer_for
from mxla.config.run import DataConfig
from mxla.data.sampling.splits import open_splits
from mxla.data.store.conversion import prepare_files
from mxla.data.tokenizers.export import tokenizer_files
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.models.table import model_family, sample_builder
from mxla.models.tokenization import resolve_with_tokenizer, with_special_tokens
from tests.data.files import TEXTS, as_lines, write
from tests.support import small

PLAIN = [*TEXTS, "I'LL go_on(x).\n 1234567 cafe\u0301 \ufb01n Two \u4f60\u597d q\u0301", " one  two "]
SPELT = ["<s>one</s> two <mask> two<go>one", "[CLS] one<|endoftext|>two <extra_id_3>"]


def load(name, **settings):
    return load_tokenizer(DataConfig(tokenizer=str(name), **settings))


def save_pairs(folder):
    """Trained without any splitting, so that each rule gives other ids."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    special = ["<|endoftext|>", "<s>", "</s>", "<unk>", "<pad>", "<mask>", "<|padding|>"]
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator(PLAIN, trainer)
    inner.model.save(str(folder))
    return inner.get_vocab_size()


def save_words(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<?>", "one", "two", "Two", "cafe", "caf\u00e9", "\u4f60"]
    write(folder, {"vocab.txt": "\n".join([*words, "##\u597d"])})
    return len(words) + 1


def save_pieces(folder, name="tokenizer.model", **options):
    options = {"vocab_size": 330, "byte_fallback": True, "model_type": "bpe", "minloglevel": 2} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PLAIN * 3), model_writer=(model := io.BytesIO()), hard_vocab_limit=False, **options
    )
    write(folder, {name: model.getvalue()})
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).get_piece_size()


def save_llamas(folder):
    return save_pieces(folder, normalization_rule_name="identity", remove_extra_whitespaces=False)


def save_gemmas(folder):
    marks = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3, "user_defined_symbols": ["<mask>", "\n\n"]}
    return save_pieces(folder, normalization_rule_name="identity", add_dummy_prefix=False, **marks)


def save_t5s(folder):
    marks = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    return save_pieces(folder, "spiece.model", model_type="unigram", byte_fallback=False, **marks) + 100


def configure(folder, name, kind, settings):
    if name or settings:
        named = {"tokenizer_class": name} if name else {}
        write(folder, {"tokenizer_config.json": json.dumps(named | settings)})
    if kind:
        write(folder, {"config.json": json.dumps({"model_type": kind})})


@pytest.mark.parametrize(
    ("save", "name", "kind", "settings"),
    [
        (save_pairs, "Qwen2Tokenizer", None, {"additional_special_tokens": ["<mask>"]}),
        (save_pairs, None, "qwen3", {}),
        (save_pairs, "GPT2Tokenizer", "qwen2", {}),
        (save_pairs, "GPT2TokenizerFast", "llama", {"add_prefix_space": True}),
        (save_pairs, None, "opt", {"add_bos_token": True, "bos_token": "</s>"}),
        (save_pairs, None, "mamba2", {}),
        (save_pairs, "RobertaTokenizer", None, {}),
        (save_words, "BertTokenizer", None, {}),
        (save_words, None, "bert", {"do_lower_case": False, "strip_accents": True, "unk_token": "<?>"}),
        (save_words, "BertTokenizer", None, {"strip_accents": False, "tokenize_chinese_chars": False}),
        (save_llamas, "LlamaTokenizer", "llama", {"add_bos_token": True}),
        (save_pieces, "LlamaTokenizer", None, {"legacy": True}),
        (save_llamas, "LlamaTokenizerFast", None, {"add_prefix_space": False}),
        (save_gemmas, "GemmaTokenizer", None, {"add_bos_token": True}),
        (save_t5s, None, "t5", {}),
        (save_llamas, "LlamaTokenizer", "mistral", {"add_bos_token": True}),
        (save_llamas, None, "llama", {}),
    ],
)
def test_a_folder_without_a_tokenizer_json_gives_transformers_ids(save, name, kind, settings, tmp_path):
    added = {save(tmp_path): {"content": "<go>", "special": True, "normalized": False, "lstrip": True}}
    configure(tmp_path, name, kind, settings | {"added_tokens_decoder": added})
    ours, theirs = load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode(PLAIN) == theirs(PLAIN, add_special_tokens=False).input_ids
    if ours.description["kind"] != "sentencepiece":  # That one has special tokens only in conversations.
        assert ours.encode(SPELT) == theirs(SPELT, add_special_tokens=False).input_ids
    assert ours.size == len(theirs)
    if save is not save_words:
        start = theirs("").input_ids[:1] if theirs("").input_ids[:1] == theirs("one").input_ids[:1] else []
        assert (list(ours.start), ours.end) == (start, theirs.eos_token_id)


@pytest.mark.parametrize(
    ("save", "name", "kind", "message"),
    [
        (save_pairs, "CLIPTokenizer", None, "how its class, CLIP, splits text"),
        (save_pairs, None, "xlm", "how its class, that of xlm, splits text"),
        (save_pairs, None, None, "which GPT-2's way of splitting text never makes"),
        (save_words, "BertJapaneseTokenizer", None, "BertJapanese"),
        (save_pieces, "XLMRobertaTokenizer", None, "XLMRoberta"),
    ],
)
def test_an_unknown_rule_is_refused_unless_a_stored_run_has_used_the_files(save, name, kind, message, tmp_path):
    save(tmp_path)
    configure(tmp_path, name, kind, {})
    with pytest.raises(InputError, match=message):
        load(tmp_path)
    assert load(tmp_path, reader_version=1).encode(["one"])[0]


def test_a_stored_run_keeps_gpt2s_rule_for_qwens_vocabulary(tmp_path):
    save_pairs(tmp_path)
    configure(tmp_path, "Qwen2Tokenizer", None, {})
    wanted = transformers.GPT2Tokenizer.from_pretrained(tmp_path)(PLAIN).input_ids
    assert load(tmp_path, reader_version=1).encode(PLAIN) == wanted != load(tmp_path).encode(PLAIN)
    config = small({"data.tokenizer": tmp_path, "model.vocab_size": None})
    Trainer(config.override({"data.reader_version": 1}), batches=[], out=tmp_path / "run").save()
    assert tokenizer_for(config, latest_checkpoint(tmp_path / "run")).encode(PLAIN) == wanted


def test_a_named_sentencepiece_file_keeps_its_own_rule_and_its_token_files_suit_the_folder(tmp_path):
    save_llamas(tmp_path)
    configure(tmp_path, "LlamaTokenizer", None, {})
    file = str(tmp_path / "tokenizer.model")
    assert load(file).encode(PLAIN) == sentencepiece.SentencePieceProcessor(file).encode(PLAIN)
    prefix, _ = prepare_files(write(tmp_path, {"a.jsonl": as_lines(PLAIN)}), f"{tmp_path}/a", {"tokenizer": file}, None)
    assert open_splits(sample_builder(small({"data.paths": prefix, "model.vocab_size": 400})), load(tmp_path))[0]


def test_an_unknown_tiktoken_file_needs_its_pattern_and_takes_the_tokens_beside_it(tmp_path):
    tokens = [*(bytes([n]) for n in range(256)), b"00"]
    write(tmp_path, {"a.tiktoken": "".join(f"{base64.b64encode(x).decode()} {n}\n" for n, x in enumerate(tokens))})
    with pytest.raises(InputError, match=r"does not say how text is split.*--token-pattern"):
        load(tmp_path)
    assert load(tmp_path, reader_version=1).encode(["00"]) == [[256]]
    added = {257: {"content": "<go>"}, 260: {"content": "<stop>"}}
    configure(tmp_path, None, None, {"eos_token": "<stop>", "added_tokens_decoder": added})
    ours = load(tmp_path, token_pattern="qwen")
    assert (ours.encode(["<go>00"]), ours.end, ours.size) == ([[257, 48, 48]], 260, 261)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_an_exported_sentencepiece_model_is_not_split_by_another_models_rule(family, tmp_path):
    save_pieces(tmp_path, model_type="unigram")
    config = small({"model.encoder.layers": 1} if family == "t5" else {})
    ours = with_special_tokens(load(tmp_path / "tokenizer.model"), config)
    files = tokenizer_files(ours, add_start=True)
    texts = [text.lstrip() for text in PLAIN]  # transformers loses the first space mark of a text that it trims.
    if family == "t5":
        config = resolve_with_tokenizer(config, ours, if_larger="keep")
        files |= model_family(config.model).changed_tokenizer_files(files, ours, config)
        texts.append("<extra_id_3>")
    write(tmp_path / "out", {name: json.dumps(x) if isinstance(x, dict) else x for name, x in files.items()})
    configure(tmp_path / "out", None, family, {})
    wanted = ours.encode(texts)
    found = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(texts).input_ids
    assert found == [[*ids, ours.end] if family == "t5" else ids for ids in wanted]
    assert load(tmp_path / "out").encode(texts) == wanted
