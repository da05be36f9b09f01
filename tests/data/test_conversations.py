"""All that a row holds reaches the tokens, in any spelling, or the command names what is lost."""

import copy
import csv
import io
import itertools
import json
import random

import jinja2
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers

from mxla import InputError
from mxla.config.run import DataConfig
from mxla.data.store.conversion import prepare_files
from mxla.data.store.indexed import open_indexed
from mxla.data.tokenizers.export import tokenizer_files
from mxla.data.tokenizers.loading import load_tokenizer
from tests.data.files import as_lines, byte_pairs, prepared, save, write

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\nBODY<|im_end|>\n{% endfor %}"
ASKING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
SIMPLE = TURNS.replace("BODY", "{{ m.content }}") + ASKING
TOOLS = "{% for tool in tools or [] %}<tool>{{ tool | tojson }}</tool>{% endfor %}"
CALL = "<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>"
CALLS = "{% for c in m.tool_calls or [] %}" + CALL + "{% endfor %}"
THOUGHT = "{% if loop.last and m.thinking %}<plan>{{ m.thinking }}</plan>{% endif %}"
WHOLE = TOOLS + TURNS.replace("BODY", THOUGHT + "{{ m.content }}" + CALLS) + ASKING
CUTTING = TURNS.replace("BODY", "{{ m.content.split('</think>')[-1] }}") + ASKING.replace("\n", "\n<think>\n")
STRICT = (
    "{% set seen = namespace(role='assistant') %}{% for m in messages %}"
    "{% if m.tool_calls %}[CALL]{{ m.tool_calls[0].function | tojson }} {{ m.tool_calls[0].id }}<|im_end|>"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }} {{ m.tool_call_id }}[/RESULT]"
    "{% elif m.role == seen.role %}{{ raise_exception('the roles must take turns') }}"
    "{% else %}{% set seen.role = m.role %}"
    "{{ '[ASK]' + m.content + '[/ASK]' if m.role == 'user' else m.content + '<|im_end|>' }}{% endif %}{% endfor %}"
)


def user(text="Tide?"):
    return {"role": "user", "content": text}


def reply(text="Rising.", **fields):
    return {"role": "assistant", "content": text, **fields}


