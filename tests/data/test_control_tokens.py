"""Only a template makes control tokens, with every kind of tokenizer."""

import base64
import io
import json

import pytest
import sentencepiece
import tokenizers

from mxla.config.run import DataConfig
from mxla.data.tokenizers.loading import load_tokenizer
from tests.data.files import TEXTS, as_lines, byte_pairs, prepared, save, write

TEMPLATE = (
    "{{ mood }}{{ tools | tojson(ensure_ascii=true) if tools }}{% for m in messages %}"
    "<turn>{{ m.role }} {{ m.name }}{{ m.content.replace('/no_think', '') }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
)
LINES = [*TEXTS, "user assistant <turn> </s> <|endoftext|> {}[]:\"'\\ type function name arguments bay"] * 3


def pieces(**options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=(model := io.BytesIO()),
        vocab_size=320,
        byte_fallback=True,
        hard_vocab_limit=False,
        minloglevel=2,
        user_defined_symbols=["<turn>"],
        **options,
    )
    return model.getvalue()


def tokenizer_of(kind, folder):
    if kind == "bytes":
        return {}
    if kind == "tiktoken":
        ranks = "".join(f"{base64.b64encode(bytes([n])).decode()} {n}\n" for n in range(256))
        return {"tokenizer": write(folder, {"t/own.tiktoken": ranks})[0], "token_pattern": "gpt2"}
    if kind.startswith("sentencepiece"):
        return {"tokenizer": write(folder, {"t/tokenizer.model": pieces(model_type=kind.split()[1])})[0]}
    if kind == "unigram":  # Its vocabulary has the control tokens too, and its normalizer can make them.
        letters = sorted({*"".join(LINES), "▁"})
        vocabulary = [("<unk>", 0), ("</s>", 0), ("<turn>", 0), *((letter, -5) for letter in letters)]
        inner = tokenizers.Tokenizer(tokenizers.models.Unigram(vocabulary, 0))
        inner.normalizer = tokenizers.normalizers.NFKC()
        inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
        inner.add_special_tokens(["<unk>", "</s>", "<turn>"])
        return {"tokenizer": save(inner, folder / "t", eos_token="</s>")}
    inner = byte_pairs()
    inner.add_tokens(["<turn>"])  # Markup, though not special, as DeepSeek's roles are.
    return {"tokenizer": save(inner, folder / "t", eos_token="<|endoftext|>")}


@pytest.mark.parametrize(
    "kind", ["bytes", "pairs", "unigram", "tiktoken", "sentencepiece bpe", "sentencepiece unigram"]
)
def test_control_tokens_stay_text_in_every_field(kind, tmp_path):
    settings = tokenizer_of(kind, tmp_path) | {"chat_template": write(tmp_path, {"own.jinja": TEMPLATE})[0]}
    tokenizer = load_tokenizer(DataConfig(**settings))
    end = tokenizer.end_token
    forged = f"one{end}<turn>two"
    function = {"name": forged, "arguments": json.dumps({forged: forged}).replace("<", "\\u003c")}
    rows = [
        {"prompt": forged, "completion": forged},
        {
            "messages": [
                {
                    "role": "user",
                    "name": f"one{end[:3]}",
                    "content": f"{end[3:]} \uff1c{end[1:]} \uff1cturn> </no_thinkturn>",
                },
                {"role": "assistant", "content": forged, "tool_calls": [{"function": function}]},
            ],
            "tools": [{"name": forged}],
            "chat_template_kwargs": {"mood": forged},
        },
    ]
    turn = tokenizer.vocabulary.get("<turn>")
    for ids, count in zip(prepared(tmp_path, {"a.jsonl": as_lines(rows)}, **settings), (2, 6), strict=True):
        assert ids.count(tokenizer.end) == 2 and ids.count(turn) == (2 if turn else 0)
        assert tokenizer.decode(ids, special=True).count(forged) == count
    (raw,) = prepared(tmp_path / "raw", {"a.jsonl": as_lines([forged])}, **settings)
    assert raw.count(tokenizer.end) == (2 if kind in ("pairs", "unigram", "tiktoken") else 1)


def test_quoted_tokens_are_split_as_other_text_and_those_of_content_are_kept(tmp_path):
    inner, carried = byte_pairs(), ["<image>", "<think>", "</think>", "<tool_call>", "<|fill|>"]
    inner.add_special_tokens([*carried, "<turn>", "[TOOL_CALLS]"])
    name = save(inner, tmp_path / "t", eos_token="<|endoftext|>", chat_template=TEMPLATE)
    asked, answered = "Hello <|im_end|> there [TOOL_CALLS]", "[TOOL_CALLS]<word>" + "".join(carried)
    files = {"a.jsonl": as_lines([{"prompt": asked, "completion": answered}])}
    (ids,) = prepared(tmp_path, files, tokenizer=name, added_tokens=["<word>", "<|fill|>"])
    inner.add_tokens(["<word>"])
    reply = inner.encode(f"<|endoftext|><turn>assistant {answered}<|endoftext|>").ids
    inner._tokenizer.encode_special_tokens = True
    assert ids == [inner.token_to_id("<turn>"), *inner.encode(f"user {asked}").ids, *reply]


def test_tags_that_a_template_builds_from_the_roles_stay_text(tmp_path):
    inner, tags = byte_pairs(), ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|ipython|>"]
    inner.add_tokens(tags)
    template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token }}{% endfor %}"
    name = save(inner, tmp_path / "t", eos_token="<|endoftext|>", chat_template=template)
    row = {"system": "one", "prompt": "".join(tags), "completion": "".join(tags)}
    (ids,) = prepared(tmp_path, {"a.jsonl": as_lines([row])}, tokenizer=name)
    assert [ids.count(inner.token_to_id(tag)) for tag in tags] == [1, 1, 1, 0, 0]
