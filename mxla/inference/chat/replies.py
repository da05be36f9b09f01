"""Splits a reply's text, as it arrives, into reasoning, content and tool calls.

Reasoning and content are passed on at once, without the white space around the tags. From the first call on, text is
held until the reply ends. It then becomes calls and, from the first that is malformed, content.
"""

import contextlib
import dataclasses
import re
from typing import Any

from mxla.errors import import_extra
from mxla.inference.chat.calls import Call, read_calls
from mxla.inference.chat.markup import Markup
from mxla.inference.chat.wanted import Stage, Wanted
from mxla.inference.requests import Finish
from mxla.inference.text import partial_match_start

_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")


@dataclasses.dataclass
class Parts:
    """What is new in a reply."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = dataclasses.field(default_factory=list)


class _Trimmer:
    """Passes on a stream of text, but holds back white space until more text follows it."""

    def __init__(self, *, strips_start: bool) -> None:
        self.strips_start = strips_start
        self.held = ""

    def add(self, text: str) -> str:
        text = (self.held + text).lstrip() if self.strips_start else self.held + text
        released = text.rstrip()
        self.held = text[len(released) :]
        self.strips_start &= not released
        return released


class Splitter:
    """Splits a reply by the tags of its `markup`. Reasoning is found only at its start."""

    def __init__(self, markup: Markup, wanted: Wanted, stage: Stage) -> None:
        self._markup = markup
        self._wanted = wanted
        self._stage: Stage = stage
        self._answer_opener = markup.answer_opener if stage != "answer" else ""
        self._pending = ""
        self._has_content = False
        self._is_calling = False
        self._reasoning = _Trimmer(strips_start=True)
        self._content = _Trimmer(strips_start=False)

    def add(self, text: str, finish: Finish | None) -> Parts:
        """Takes the reply's next text, and returns the parts that are now certain. With a `finish`, that is all."""
        parts = Parts()
        last = finish is not None
        self._pending += text
        opener, closer = self._markup.reasoning
        if self._stage == "start":
            start = self._pending.lstrip()
            if start.startswith(opener):
                self._stage, self._pending = "reasoning", start.removeprefix(opener)
            elif last or not opener.startswith(start):
                self._stage = "answer"
        if self._stage == "reasoning":
            parts.reasoning = self._reasoning.add(self._take_before(closer, last=last))
            if self._pending.startswith(closer):
                self._stage, self._pending = "answer", self._pending.removeprefix(closer)
                self._content.strips_start = True
        if self._stage == "answer" and not self._is_calling:
            parts.content = self._content.add(self._take_content(last=last))
        if last:
            calls, rest = read_calls(self._pending, self._markup.calls, self._wanted.tools)
            _finish(parts, calls, rest, self._content, self._wanted)
        return parts

    def _take_content(self, *, last: bool) -> str:
        """Removes and returns the pending text that is certain to be content."""
        opener = self._markup.calls.opener
        if not self._has_content:
            start = self._pending.lstrip()
            if self._answer_opener and start.startswith(self._answer_opener):
                self._pending, self._has_content = start.removeprefix(self._answer_opener), True
            elif not last and any(tag.startswith(start) for tag in (self._answer_opener, opener)):
                return ""
            elif self._wanted.tools and start.startswith(opener or ("{", "[")):
                self._is_calling = True
                return ""
            self._has_content = True
        if self._wanted.tools and opener and self._wanted.answer_schema is None:
            content = self._take_before(opener, last=last)
            self._is_calling = self._pending.startswith(opener)
        else:
            content, self._pending = self._pending, ""
        return content

    def _take_before(self, tag: str, *, last: bool) -> str:
        """Removes and returns the pending text before this tag, or before what may become it."""
        text = self._pending
        stop = text.find(tag) if tag in text else len(text) if last else partial_match_start(text, [tag])
        self._pending = text[stop:]
        return text[:stop]


class TemplateSplitter:
    """Splits a reply by a tokenizer's `response_template`, with transformers' parser. `prompt` is the prompt's text."""

    def __init__(self, template: dict[str, Any], wanted: Wanted, prompt: str) -> None:
        self._library = import_extra("transformers.utils.chat_parsing", "serve", "This model's response template")
        self._template = template
        self._wanted = wanted
        self._parser = self._library.ResponseParser(_holding_calls(template), prefix=prompt)
        self._calls_text = ""
        self._reasoning = _Trimmer(strips_start=True)
        self._content = _Trimmer(strips_start=True)

    def add(self, text: str, finish: Finish | None) -> Parts:
        """Takes the reply's next text, and returns the parts that are now certain. With a `finish`, that is all."""
        parts = Parts()
        last = finish is not None
        for event in self._parser.feed(text) + (self._parser.finalize()[1] if last else []):
            if event["field"] == "tool_calls":
                self._calls_text = "".join(event.get("value", ()))
            elif event["field"] in _REASONING_FIELDS:
                parts.reasoning += self._reasoning.add(event.get("text", ""))
            else:
                parts.content += self._content.add(event.get("text", ""))
        if self._calls_text:
            # The parser would take a call that is cut short for one with fewer arguments.
            calls, rest = ([], self._calls_text) if finish == "length" else self._read_calls()
            _finish(parts, calls, rest, self._content, self._wanted)
        return parts

    def _read_calls(self) -> tuple[list[Call], str]:
        schemas = self._wanted.tools
        tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            message = self._library.parse_response(self._calls_text, self._template, prefix="", tools=tools)
            # A template gives a list of calls, or a list for each block of them.
            found = [call for x in message["tool_calls"] for call in (x if isinstance(x, list) else [x])]
            functions = [call.get("function", call) for call in found]
            calls = [Call.checked(x["name"], x.get("arguments", x.get("parameters", {})), schemas) for x in functions]
            return calls, message.get("content") or ""
        return [], self._calls_text


def _holding_calls(template: dict[str, Any]) -> dict[str, Any]:
    """Returns a template that only splits: each field is optional text, and that of the calls runs to the end."""
    fields = {}
    for name, field in template["fields"].items():
        ends = {key: value for key, value in field.items() if key.startswith(("open", "close"))}
        fields[name] = ends | {"transform": "{content}"}
    if (calls := fields.get("tool_calls")) and (opens := calls.get("open_pattern") or calls.get("open")):
        pattern = calls.get("open_pattern") or "|".join(map(re.escape, [opens] if isinstance(opens, str) else opens))
        fields["tool_calls"] = {
            "open_pattern": f"(?P<whole_opener>{pattern})",
            "content_args": {"strip": False},
            "transform": ["{whole_opener}", "{content}"],
        }
    return template | {"fields": fields}


def _finish(parts: Parts, calls: list[Call], rest: str, content: _Trimmer, wanted: Wanted) -> None:
    """Adds the calls, and the text that was held. Without calls, the content keeps its last white space."""
    parts.calls = calls if wanted.many_calls else calls[:1]
    parts.content += content.add(rest)
    if not calls:
        parts.content += content.held
