"""Reasoning and tool calls in each kind of markup: what a template prints must be read back, however it is cut."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from mxla import InputError
from mxla.config.run import DataConfig
from mxla.data.chat.template import USER_TURN
from mxla.data.tokenizers.loading import load_tokenizer
from mxla.data.tokenizers.tokenizer import Tokenizer
from mxla.inference.chat.calls import Call, arguments_json
from mxla.inference.chat.wanted import Wanted
from mxla.inference.prompts import Prompts
from tests.data.files import save

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "extra": {"type": "object"}}
SCHEMAS = {"weather": {"type": "object", "properties": PROPERTIES}, "time": {"type": "object", "properties": {}}}
TOOLS = [{"name": name, "description": "", "parameters": schema} for name, schema in SCHEMAS.items()]
CALLS = [Call("weather", {"city": "75001", "days": 3}), Call("time", {}), Call("weather", {"extra": {"é": [True]}})]
JSON = "{{ c.arguments | tojson }}"
OBJECT = '{"name": "{{ c.name }}", "arguments": ' + JSON
VALUE = "{{ v if v is string else v | tojson }}"


def each_pair(text, between=""):
    return "{% for k, v in c.arguments.items() %}{{ '' if loop.first else '" + between + "' }}" + text + "{% endfor %}"


# What stands before all calls, one call, and what stands between and after them.
STYLES = {
    "hermes": ("", "<tool_call>\n" + OBJECT + "}\n</tool_call>", "\n", ""),
    "llama": ("", OBJECT.replace('"arguments"', '"parameters"') + "}", "; ", ""),
    "mistral": ("[TOOL_CALLS][", OBJECT + ', "id": "{{ call.id }}"}', ", ", "]"),
    "ministral": ("", "[TOOL_CALLS]{{ c.name }}[ARGS]" + JSON, "", ""),
    "deepseek": (
        "<|calls|>",
        "<|call|>function<|sep|>{{ c.name }}\n```json\n" + JSON + "\n```<|/call|>",
        "\n",
        "<|/calls|>",
    ),
    "qwen": (
        "",
        "<tool_call>\n<function={{ c.name }}>\n"
        + each_pair("<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        "\n",
        "",
    ),
    "glm": (
        "",
        "<tool_call>{{ c.name }}" + each_pair("<key>{{ k }}</key><value>" + VALUE + "</value>") + "</tool_call>",
        "",
        "",
    ),
    "olmo": (
        "<function_calls>",
        "{{ c.name }}(" + each_pair("{{ k }}={{ v | tojson }}", ", ") + ")",
        "\n",
        "</function_calls>",
    ),
}
PLAIN = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
HARMONY = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
SPECIAL = (
    "<|turn|> <|end|> [TOOL_CALLS] [ARGS] <|calls|> <|/calls|> <|call|> <|/call|> <|sep|> "
    "<|start|> <|channel|> <|message|> <|constrain|>"
)


def template_of(style):
    before, call, between, after = STYLES[style]
    calls = (
        "{% for call in m.tool_calls %}{% set c = call.function %}"
        + call
        + "{{ '' if loop.last else "
        + json.dumps(between)
        + " }}{% endfor %}"
    )
    thought = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    reply = thought + "{{ m.content }}{% if m.tool_calls %}" + before + calls + after + "{% endif %}"
    return "{{ tools | tojson }}" + PLAIN.replace("{{ m.content }}", reply)


def prompts_of(template, **options):
    added = {name: 257 + index for index, name in enumerate(SPECIAL.split())}
    tokenizer = Tokenizer({"kind": "bytes", "chat_template": template, "added": added, "options": options})
    return Prompts(tokenizer, tokenizer.size, (), [256])


PROMPTS = {style: prompts_of(template_of(style)) for style in STYLES}


def reply_with(calls, **fields):
    entries = [{"id": "a1b2c3d4e", "function": call._asdict()} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": entries, **fields}


def printed(style, calls, **fields):
    text = PROMPTS[style].of_chat([USER_TURN, reply_with(calls, **fields)], tools=TOOLS, ending="message").text
    return text.rpartition("assistant\n")[2].removesuffix("<|end|>")


def split(prompts, text, wanted=None, size=1, finish="stop", **options):
    """Returns the reasoning, the content and the calls. Special tokens are dropped as the engine drops them."""
    wanted = wanted or Wanted(SCHEMAS)
    prompt = prompts.of_chat(**{"messages": [USER_TURN], "tools": TOOLS} | options)
    visible = prompt.visible_tokens(wanted, prompts.tokenizer)
    for name, index in prompts.tokenizer.special.items():
        text = text if index in visible else text.replace(name, "")
    splitter = prompt.splitter(wanted)
    parts = [splitter.add(text[n : n + size], None) for n in range(0, len(text), size)] + [splitter.add("", finish)]
    return "".join(x.reasoning for x in parts), "".join(x.content for x in parts), parts[-1].calls


def accepts(prompts, wanted, text):
    prompt = prompts.of_chat([USER_TURN], tools=TOOLS)
    matcher = wanted.grammar(prompts.grammars, prompt.markup, prompt.stage).start()
    try:
        return matcher.allowed_after(list(prompts.tokenizer.encode([text])[0]))[1]
    except InputError:
        return False


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_what_a_template_prints_is_read_back(style, size):
    content = "" if style == "llama" else "Let me see."
    text = printed(style, CALLS, content=content, reasoning_content="Hm, <b>.")
    assert split(PROMPTS[style], text, size=size) == ("Hm, <b>.", content, CALLS)
    assert split(PROMPTS[style], text, Wanted(SCHEMAS, many_calls=False))[2] == CALLS[:1]
    assert split(PROMPTS[style], " {a} <tool [T <think> \n", size=size) == ("", " {a} <tool [T <think> \n", [])


@pytest.mark.parametrize("style", STYLES)
def test_a_malformed_call_comes_back_as_text(style):
    text = printed(style, CALLS[:1])
    for wrong in (text[: text.index("75001") + 3], text.replace("weather", "whether"), text[: text.index("weather")]):
        assert split(PROMPTS[style], wrong) == ("", wrong, [])
    _, content, calls = split(PROMPTS[style], printed(style, CALLS).partition("extra")[0], finish="length")
    assert "weather" in content and calls == ([] if style == "llama" else CALLS[:2])


@given(
    st.sampled_from(["hermes", "llama", "mistral", "ministral", "deepseek", "olmo"]),
    st.text(),
    st.sampled_from(["", "</tool_call>", '"}']),
)
def test_any_string_survives_in_json(style, text, tag):
    calls = [Call("weather", {"city": text + tag})]
    assert split(PROMPTS[style], printed(style, calls), size=50)[2] == calls


def test_a_json_call_may_differ_from_the_templates_spelling():
    text = (
        'So\n<tool_call>[{"arguments":"{\\"days\\": 1}","name":"weather"}]</tool_call> and <tool_call>{"name": "time"}'
    )
    assert split(PROMPTS["hermes"], text) == ("", "So\nand", [Call("weather", {"days": 1}), Call("time", {})])


@pytest.mark.parametrize("style", STYLES)
def test_a_grammar_takes_valid_calls_alone_and_they_are_read_back(style):
    prompts = PROMPTS[style]
    write = prompts.of_chat([USER_TURN]).markup.calls.constrained.write
    forced, strict = Wanted(SCHEMAS, must_call=True), Wanted(SCHEMAS, strict=frozenset(SCHEMAS))
    for wanted in (forced, strict):
        for text in (write(CALLS), "<think>Hm</think>\n\n" + write(CALLS)):
            assert accepts(prompts, wanted, text) and split(prompts, text, wanted)[1:] == ("", CALLS)
        for wrong in (Call("weather", {"days": "3"}), Call("time", {"zone": 1}), Call("other", {})):
            assert not accepts(prompts, wanted, write([wrong]))
    assert accepts(prompts, strict, "It rains.") and not accepts(prompts, forced, "It rains.")
    assert not accepts(prompts, Wanted(SCHEMAS, must_call=True, many_calls=False), write(CALLS))


def test_tags_in_a_json_answer_stay_in_it():
    answer = json.dumps({"a": '<think>x</think><tool_call>{"name": "time"}'})
    wanted = Wanted(SCHEMAS, answer_schema={"type": "object"})
    assert accepts(PROMPTS["hermes"], wanted, answer) and split(PROMPTS["hermes"], answer, wanted) == ("", answer, [])


def test_reasoning_that_the_prompt_has_opened_goes_on_in_the_reply():
    opening = prompts_of(template_of("hermes").replace("assistant\n{% endif", "assistant\n<think>\n{% endif"))
    assert split(opening, "Hm\n</think>\n\nYes") == ("Hm", "Yes", []) and split(opening, "Hm </th") == (
        "Hm </th",
        "",
        [],
    )
    for begun, wanted in (("<think>So", ("a", "b", [])), ("<think>So</think>Well", ("", "a</think>b", []))):
        messages = [USER_TURN, {"role": "assistant", "content": begun}]
        assert split(prompts_of(PLAIN), "a</think>b", messages=messages, ending="unfinished") == wanted


@pytest.mark.parametrize(
    "header",
    ["<|channel|>commentary to=functions.weather <|constrain|>json", " to=functions.weather<|channel|>commentary json"],
)
def test_harmony_has_channels_and_two_forms_of_a_call(header):
    prompts, thought = prompts_of(HARMONY), "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    answer, call = thought + "<|channel|>final<|message|>{}", thought + header + '<|message|>{"days": 3}'
    assert split(prompts, answer) == split(prompts, answer, Wanted(answer_schema={})) == ("Hm", "{}", [])
    assert split(prompts, call) == ("Hm", "", [Call("weather", {"days": 3})])
    assert split(prompts, call[:-1])[1:] == ((header + '<|message|>{"days": 3').lstrip(), [])
    assert accepts(prompts, Wanted(answer_schema={}), answer)
    assert accepts(prompts, Wanted(SCHEMAS, must_call=True), call) == header.startswith("<")


def test_a_published_response_template_is_followed():
    calls = {"open_pattern": r"<\|call\|>(?P<name>\w+)", "close": "<|/call|>", "content": "kv-lines", "repeats": True}
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": calls, "content": {"close": "<|end|>"}}
    prompts = prompts_of(PLAIN, response_template={"start_anchor": "<|turn|>assistant\n", "fields": fields})
    text = "((Hm)) So. <|call|>weather\ncity: 75001\ndays: 3<|/call|><|call|>time<|/call|>"
    assert split(prompts, text) == ("Hm", "So.", CALLS[:2])
    assert split(prompts, text[:40], finish="length") == ("Hm", text[7:40], [])


def test_a_template_without_tools_gets_them_as_text():
    results = [{"role": "tool", "tool_call_id": "a1b2c3d4e", "content": x} for x in ("Rain<|end|>", "Noon")]
    prompt = prompts_of(PLAIN).of_chat([USER_TURN, reply_with(CALLS[:2]), *results], tools=TOOLS)
    system, _, reply, answers, _ = prompt.text.split("<|turn|>")[1:]
    assert all(json.dumps(tool) in system for tool in TOOLS) and prompt.ids.count(258) == 4
    assert reply == f"assistant\n{printed('hermes', CALLS[:2])}<|end|>"
    assert answers.startswith("user\n") and answers.count("<tool_response>") == 2


@pytest.mark.parametrize("template", [PLAIN, PLAIN.replace("m.content", "m.content | trim")])
def test_a_final_message_is_continued_as_in_transformers(template):
    messages = [USER_TURN, {"role": "assistant", "content": "Hi, and "}]
    (wanted,), _ = render_jinja_template([messages], chat_template=template, continue_final_message=True)
    assert prompts_of(template).of_chat(messages, ending="unfinished").text == wanted


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"$ref": "#/$defs/zone"}, "1"),
        ({"enum": ["1", "2"]}, "1"),
        ({"anyOf": [{"$ref": "#/$defs/zone"}, {"type": "null"}]}, None),
        ({"enum": [1, 2], "anyOf": None, "$ref": "#/properties/city"}, 1),
        (True, [1]),
    ],
)
def test_an_unquoted_value_has_the_type_of_its_schema(schema, value):
    wanted = Wanted({"weather": {"properties": {"city": schema}, "$defs": {"zone": {"type": "string"}}}})
    calls = [Call("weather", {"city": value})]
    assert split(PROMPTS["qwen"], printed("qwen", calls), wanted)[2] == calls


def test_calls_beside_text_reach_a_template_that_prints_only_one_of_them():
    prompts = prompts_of(template_of("deepseek").replace("if m.tool_calls", "if m.tool_calls and not m.content"))
    text = prompts.of_chat([USER_TURN, reply_with(CALLS, content="So"), USER_TURN], tools=TOOLS).text
    assert f"So\n{printed('deepseek', CALLS)}<|end|>" in text


def test_a_schema_goes_on_from_the_json_that_a_reply_has_begun_with():
    def completes(begun, text):
        prompts, wanted = PROMPTS["hermes"], Wanted(answer_schema=SCHEMAS["weather"])
        prompt = prompts.of_chat([USER_TURN, {"role": "assistant", "content": begun}], ending="unfinished")
        return prompt.grammar(wanted, prompts.grammars).start().allowed_after(list(text.encode()))[1]

    assert completes('{"city": "Pa', 'ris"}') and completes("Here: ", "{}")
    with pytest.raises(InputError, match="does not fit"):
        completes('{"city": 5', "}")


def test_integers_that_a_float_cannot_hold_are_left_out_or_refused():
    wide = Wanted(answer_schema={"type": "integer", "maximum": 2**63 - 1})
    assert accepts(PROMPTS["hermes"], wide, "12") and not accepts(PROMPTS["hermes"], wide, str(2**63))
    with pytest.raises(InputError, match="enum is beyond"):
        accepts(PROMPTS["hermes"], Wanted(answer_schema={"enum": [2**63 - 1]}), "1")


@pytest.mark.parametrize("style", STYLES)
def test_a_forced_call_may_have_a_number_beyond_float64(style):
    prompts, wanted = PROMPTS[style], Wanted({"add": {"type": "object", "additionalProperties": True}}, must_call=True)
    call = Call("add", {"low": 777, "note": 'Infinity " NaN'})
    text = prompts.of_chat([USER_TURN]).markup.calls.constrained.write([call])
    assert accepts(prompts, wanted, text.replace("777", "-1e999"))
    (found,) = split(prompts, text.replace("777", "-1e999"), wanted)[2]
    assert arguments_json(found.arguments) == r'{"low": -1e999, "note": "Infinity \" NaN"}'
    for word in ("Infinity", "NaN"):
        assert not split(prompts, text.replace("777", word), wanted)[2]


def test_a_character_that_the_tokenizer_lacks_is_named(tmp_path):
    """Like T5's, this tokenizer has no braces and no tokens for bytes."""
    pieces = [(piece, -1.0) for piece in ("<unk>", "</s>", *'[]", :ab1')]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    inner.decoder = tokenizers.decoders.Fuse()
    folder = save(inner, tmp_path, eos_token="</s>")
    tokenizer = load_tokenizer(DataConfig(tokenizer=folder))
    grammars = Prompts(tokenizer, tokenizer.size, (), [1]).grammars
    assert Wanted(answer_schema={"type": "integer"}).grammar(grammars).start().allowed_after([tokenizer.size - 1])[1]
    for schema, character in (({"type": "object"}, "{"), ({"const": "a日"}, "日")):
        with pytest.raises(InputError, match=f"needs '{character}', which this model's tokenizer cannot write"):
            Wanted(answer_schema=schema).grammar(grammars).start().allowed_after([4, 8])