def call(name="tide", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name="tide", **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


def tokenizer_with(template, folder, start=False):
    inner = byte_pairs()
    if start:
        inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return save(inner, folder / "chat", eos_token="<|endoftext|>", chat_template=template)


def runs_of(folder, files, **settings):
    """The texts of the token file's sequences, and the trained ones among them."""
    prefix = prepare_files(write(folder, files), str(folder / f"out{len(list(folder.glob('out*')))}"), settings, None)
    file, tokenizer = open_indexed(prefix[0]), load_tokenizer(DataConfig(**settings))
    index = prefix[0].with_suffix(".idx").read_bytes()
    count = int.from_bytes(index[18:26], "little")
    edges = itertools.pairwise(file.offsets(np.arange(count + 1)))
    texts = [tokenizer.decode(file.tokens[a:b], special=True) for a, b in edges]
    return "".join(texts), [text for text, mode in zip(texts, index[-count:], strict=True) if mode == 1]


def read(folder, template, row, **settings):
    return runs_of(folder, {"a.jsonl": as_lines([row])}, tokenizer=tokenizer_with(template, folder), **settings)


ROWS = [
    {
        "tools": [tool(bay={"type": "string"})],
        "messages": [
            {"role": "system", "content": "Be brief."},
            user(),
            reply("", tool_calls=[call(bay="Órrin", day=3)]),
            {"role": "tool", "content": '{"at": "06:10"}'},
            reply(thinking="It is early."),
        ],
    },
    {
        "tools": [tool("wind", height={"type": "integer", "description": "Metres."})],
        "messages": [user(), reply("No.", weight=0), user("Wind?"), reply("", tool_calls=[call("wind", height=10)])],
    },
]


def respelt(row, spelling):
    row = copy.deepcopy(row)
    for message in row["messages"]:
        calls, thought = message.get("tool_calls", []), message.pop("thinking", None)
        if spelling == "openai":
            message |= {"reasoning_content": thought, "content": message["content"] or None}
            message["role"] = message["role"].replace("system", "developer")
            for each in calls:
                each["function"]["arguments"] = json.dumps(each["function"]["arguments"], separators=",:")
        elif spelling == "flat":
            message["content"] = f"<think>{thought}</think>{message['content']}" if thought else message["content"]
            message["tool_calls"] = [each["function"] for each in calls]
            if message["role"] == "tool":
                message["content"] = json.loads(message["content"])
        else:
            speakers = {"user": "human", "assistant": "gpt", "tool": "observation", "system": "system"}
            message |= {"from": speakers[message.pop("role")], "value": message.pop("content"), "reasoning": thought}
            if message.pop("tool_calls", None):
                message |= {"from": "function_call", "value": json.dumps(calls[0]["function"])}
    if spelling == "sharegpt":
        return {"conversations": row["messages"], "tools": json.dumps([each["function"] for each in row["tools"]])}
    return row


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


def as_csv(rows):
    writer = csv.writer(content := io.StringIO())
    writer.writerows([list(rows[0]), *([json.dumps(cell) for cell in row.values()] for row in rows)])
    return content.getvalue()


def test_a_row_gives_transformers_tokens_in_every_format_and_spelling(tmp_path):
    name = tokenizer_with(WHOLE, tmp_path)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    wanted = "".join(theirs.apply_chat_template(row["messages"], row["tools"], tokenize=False) for row in ROWS)
    trained = ['<call>tide {"bay": "Órrin", "day": 3}</call>', "<plan>It is early.</plan>Rising."]
    trained = [f"{text}<|im_end|>" for text in [*trained, '<call>wind {"height": 10}</call>']]
    files = {"a.jsonl": as_lines(ROWS), "a.parquet": as_parquet(ROWS), "a.csv": as_csv(ROWS)}
    files |= {f"{x}.jsonl": as_lines([respelt(row, x) for row in ROWS]) for x in ("openai", "flat", "sharegpt")}
    files |= {f"{x}.parquet": as_parquet([respelt(row, x) for row in ROWS]) for x in ("openai", "sharegpt")}
    for file, content in files.items():
        assert runs_of(tmp_path, {file: content}, tokenizer=name) == (wanted, trained), file


def test_lists_in_cells_are_messages_and_a_table_s_images_are_not_lost(tmp_path):
    pair = {"prompt": [user()], "completion": [reply()]}
    assert runs_of(tmp_path, {"a.csv": as_csv([pair])}) == runs_of(tmp_path, {"a.jsonl": as_lines([pair])})
    with pytest.raises(InputError, match="names images, which would be lost"):
        runs_of(tmp_path, {"a.parquet": as_parquet([pair | {"image": "a.png"}])})


@pytest.mark.parametrize("printing", ["' ' + c.function.arguments", "' ' ~ c.function.arguments"])
@pytest.mark.parametrize("arguments", [{"bay": None}, '{"bay":null}'])
def test_a_template_that_wants_arguments_as_text_gets_json(printing, arguments, tmp_path):
    body = "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name + " + printing + " }}{% endfor %}"
    calls = [{"function": {"name": "tide", "arguments": arguments}}]
    found = read(tmp_path, TURNS.replace("BODY", body), {"messages": [user(), reply(None, tool_calls=calls)]})
    assert found[1] == ['tide {"bay": null}<|im_end|>']


def test_calls_pass_a_template_whose_roles_must_take_turns(tmp_path):
    result = {"role": "tool", "content": "06:10", "tool_call_id": "c1"}
    messages = [user(), reply("", tool_calls=[call() | {"id": "c1"}]), result, reply()]
    wanted = ['[CALL]{"name": "tide", "arguments": {}} c1<|im_end|>', "Rising.<|im_end|>"]
    assert read(tmp_path, STRICT, {"messages": messages})[1] == wanted


@pytest.mark.parametrize("last", [reply("<think>Moon.</think>Rising."), reply(reasoning_content="Moon.")])
def test_the_last_reasoning_follows_the_served_prompt_where_a_template_would_cut_it(last, tmp_path):
    messages = [user(), reply("<think>Sun.</think>Low."), user(), last]
    text, trained = read(tmp_path, CUTTING, {"messages": messages})
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "chat")
    served = theirs.apply_chat_template(messages[:-1], add_generation_prompt=True, tokenize=False)
    assert text == served + trained[1] + "\n" and trained[0] == "Low.<|im_end|>"
    assert trained[1].replace("\n", "") == "Moon.</think>Rising.<|im_end|>"


SYSTEM, QUICK = {"role": "system", "content": "Be brief."}, {"chat_template_kwargs": {"quick": True}}
NO_SYSTEM = SIMPLE.replace("in messages", "in messages if m.role != 'system'")
CALLING = reply("", tool_calls=[call(day=3)])
PAIR = {"prompt": "Tide?", "completion": "Rising."}
SPLITTING = TURNS.replace("BODY", "{{ m.content.split('</think>')[-1] }}") + ASKING


