"""Finds how a chat template marks a reply's reasoning and tool calls, by rendering replies with known contents.

So no model needs a parser of its own. Only gpt-oss's format, Harmony, is written out: its models put the parts of a
call's header in another order than its template does.
"""

import dataclasses
import json
import re
from typing import Any

from mxla.data.chat.conversations import ChatFormat
from mxla.data.chat.template import STAND_IN, USER_TURN
from mxla.data.chat.tracing import common_prefix_length
from mxla.data.tokenizers.tokenizer import Tokenizer, any_of
from mxla.inference.chat.calls import CallFormat, JsonCalls, PairCalls, tagged_json

_THOUGHT = "thought4711"
_FIRST, _SECOND = "first4711", "second4711"  # The names of two tools.
_ARGUMENTS = {"key4711": "value4711", "key4712": 4713}
_ID = "a1b2c3d4e"
_TOOLS = [
    {
        "name": name,
        "description": "Adds.",
        "parameters": {
            "type": "object",
            "properties": {key: {"type": "string", "description": "A."} for key in _ARGUMENTS},
        },
    }
    for name in (_FIRST, _SECOND)
]
_TAG = r"<[^<>]+>|\[/?[A-Z_]+\]"
_THINK = "<think>", "</think>"


@dataclasses.dataclass(frozen=True)
class Markup:
    """How a model's replies are marked up, and what its template can print."""

    calls: CallFormat
    reasoning: tuple[str, str] = _THINK  # What opens and what closes it.
    reasons: bool = False  # Whether the template knows of reasoning. If not, a grammar does not allow any.
    answer_opener: str = ""
    end_tokens: tuple[str, ...] = ()  # Those that end a reply, besides the template's usual one.
    prints_tools: bool = True
    prints_calls: bool = True
    prints_calls_beside_text: bool = True
    takes_system: bool = True
    response_template: dict[str, Any] | None = None  # For transformers' `ResponseParser`.


_HARMONY = Markup(
    JsonCalls("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", None, ""),
    reasoning=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    reasons=True,
    answer_opener="<|channel|>final<|message|>",
    end_tokens=("<|call|>",),
    response_template={
        "start_anchor": "<|start|>assistant",
        "fields": {
            "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
            "content": {
                "open_pattern": r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>",
                "close": "<|end|>",
            },
            "tool_calls": {
                "open_pattern": r"(?:<\|channel\|>\w+)? to=(?:functions\.)?(?P<name>[\w.:/-]+).*?<\|message\|>",
                "close": ["<|call|>", "<|end|>"],
                "content": "json",
                "repeats": True,
                "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
            },
        },
    },
)


def markup_of(chat: ChatFormat, tokenizer: Tokenizer) -> Markup:
    """Returns the markup of this chat template. One that prints no calls gets the format of Hermes."""
    published = tokenizer.description.get("options", {}).get("response_template")
    plain = chat.trial([USER_TURN, _reply(STAND_IN)], _TOOLS)
    if _HARMONY.answer_opener in plain:
        return dataclasses.replace(_HARMONY, response_template=published or _HARMONY.response_template)
    thinking = chat.trial([USER_TURN, _reply(STAND_IN, reasoning_content=_THOUGHT)], _TOOLS)
    tags = re.search(rf"((?:{_TAG})\w*)\s*{_THOUGHT}\s*({_TAG})", thinking)
    probe = _Probe(chat, tokenizer, plain.partition(STAND_IN)[0])
    calls = probe.call_format()
    return Markup(
        calls or _default_calls(tokenizer),
        reasoning=(tags[1], tags[2]) if tags else _THINK,
        reasons=bool(tags),
        prints_tools=_FIRST in plain,
        prints_calls=calls is not None,
        prints_calls_beside_text=_FIRST in probe.render(_ARGUMENTS, content="Yes"),
        takes_system=_THOUGHT in chat.trial([{"role": "system", "content": _THOUGHT}, USER_TURN], prompt=True),
        response_template=published,
    )


def _default_calls(tokenizer: Tokenizer) -> JsonCalls:
    """Returns the format for a template that leaves calls to a reply's content. Granite's and Phi's have a token."""
    if "<|tool_call|>" not in tokenizer.whole_tokens:
        return tagged_json("<tool_call>", "</tool_call>")
    closer = "<|/tool_call|>" if "<|/tool_call|>" in tokenizer.whole_tokens else ""
    return JsonCalls('<|tool_call|>[{"name": "', '", "arguments": ', '}, {"name": "', "}]" + closer)


def _reply(content: str, **fields: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": content, **fields}


class _Probe:
    """Renders replies with calls. `before_answer` is the text up to a plain reply's content."""

    def __init__(self, chat: ChatFormat, tokenizer: Tokenizer, before_answer: str) -> None:
        self._chat = chat
        self._before_answer = before_answer
        self._end = re.compile(any_of({chat.closing.strip(), tokenizer.end_token} - {""}))

    def call_format(self) -> CallFormat | None:
        """Returns the format in which the template prints calls, or None if it prints none that can be read."""
        one, two = self.render(_ARGUMENTS), self.render(_ARGUMENTS, _ARGUMENTS)
        head, is_printed, rest = one.partition(_FIRST)
        if not is_printed:
            return None
        if (start := rest.rfind("{", 0, rest.find('"key4711"'))) >= 0 and '"key4711"' in rest:
            arguments = rest[start : json.JSONDecoder().raw_decode(rest, start)[1]]
            middle, _, tail = rest.partition(arguments)
            between = _between(two, arguments, _SECOND)
            return JsonCalls(head, middle, between, tail)
        match = re.fullmatch(r'(.*)key4711(.*?)("?)value4711\3(.*)key4712\2(?:4713)(.*)', rest, re.DOTALL)
        if not match:
            return None
        first, equals, quote, next_, tail = match.groups()
        betweens = _between(two, "4713", _SECOND), _between(self.render({}, _ARGUMENTS), _FIRST, _SECOND)
        tails = tail, self.render({}).partition(_FIRST)[2]
        return PairCalls(head, first, equals, next_, tuple(filter(None, betweens)), tails, bool(quote))

    def render(self, *arguments: dict[str, Any], content: str = "") -> str:
        """Returns what a reply with these calls has in place of its content."""
        calls = [
            {"id": _ID, "type": "function", "function": {"name": name, "arguments": values}}
            for name, values in zip((_FIRST, _SECOND), arguments, strict=False)
        ]
        text = self._chat.trial([USER_TURN, _reply(content, tool_calls=calls)], _TOOLS)
        shared = text[: common_prefix_length(text, self._before_answer)]
        shared = re.sub(r"[<\[][^>\]]*\Z", "", shared)  # No half of a tag.
        reply = self._end.split(text[len(shared) :])[0].strip()
        # The server gives each call its id, so the model need not write one.
        return re.sub(rf', "id": "{_ID}"|\[CALL_ID\]{_ID}', "", reply)


def _between(text: str, before: str, after: str) -> str | None:
    """Returns the text from the first `before` to the next `after`, or None if there is no such pair."""
    middle, is_found, _ = text.partition(before)[2].partition(after)
    return middle if is_found else None
