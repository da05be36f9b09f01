"""Conversations get transformers' tokens, and the loss on replies alone."""

import re

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from mxla import InputError
from mxla.data.sampling.datasets import Datasets
from mxla.data.sampling.rows import best_fit
from mxla.data.sampling.show import marked_documents
from mxla.data.store.conversion import prepare_files
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.models.table import sample_builder
from tests.data.files import as_lines, byte_pairs, prepared, save, write
from tests.support import small

TURNS = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hello there"), ("user", "é?"), ("assistant", "é ✓")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
CHATML = """{% for m in messages %}
<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
# Each template, with the tokens that it trains.
TEMPLATES = {
    "chatml": (CHATML, ["Hello there<|im_end|>", "é ✓<|im_end|>"]),
    "no role for replies": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}"
        "{{ eos_token }}{% endgeneration %}{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
        ["Hello there<|endoftext|>", "é ✓<|endoftext|>"],
    ),
    "rewrites earlier turns": (
        CHATML.replace(
            "{{ m.content }}", "{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"
        ),
        ["Hello there<|im_end|>", "<think></think>é ✓<|im_end|>"],
    ),
}


def tokenizer_with(template, folder):
    return save(byte_pairs(), folder / "chat", eos_token="<|endoftext|>", bos_token="<s>", chat_template=template)


def datasets(folder, records, length=200, **data):
    data = {"paths": write(folder, {"a.jsonl": as_lines(records)}), "validation_fraction": 0} | data
    config = small({"data": data, "train.seq_len": length, "model.vocab_size": 400})
    return Datasets(sample_builder(config), tokenizer := load_tokenizer(config.data), 1), tokenizer


def shown(folder, record, **data):
    found, tokenizer = datasets(folder, [record], **data)
    (text,) = marked_documents(found.batch([0]), 0, tokenizer)
    return text


@pytest.mark.parametrize("kind", TEMPLATES)
def test_the_tokens_are_transformers_and_only_replies_with_their_ends_are_trained(kind, tmp_path):
    template, replies = TEMPLATES[kind]
    name = tokenizer_with(template, tmp_path)
    wanted = transformers.PreTrainedTokenizerFast.from_pretrained(name).apply_chat_template(MESSAGES)["input_ids"]
    data, tokenizer = datasets(tmp_path, [{"messages": MESSAGES}], tokenizer=name)
    batch = data.batch([0])
    assert [batch["tokens"][0, 0], *batch["labels"][0, : len(wanted) - 1]] == wanted
    assert tokenizer.decode(batch["labels"][batch["loss_mask"] > 0], special=True) == "".join(replies)
    assert re.findall("⟦(.*?)⟧", marked_documents(batch, 0, tokenizer)[0]) == replies


def test_every_spelling_of_an_example_gives_the_same_tokens(tmp_path):
    records = [
        {"messages": MESSAGES[1:3]},
        {"conversations": [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hello there"}]},
        {"prompt": "Hello", "completion": "Hello there"},
        {"prompt": MESSAGES[1:2], "completion": MESSAGES[2:3]},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in MESSAGES[1:3]]},
    ]
    name = tokenizer_with(CHATML, tmp_path)
    assert {shown(tmp_path, record, tokenizer=name) for record in records} == {
        "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n⟦Hello there<|im_end|>⟧\n"
    }


def test_a_system_key_is_the_system_message(tmp_path):
    records = [{"messages": MESSAGES[1:3]}, {"prompt": "Hello", "completion": "Hello there"}]
    assert {shown(tmp_path, record | {"system": "Be brief."}) for record in records} == {
        shown(tmp_path, {"messages": MESSAGES[:3]})
    }


def test_a_chat_that_is_already_rendered_stays_one_document(tmp_path):
    name = save(byte_pairs(), tmp_path / "chat", eos_token="<|im_end|>")
    data, _ = datasets(tmp_path, ["~<|im_end|>~~<|im_end|>"] * 2, 9, tokenizer=name)
    assert data.batch([0])["positions"].tolist() == [[0, 1, 2, 3, 4, 0, 1, 2, 3]]


def test_token_files_of_both_kinds_need_a_source_each_and_get_their_share_of_the_rows(tmp_path, caplog):
    chats = [{"prompt": "a", "completion": "b" * size} for size in (5, 500)]
    paths = write(tmp_path, {"text.jsonl": as_lines(["a" * 90]), "chat.jsonl": as_lines(chats)})
    with caplog.at_level("INFO"):
        datasets(tmp_path, [], 30, paths=paths, overlong="drop")[0].report()
    assert "text.jsonl: 75% of the run" in caplog.text
    for n, path in enumerate(paths):
        prepare_files([path], f"{tmp_path}/both/{n}", {}, None)
    with pytest.raises(InputError, match="both conversations"):
        datasets(tmp_path, [], paths=tmp_path / "both")


def test_without_a_template_a_completion_follows_its_prompt_and_a_chat_needs_one(tmp_path):
    name, chat = tokenizer_with(None, tmp_path), {"messages": MESSAGES[1:3]}
    assert shown(tmp_path, {"prompt": "1+1=", "completion": "2"}, tokenizer=name) == "1+1=⟦2<|endoftext|>⟧"
    with pytest.raises(InputError, match="has no chat template"):
        shown(tmp_path, chat, tokenizer=name)
    plain = "user:\nHello<|endoftext|>assistant:\n⟦Hello there<|endoftext|>⟧"
    assert shown(tmp_path, chat, tokenizer=name, chat_template="plain") == shown(tmp_path, chat) == plain
    (file,) = write(tmp_path, {"mine.jinja": "{% for m in messages %}>{{ m.content }}{% endfor %}"})
    assert shown(tmp_path, chat, chat_template=file) == ">Hello>⟦Hello there<|endoftext|>⟧"


def test_a_users_text_is_never_run_and_a_template_cannot_leave_its_sandbox(tmp_path):
    assert "⟦{{ 1 + 1 }}\\x1b[2J" in shown(tmp_path, {"prompt": "a", "completion": "{{ 1 + 1 }}\x1b[2J"})
    with pytest.raises(InputError, match=r"chat template cannot be used.*unsafe"):
        shown(tmp_path, {"messages": MESSAGES}, tokenizer=tokenizer_with("{{ messages.__class__.mro() }}", tmp_path))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": MESSAGES[:2]}, "line 2: there is no `assistant` message"),
        ({"messages": [{"role": "user"}]}, "line 2: a message needs a role and a text"),
        ({"messages": ["Hello"]}, "line 2: a conversation is a list of messages"),
        ({"messages": [MESSAGES[1], {"role": "assistant", "tool_calls": [{}]}]}, "a tool call needs a name"),
        (
            {"messages": [MESSAGES[1], {"role": "assistant", "tool_calls": [{"name": "a"}]}]},
            "leaves out the tool_calls",
        ),
        ({"conversations": [{"from": "narrator", "value": "Hi"}]}, "the speaker 'narrator'"),
        ({"system": "Be long.", "messages": MESSAGES}, "another system message"),
        ({"text": "Hello"}, "line 1 is a conversation, but .*line 2 is plain text"),
    ],
)
def test_a_bad_example_is_named(record, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, {"a.jsonl": as_lines([{"messages": MESSAGES}, record])})


@pytest.mark.parametrize("packing", [True, False])
def test_examples_are_never_split_and_long_ones_are_reported(packing, tmp_path, caplog):
    records = [{"prompt": f"{n}", "completion": "x" * n} for n in [*range(1, 30), 90]]
    data, tokenizer = datasets(tmp_path, records, length=80, packing=packing, overlong="drop")
    batch = data.batch(range(rows := data._per_epoch[0]))
    found = [text for row in range(rows) for text in marked_documents(batch, row, tokenizer)]
    end = "<|endoftext|>"
    assert sorted(found) == sorted(f"user:\n{n}{end}assistant:\n⟦{'x' * n}{end}⟧" for n in range(1, 30))
    assert rows == 29 or (packing and rows <= 14)
    opens = np.diff(batch["documents"], prepend=-1) > 0
    assert not batch["positions"][opens].any() and (batch["tokens"][opens] == ord("u")).sum() == 29
    data.report()
    assert "1 examples do not fit in train.seq_len=80" in caplog.text


@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_packed_rows_fit_and_no_two_could_be_one(sizes):
    filled = np.sort(np.bincount(best_fit(np.array(sizes), 20), sizes))
    assert filled.min() > 0 and filled.max() <= 20 and (len(filled) == 1 or filled[:2].sum() > 20)