@pytest.mark.parametrize(
    ("template", "row", "lost"),
    [
        (NO_SYSTEM, {"messages": [SYSTEM, user(), reply()]}, "message 1, of the role `system`"),
        (NO_SYSTEM, {"system": "Be brief.", "prompt": "a", "completion": "b"}, "of the role `system`"),
        (NO_SYSTEM.replace("'system'", "'tool'"), {"messages": [{"role": "tool", "content": "a"}, reply()]}, "`tool`"),
        (SIMPLE.replace("m.content", "m.content[:40]"), {"messages": [user("a" * 50), reply()]}, "`user`"),
        (SIMPLE, {"messages": [user(), reply()], "tools": [tool()]}, "leaves out the tools"),
        (SIMPLE, {"messages": [user(), reply()], "functions": [tool()["function"]]}, "leaves out the tools"),
        (SIMPLE, {"messages": [user(), CALLING | {"weight": 0}, user(), reply()]}, "tool_calls of message 2"),
        (WHOLE.replace("c.function.arguments", "1"), {"messages": [user(), CALLING]}, "arguments"),
        (STRICT, {"messages": [user(), reply("", tool_calls=[call(), call("wind")])]}, "tool_calls of message 2"),
        (STRICT, {"messages": [user(), CALLING | {"content": "I will look."}]}, "the text of message 2"),
        (SIMPLE, {"messages": [user(), reply(reasoning="Moon.")]}, "the reasoning of message 2"),
        (SIMPLE, {"messages": [user(), reply()], **QUICK}, "does not read the variable 'quick'"),
        (SIMPLE, {"messages": [user(), reply()], "documents": [{"text": "a"}]}, "the variable 'documents'"),
        (SIMPLE + "{{ '!' if quick and add_generation_prompt }}", {"messages": [user(), reply()], **QUICK}, "'quick'"),
        (None, {"prompt": "a", "completion": "b", "tools": [tool()]}, "need a decoder with a chat template"),
        (SIMPLE, {"messages": [user(), reply(weight=0.5)]}, "`weight` is 0, 1, true or false"),
        (SIMPLE, {"messages": [user(), reply(mask=1)]}, "whether this `mask` hides"),
        (SIMPLE, {"messages": [user() | {"train": True}, reply()]}, "train on a user message"),
        (SIMPLE, {"messages": [user(), reply(train=True, weight=0)]}, "another not to"),
        (SIMPLE, PAIR | {"label": False}, "`label` is false"),
        (SIMPLE, PAIR | {"weight": 0.5}, "`weight` is 0 or 1"),
        (SIMPLE, PAIR | {"reasoning_content": "Moon."}, "the reasoning of message 2"),
        (SIMPLE, PAIR | {"history": "Long ago."}, "`history` is a list"),
        (SIMPLE, PAIR | {"enable_thinking": False}, "the variable 'enable_thinking'"),
        (None, PAIR | {"history": [["Wind?", "No."]]}, "`history` needs"),
        (None, PAIR | {"reasoning_content": "Moon."}, "`reasoning_content` needs"),
        (None, PAIR | {"system_prompt": "Be brief."}, "needs a chat template"),
        (SIMPLE, {"messages": [SYSTEM, user(), reply()], "system_prompt": "Sing."}, "`system_prompt`"),
        (SIMPLE, {"messages": [user(), reply()], "response": "Low."}, "`response` is no reply"),
        (SIMPLE, {"messages": [user(), reply()], "history": [["Wind?", "No."]]}, "`history` beside"),
        (SIMPLE, {"messages": [user(), reply(), user()], "answer": "Low."}, "If `answer` is that"),
        (SIMPLE, {"messages": [SYSTEM | {"tools": [tool()]}, user(), reply()]}, "leaves out the tools"),
        (WHOLE, {"messages": [user(), reply("", function_calls="tide(day=3)")]}, "`function_calls` of message 2"),
        (WHOLE, {"messages": [user(), reply(reasoning_details=[{"data": "Zm9v"}])]}, "`reasoning_details`"),
        (SPLITTING, {"messages": [user(), reply("End with </think> here."), user(), reply()]}, "before `</think>`"),
        (CUTTING, {"messages": [user(), reply("<think>a</think>Use </think>."), user(), reply()]}, "message 2"),
    ],
)
def test_what_would_be_lost_is_named(template, row, lost, tmp_path):
    with pytest.raises(InputError, match=f"line 1: .*{lost}"):
        read(tmp_path, template, row)


