"""Streamed text against decoding all tokens at once."""

import functools
import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from mxla.data.tokenizers.restoring import restore_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.inference.text import IncrementalDetokenizer, StopStringMatcher
from tests.data.files import byte_pairs

TEXT = st.text(" ab\né\u4f60\U0001f642", max_size=12)


@functools.cache
def tokenizer_of(kind):
    if kind == "bytes":
        return Tokenizer()
    inner = byte_pairs()
    if kind == "llama":  # It strips a text's first space, and spells what it lacks in bytes.
        pieces = ["</s>", "\u2581", "a", "b", "\u2581a", *(f"<0x{n:02X}>" for n in range(256))]
        model = tokenizers.models.BPE({x: n for n, x in enumerate(pieces)}, [("\u2581", "a")], byte_fallback=True)
        inner, parts = tokenizers.Tokenizer(model), tokenizers.decoders
        inner.add_special_tokens(["</s>"])
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        inner.decoder = parts.Sequence(
            [parts.Replace("\u2581", " "), parts.ByteFallback(), parts.Fuse(), parts.Strip(" ", 1)]
        )
    return restore_tokenizer({"kind": "tokenizers", "definition": json.loads(inner.to_str())})


@pytest.mark.parametrize("kind", ["bytes", "pairs", "llama"])
@given(text=TEXT, data=st.data())
def test_the_pieces_are_whole_characters_and_continue_the_prompt(kind, text, data):
    tokenizer = tokenizer_of(kind)
    ids = list(tokenizer.encode([text])[0])
    cut = data.draw(st.integers(0, len(ids)))
    detokenizer, whole = IncrementalDetokenizer(tokenizer, ids[:cut]), tokenizer.decode(ids)
    new = "".join(map(detokenizer.add, ids[cut:]))
    heads = (tokenizer.decode(ids[:n]) for n in range(cut, -1, -1))
    assert next(head for head in heads if "\ufffd" not in head) + new == whole and not detokenizer.flush()


@pytest.mark.parametrize("kind", ["bytes", "pairs"])
@pytest.mark.parametrize("prompt", ["a\ufffd", "a\ufffd\ufffd", "\ufffd"])
def test_a_prompts_own_replacement_characters_are_not_repeated(kind, prompt):
    tokenizer = tokenizer_of(kind)
    before, after = tokenizer.encode([prompt, "b\ufffdc"])
    assert (
        "".join(map(IncrementalDetokenizer(tokenizer, before).add, after)) == "b\ufffdc"
        and not IncrementalDetokenizer(tokenizer, before).flush()
    )


@pytest.mark.parametrize("kind", ["bytes", "pairs"])
@given(ids=st.lists(st.integers(0, 255), max_size=30))
def test_bytes_that_spell_nothing_read_as_they_do_all_at_once(kind, ids):
    detokenizer = IncrementalDetokenizer(tokenizer_of(kind))
    assert "".join(map(detokenizer.add, ids)) + detokenizer.flush() == tokenizer_of(kind).decode(ids)


def test_a_token_alone_keeps_its_space():
    assert [tokenizer_of("llama").token_text(token) for token in (4, 2, 0)] == [" a", "a", "</s>"]


@given(st.lists(st.text("abc", max_size=4), min_size=1), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_string_however_it_is_cut(parts, stops):
    matcher, text, shown = StopStringMatcher(stops), "".join(parts), ""
    for number, part in enumerate(parts, 1):
        shown += matcher.add(part, last=number == len(parts))
        if matcher.stopped:
            break
    heads = (text[:n] for n in range(len(text) + 1))
    ends = (head.removesuffix(x) for head in heads for x in sorted(stops, key=len, reverse=True) if head.endswith(x))
    assert shown == next(ends, text) and matcher.stopped == any(x in text for x in stops)


def test_a_run_of_tokens_without_text_is_not_decoded_again_and_again(monkeypatch):
    tokenizer = Tokenizer()
    lengths = []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, special: lengths.append(len(ids)) or decode(ids))
    detokenizer = IncrementalDetokenizer(tokenizer, b"a")
    assert "".join(map(detokenizer.add, [98, *[256, 999] * 100, 99])) == "bc"
    assert max(lengths) <= 3


def test_a_stop_string_counts_if_it_ends_where_stopping_is_allowed():
    matcher = StopStringMatcher(["4,", ",,"])
    texts = [matcher.add(text, last=False, may_stop=may_stop) for text, may_stop in (("4,,4", False), (",", True))]
    assert "".join(texts) == "4,," and matcher.stopped
