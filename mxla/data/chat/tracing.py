"""Follows the texts of a conversation through a template: which of them it prints, and where the replies stand.

The conversation is rendered once more, with numbered marks around each text. What lies between two messages' marks is
the template's own, and few such gaps differ, so the cost is linear in the messages.
"""

import bisect
import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from mxla.data.chat.control_tokens import KEYWORDS, new_tag
from mxla.data.chat.messages import OWN_KEYS, REASONING_KEYS, BadEntryError, Conversation, Message
from mxla.data.chat.template import ASKED, STAND_IN, Template

_PREFIX = new_tag()
_MARK = re.compile(rf"{_PREFIX}([0-9]{{8}})")
_UNFINISHED_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_REMEDY = "Remove it, or set --chat-template (data.chat_template) to one that prints it."


def shared(one: str, other: str) -> int:
    """The length of their common beginning."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


class _Origin(NamedTuple):
    message: int  # -1 for a tool.
    required: str | None  # What the text is called, if the template must print it.


class Trace:
    """Of a conversation that is spelt as its template takes it. It refuses one of which a part is lost."""

    def __init__(self, template: Template, conversation: Conversation, *, prompt: bool) -> None:
        self._template, self._prompt, self._given = template, prompt, conversation.messages
        self._first_question = dataclasses.replace(conversation, messages=[ASKED])
        self._origins: list[_Origin] = []
        self._last_reply = max((n for n, x in enumerate(self._given) if x["role"] == "assistant"), default=-1)
        messages = [self._marked_message(n, message) for n, message in enumerate(self._given)]
        tools = conversation.tools and [self._marked_tool(tool) for tool in conversation.tools]
        self._marked = Conversation(messages, tools, conversation.variables)
        self.text, self._places = self._rendered(messages, prompt=prompt)
        for mark, origin in enumerate(self._origins):
            if origin.required and mark not in self._places:
                raise BadEntryError(f"the chat template leaves out {origin.required}. {_REMEDY}")

    def _mark(self, origin: _Origin) -> str:
        self._origins.append(origin)
        return f"{_PREFIX}{len(self._origins) - 1:08}"

    def _marked_text(self, text: str, origin: _Origin) -> str:
        """The marks stay between the keywords, which a template may look for at a text's ends."""
        pieces = KEYWORDS.split(text)
        for n in range(0, len(pieces), 2):
            if core := pieces[n].strip():
                before, _, after = pieces[n].partition(core)
                pieces[n] = f"{before}{self._mark(origin)}{core}{self._mark(origin)}{after}"
        return "".join(pieces)

    def _marked_values(self, value: Any, origin: _Origin) -> Any:
        if isinstance(value, dict):
            return {key: self._marked_values(inner, origin) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._marked_values(inner, origin) for inner in value]
        return self._marked_text(value, origin) if isinstance(value, str) else value

    def _marked_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._marked_tool(tool["function"])}
        key = "name" if "name" in tool else "type"
        return tool | {key: self._marked_values(tool[key], _Origin(-1, "the tools"))} if key in tool else tool

    def _marked_call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": self._marked_call(call["function"], index)}
        whole = _Origin(index, f"the tool_calls of message {index + 1}")
        return call | {key: self._marked_values(call[key], whole) for key in ("name", "arguments")}

    def _marked_message(self, index: int, message: Message) -> Message:
        """A template may drop the reasoning of all replies but the last, and a server's client need not know."""
        content, calls, is_reply = message["content"] or "", message.get("tool_calls"), message["role"] == "assistant"
        is_last = index == self._last_reply and not self._prompt
        role = message["role"][:40]
        of_text = _Origin(index, f"{'the text of ' if calls else ''}message {index + 1}, of the role `{role}`")
        if calls and content and (self._prompt or (not is_last and self._template.prints_text_of_last_call)):
            of_text = _Origin(index, None)
        is_learnt = is_last and message.get("weight", 1) != 0
        of_thought = _Origin(index, f"the reasoning of message {index + 1}" if is_learnt else None)
        marked = dict(message)
        thoughts: dict[str, str] = {}
        for key in REASONING_KEYS:
            if thought := message.get(key):
                if thought not in thoughts:
                    thoughts[thought] = self._marked_text(thought, of_thought)
                marked[key] = thoughts[thought]
        if is_reply and "</think>" in content:
            thought, tag, answer = content.rpartition("</think>") if self._prompt else content.partition("</think>")
            if not (self._prompt or content.lstrip().startswith("<think>") or self._prompt_opens_reasoning):
                of_thought = _Origin(index, f"the text before `</think>` in message {index + 1}")
            marked["content"] = self._marked_text(thought, of_thought) + tag + self._marked_text(answer, of_text)
        elif content:
            marked["content"] = self._marked_text(content, of_text)
        for key in OWN_KEYS:
            if isinstance(message.get(key), str):
                marked[key] = self._marked_text(message[key], _Origin(index, f"the `{key}` of message {index + 1}"))
        if calls:
            marked["tool_calls"] = [self._marked_call(call, index) for call in calls]
        elif is_reply and marked == message:
            end = len(content.rstrip())
            marked["content"] = content[:end] + self._mark(_Origin(index, None)) + content[end:]
        return marked

    @functools.cached_property
    def _prompt_opens_reasoning(self) -> bool:
        """Whether the generation prompt ends with `<think>`, so that a reply begins inside its reasoning."""
        try:
            return self._template.render(self._first_question, prompt=True).rstrip().endswith("<think>")
        except BadEntryError:
            return False

    def _rendered(self, messages: list[Message], *, prompt: bool = False) -> tuple[str, dict[int, int]]:
        """The text without marks, and where each mark first stood, in the order of the text."""
        pieces = _MARK.split(self._template.render(dataclasses.replace(self._marked, messages=messages), prompt=prompt))
        places: dict[int, int] = {}
        place = 0
        for before, mark in zip(pieces[::2], pieces[1::2], strict=False):
            place += len(before)
            places.setdefault(int(mark), place)
        return "".join(pieces[::2]), places

    def replies(self, indices: list[int], closing: str, special: re.Pattern[str]) -> list[tuple[int, int]] | None:
        """The span of each of these replies, with what ends its turn. None if one cannot be found."""
        marks, places = list(self._places), list(self._places.values())
        own: dict[int, list[int]] = {}
        for rank, mark in enumerate(marks):
            own.setdefault(self._origins[mark].message, []).append(rank)
        if not all(index in own for index in indices):
            return None
        shape, known, spans = self._shaper(), dict[tuple[str, ...], int](), []
        for index in indices:
            first, last = own[index][0], own[index][-1]
            anchor, start = (marks[first - 1], places[first - 1]) if first else (None, 0)
            gap = self.text[start : places[first]]
            if (key := ("before", shape(gap))) not in known:
                known[key] = self._header(index, anchor, gap)
            start += known[key]
            stop = places[last]
            following = bisect.bisect_right(places, stop)
            gap = self.text[stop : places[following] if following < len(places) else None]
            if closing and gap.startswith(closing):
                stop += len(closing)
            else:
                if (key := ("after", shape(gap))) not in known:
                    known[key] = self._ending(index, marks[last], gap, closing, special)
                stop += known[key]
            spans.append((start, stop))
        return spans

    def _shaper(self) -> Callable[[str], str]:
        """What makes gaps equal that differ only in numbers and in the ids of calls."""
        ids = {str(call.get("id")) for message in self._given for call in message.get("tool_calls", ())}

        def blanked(word: re.Match[str]) -> str:
            return "0" * len(word[0]) if word[0] in ids or re.search(r"\d", word[0]) else word[0]

        return lambda gap: re.sub(r"[\w-]+", blanked, gap)

    def _after(self, mark: int | None, messages: list[Message], *, prompt: bool = False) -> str | None:
        """What follows the mark when only these messages are rendered."""
        try:
            text, places = self._rendered(messages, prompt=prompt)
        except BadEntryError:
            return None
        if mark is None:
            return text
        return text[places[mark] :] if mark in places else None

    def _header(self, index: int, anchor: int | None, gap: str) -> int:
        """How much of the gap before a reply is given to the model. It must learn the rest, such as a call's tags."""
        earlier = self._marked.messages[:index]
        usual = self._after(anchor, [*earlier, {"role": "assistant", "content": STAND_IN}])
        size = len(gap)
        if usual is not None:
            usual = usual.partition(STAND_IN)[0]
            size = shared(usual, gap)
            if size < len(usual) and (cut := _UNFINISHED_TAG.search(gap, 0, size)):
                size = cut.start()
        prompt = self._after(anchor, earlier, prompt=True) if earlier else None
        if prompt is None or not gap.startswith(prompt) or len(prompt) == size:
            return size
        if len(prompt) < size and gap[len(prompt) : size].isspace():
            return size
        return size if prompt == self._after(anchor, earlier) else len(prompt)

    def _ending(self, index: int, mark: int, gap: str, closing: str, special: re.Pattern[str]) -> int:
        """How much of the gap after a reply the model writes: what would also follow it if it were the last."""
        message = self._given[index]
        is_final = index == len(self._given) - 1
        ending = gap if is_final else self._after(mark, self._marked.messages[: index + 1]) or ""
        size = shared(ending, gap)
        if closing and closing in gap[:size]:
            return gap.index(closing) + len(closing)
        if size < len(ending):  # An earlier reply may end with another token than the last.
            for token in special.finditer(gap):
                if token.start() <= size < token.end():
                    return token.end()
        size = len(gap[:size].rstrip())
        content = "" if message.get("tool_calls") else message["content"]
        spaces = content[len(content.rstrip()) :]
        return size + len(spaces) if not closing and gap.startswith(spaces, size) else size