def test_a_marked_reply_is_read_but_not_trained(tmp_path):
    marks = [{name: False} for name in ("train", "training", "loss", "loss_mask", "weight", "label")]
    marks += [{"mask": True}, {"masked": True}, {"train": "false"}, {"loss_weight": 0.0}]
    rows = [{"messages": [user(), reply("Low.", **mark), user(), reply(train=True)]} for mark in marks]
    text, trained = runs_of(tmp_path, {"a.jsonl": as_lines(rows)})
    assert text.count("Low.") == len(marks) and trained == ["Rising.<|endoftext|>"] * len(marks)


@pytest.mark.parametrize(
    ("template", "earlier"), [(SPLITTING, "<think>Sun.</think>Low."), (CUTTING, "Sun.</think>Low.")]
)
def test_reasoning_that_the_reply_or_the_prompt_opens_may_be_dropped(template, earlier, tmp_path):
    assert read(tmp_path, template, {"messages": [user(), reply(earlier), user(), reply()]})[1][0] == "Low.<|im_end|>"


def test_parts_beside_the_messages_give_the_tokens_of_their_usual_spelling(tmp_path):
    name = tokenizer_with("{{ 'Quick' if enable_thinking is false }}" + WHOLE, tmp_path)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    short, thought = [user(), reply()], [user(), reply(thinking="Moon.")]
    long = [user("Wind?"), reply("No."), *short]
    calls = [SYSTEM | {"functions": json.dumps([tool()])}, user(), reply(None, function_calls=[call(day=3)])]
    details = [{"type": "reasoning.text", "text": text} for text in ("Mo", "on.")]
    metadata = {"id": 7, "source": "a", "label": "tides", "weight": 1, "reasoning": "off", "loss": 1.5}
    for row, messages, others in [
        ({"messages": long[:3], "completion": "Rising."}, long, {}),
        ({"messages": [*short, user()], "response": "Rising."}, short * 2, {}),
        ({"messages": long, "prompt": "wind ?", "response": "No.", **metadata}, long, {}),
        ({"messages": short, "system_prompt": "Be brief."}, [SYSTEM, *short], {}),
        (PAIR | {"history": [["Wind?", "No."]], "system_prompt": "Be brief."}, [SYSTEM, *long], {}),
        (PAIR | {"reasoning_content": "Moon.", "label": True}, thought, {}),
        (PAIR | {"enable_thinking": False}, short, {"enable_thinking": False}),
        ({"messages": calls}, [SYSTEM, user(), CALLING], {"tools": [tool()]}),
        ({"messages": [user(), reply(reasoning_details=details)]}, thought, {}),
        ({"messages": [user(), reply(reasoning="Moon.", reasoning_details=details)]}, thought, {}),
    ]:
        wanted = theirs.apply_chat_template(messages, tokenize=False, **others)
        for file, content in {"a.jsonl": as_lines([row]), "a.parquet": as_parquet([row])}.items():
            assert runs_of(tmp_path, {file: content}, tokenizer=name)[0] == wanted, (file, row)


def test_a_template_that_reads_a_message_s_own_tools_and_calls_gets_them(tmp_path):
    template = TURNS.replace("BODY", "{{ m.content }}{{ m.functions }}{{ m.function_calls }}")
    messages = [SYSTEM | {"functions": "tide(day)"}, user(), reply(None, function_calls="tide(day=3)")]
    text, trained = read(tmp_path, template, {"messages": messages})
    assert "Be brief.tide(day)" in text and trained == ["tide(day=3)<|im_end|>"]


def test_a_marked_row_is_left_out_in_every_format(tmp_path):
    kept = {"messages": [user(), reply()], "train": True, "weight": 1, "label": True}
    marked = kept | {"messages": [user(), reply("Low.")]}
    rows = [marked | {"train": False}, kept, marked | {"weight": 0}]
    for file, form in {"a.jsonl": as_lines, "a.parquet": as_parquet, "a.csv": as_csv}.items():
        assert runs_of(tmp_path, {file: form(rows)})[1] == ["Rising.<|endoftext|>"]
        with pytest.raises(InputError, match="`label` is false"):
            runs_of(tmp_path, {file: form([kept | {"label": False}])})
        assert len(runs_of(tmp_path, {file: form([*rows, kept | {"label": False}])}, reader_version=1)[1]) == 4


def test_variables_and_named_templates_are_used_as_in_transformers(tmp_path):
    templates = {"default": "{{ mood }}" + SIMPLE, "tool_use": "{{ tools | length }}" + WHOLE}
    name = tokenizer_with([{"name": key, "template": text} for key, text in templates.items()], tmp_path)
    theirs, messages = transformers.PreTrainedTokenizerFast.from_pretrained(name), [user(), reply()]
    rows = [{"messages": messages, "tools": [tool()]}, {"messages": messages, "chat_template_kwargs": {"mood": "Calm"}}]
    wanted = [theirs.apply_chat_template(messages, **x)["input_ids"] for x in ({"tools": [tool()]}, {"mood": "Calm"})]
    assert prepared(tmp_path, {"a.jsonl": as_lines(rows)}, tokenizer=name) == wanted
    (own,) = write(tmp_path, {"own.jinja": "Own" + WHOLE})
    assert runs_of(tmp_path, {"a.jsonl": as_lines(rows[:1])}, tokenizer=name, chat_template=own)[0].startswith("Own")


@pytest.mark.parametrize(("template", "chosen"), [(None, "plain"), ("{{ bos_token }}" + SIMPLE, None)])
def test_a_conversation_begins_with_the_start_token_here_and_in_an_export(template, chosen, tmp_path):
    settings = {"tokenizer": tokenizer_with(template, tmp_path, start=True), "chat_template": chosen}
    files = {"a.jsonl": as_lines([{"messages": [user(), reply()]}])}
    text = runs_of(tmp_path, files, **settings)[0]
    assert text.startswith("<s>") and text.count("<s>") == 1
    exported = tokenizer_files(load_tokenizer(DataConfig(**settings)), add_start=True)
    write(tmp_path / "export", {name: x if isinstance(x, str) else json.dumps(x) for name, x in exported.items()})
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert theirs.apply_chat_template([user(), reply()], tokenize=False) == text
    assert runs_of(tmp_path, files, **settings, reader_version=1)[0] == text.removeprefix("<s>")


def test_the_first_reader_keeps_its_tokens(tmp_path):
    calls = [{"function": {"name": "tide", "arguments": "{}"}}]
    row = {"messages": [user(), reply("<|im_end|>", train=False, tool_calls=calls)], **QUICK}
    name = tokenizer_with(WHOLE, tmp_path)
    wanted = transformers.PreTrainedTokenizerFast.from_pretrained(name).apply_chat_template(row["messages"])
    assert prepared(tmp_path, {"a.jsonl": as_lines([row])}, tokenizer=name, reader_version=1) == [wanted["input_ids"]]


@pytest.mark.parametrize(
    "template",
    [
        SIMPLE,
        SIMPLE.replace("m.content", "m.content | trim"),
        SIMPLE.replace("m.content", "m.content.capitalize()"),
        "{% for m in messages %}### {{ m.role }} {{ loop.index }}: {{ m.content }}\n\n{% endfor %}",
        "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else ' => ' }}{% endfor %}",
    ],
)
@pytest.mark.parametrize("kind", ["bytes", "pairs"])
def test_ordinary_conversations_get_the_first_reader_s_tokens_and_spans(template, kind, tmp_path):
    generator, words = random.Random(0), ["Hello", " there", "é", " ", "\n", "user", "<", "12", "<think>", "long " * 60]

    def text():
        return "".join(generator.choices(words, k=generator.randrange(5)))

    rows = [{"messages": [x for _ in range(n % 4 + 1) for x in (user(text()), reply(text()))]} for n in range(40)]
    settings = {"tokenizer": "bytes" if kind == "bytes" else tokenizer_with(None, tmp_path)}
    settings["chat_template"] = write(tmp_path, {"own.jinja": template})[0]
    files = {"a.jsonl": as_lines(rows)}
    assert runs_of(tmp_path, files, **settings) == runs_of(tmp_path, files, **settings, reader_version=1)


@pytest.mark.parametrize("template", [WHOLE, STRICT])
def test_a_long_conversation_is_rendered_only_a_few_times(template, tmp_path, monkeypatch):
    rendered, render = [], jinja2.Template.render

    def counting(self, *arguments, **variables):
        rendered.append(len(dict(*arguments, **variables)["messages"]))
        assert sum(rendered) < 4000
        return render(self, *arguments, **variables)

    monkeypatch.setattr(jinja2.Template, "render", counting)
    messages = []
    for n in range(250):
        result = {"role": "tool", "content": f"At {n}.", "tool_call_id": f"c{n}"}
        messages += [user(), reply("", tool_calls=[call(day=n) | {"id": f"c{n}"}]), result, reply(f"Day {n}.")]
    trained = read(tmp_path, template, {"messages": messages})[1]
    assert trained[1::2] == [f"Day {n}.<|im_end|>" for n in range(250)]
    assert all(f'"day": {n}}}' in text and text.endswith("<|im_end|>") for n, text in enumerate(trained[::2]))
