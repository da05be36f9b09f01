"""Follows the texts of a conversation through a chat template: which of them it prints, and where the replies stand.

`ChatFormat` uses this to build the loss mask, and to refuse a template that drops a message. The conversation is
rendered once more, with *marks* (unique strings of digits) around each text. A mark is known by its number, and a
*place* is a character offset in the text without marks.

A *reply* is a message of the assistant, and the *generation prompt* is the text that opens one which the model is to
write. A *gap* is the template's own text between two messages' marks, such as `<|im_end|><|im_start|>assistant`. The
gap before a reply begins with its *header*, which has no loss, and the gap after it with its *ending*, which has. Few
gaps differ, and each kind is examined once, so the cost is linear in the messages.
"""

import bisect
import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from mxla.data.chat.control_tokens import KEYWORDS, new_tag
from mxla.data.chat.messages import REASONING_KEYS, TOOL_KEYS, BadEntryError, Conversation, Message
from mxla.data.chat.template import STAND_IN, USER_TURN, Template

_PREFIX = new_tag()  # Random digits that no text has.
_MARK = re.compile(rf"{_PREFIX}([0-9]{{8}})")  # Captures the mark's number, which `_mark` writes with eight digits.
# Matches the beginning of a tag such as `<tool_call>` or `[INST]` at the end of a text.
_UNFINISHED_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_REMEDY = "Remove it, or set --chat-template (data.chat_template) to one that prints it."


def common_prefix_length(one: str, other: str) -> int:
    """Returns the length of the two texts' common beginning."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


class _MarkSource(NamedTuple):
    """The text that a mark belongs to."""

    message: int  # The message's index, or -1 for a tool.
    required: str | None  # What the text is called, if the template must print it.


class TemplateTrace:
    """Renders a conversation with marks, and raises `BadEntryError` if the template loses a part of it.

    The conversation must have its calls, tools and reasoning in the form that the template takes (`Template.adapted`).
    `prompt` adds the generation prompt. The attribute `text` is the rendering with the marks removed again.
    """

    def __init__(self, template: Template, conversation: Conversation, *, prompt: bool) -> None:
        self._template = template
        self._prompt = prompt
        self._messages = conversation.messages
        self._first_question = dataclasses.replace(conversation, messages=[USER_TURN])
        self._sources: list[_MarkSource] = []
        replies = [index for index, message in enumerate(self._messages) if message["role"] == "assistant"]
        self._last_reply = max(replies, default=-1)
        messages = [self._marked_message(index, message) for index, message in enumerate(self._messages)]
        tools = conversation.tools and [self._marked_tool(tool) for tool in conversation.tools]
        self._marked = Conversation(messages, tools, conversation.variables)
        self.text, self._places = self._rendered(messages, prompt=prompt)
        for mark, source in enumerate(self._sources):
            if source.required and mark not in self._places:
                raise BadEntryError(f"the chat template leaves out {source.required}. {_REMEDY}")

    def _mark(self, source: _MarkSource) -> str:
        """Returns a new numbered mark that belongs to `source`."""
        self._sources.append(source)
        return f"{_PREFIX}{len(self._sources) - 1:08}"

    def _marked_text(self, text: str, source: _MarkSource) -> str:
        """Puts marks around each piece of a text between keywords such as `<think>`, which the template looks for."""
        pieces = KEYWORDS.split(text)
        for n in range(0, len(pieces), 2):  # The odd pieces are the keywords.
            if core := pieces[n].strip():
                before, _, after = pieces[n].partition(core)
                pieces[n] = f"{before}{self._mark(source)}{core}{self._mark(source)}{after}"
        return "".join(pieces)

    def _marked_values(self, value: Any, source: _MarkSource) -> Any:
        """Marks every string in a JSON value, but not the keys."""
        if isinstance(value, dict):
            return {key: self._marked_values(inner, source) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._marked_values(inner, source) for inner in value]
        return self._marked_text(value, source) if isinstance(value, str) else value

    def _marked_tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Marks a tool's name, or its type if it has no name."""
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._marked_tool(tool["function"])}
        key = "name" if "name" in tool else "type"
        return (
            tool | {key: self._marked_values(tool[key], _MarkSource(message=-1, required="the tools"))}
            if key in tool
            else tool
        )

    def _marked_call(self, call: dict[str, Any], index: int) -> dict[str, Any]:
        """Marks the name and the arguments of a tool call in message `index`."""
        if "function" in call:
            return call | {"function": self._marked_call(call["function"], index)}
        source = _MarkSource(index, f"the tool_calls of message {index + 1}")
        return call | {key: self._marked_values(call[key], source) for key in ("name", "arguments")}

    def _marked_message(self, index: int, message: Message) -> Message:
        """Marks a message's texts, each with whether the template must print it.

        Reasoning must be printed only in the last reply of a training example, and only if that reply is trained on.
        """
        content = message["content"] or ""
        calls = message.get("tool_calls")
        is_reply = message["role"] == "assistant"
        is_last = index == self._last_reply and not self._prompt
        role = message["role"][:40]
        text_source = _MarkSource(index, f"{'the text of ' if calls else ''}message {index + 1}, of the role `{role}`")
        # The text beside a tool call may be dropped from a prompt, and from an earlier reply if the template takes it
        # for reasoning.
        if calls and content and (self._prompt or (not is_last and self._template.prints_text_of_last_call)):
            text_source = _MarkSource(index, required=None)
        is_last_and_trained = is_last and message.get("weight", 1) != 0
        thought_source = _MarkSource(index, f"the reasoning of message {index + 1}" if is_last_and_trained else None)
        marked = dict(message)
        # The same reasoning may stand under several keys, of which a template prints one. So they share their marks.
        thoughts: dict[str, str] = {}
        for key in REASONING_KEYS:
            if thought := message.get(key):
                if thought not in thoughts:
                    thoughts[thought] = self._marked_text(thought, thought_source)
                marked[key] = thoughts[thought]
        if is_reply and "</think>" in content:
            thought, tag, answer = content.rpartition("</think>") if self._prompt else content.partition("</think>")
            if not (self._prompt or content.lstrip().startswith("<think>") or self._prompt_opens_reasoning):
                thought_source = _MarkSource(index, f"the text before `</think>` in message {index + 1}")
            marked["content"] = (
                self._marked_text(thought, thought_source) + tag + self._marked_text(answer, text_source)
            )
        elif content:
            marked["content"] = self._marked_text(content, text_source)
        for key in TOOL_KEYS:
            if isinstance(message.get(key), str):
                marked[key] = self._marked_text(message[key], _MarkSource(index, f"the `{key}` of message {index + 1}"))
        if calls:
            marked["tool_calls"] = [self._marked_call(call, index) for call in calls]
        elif is_reply and marked == message:  # A reply with no text to mark still needs a mark to be found by.
            end = len(content.rstrip())
            marked["content"] = content[:end] + self._mark(_MarkSource(index, required=None)) + content[end:]
        return marked

    @functools.cached_property
    def _prompt_opens_reasoning(self) -> bool:
        """Whether the generation prompt ends with `<think>`, so that a reply begins inside its reasoning."""
        try:
            return self._template.render(self._first_question, prompt=True).rstrip().endswith("<think>")
        except BadEntryError:
            return False

    def _rendered(self, messages: list[Message], *, prompt: bool = False) -> tuple[str, dict[int, int]]:
        """Returns the text without marks, and where each mark first stood, in the order of the text."""
        pieces = _MARK.split(self._template.render(dataclasses.replace(self._marked, messages=messages), prompt=prompt))
        places: dict[int, int] = {}
        place = 0
        for before, mark in zip(pieces[::2], pieces[1::2], strict=False):
            place += len(before)
            places.setdefault(int(mark), place)
        return "".join(pieces[::2]), places

    def replies(self, indices: list[int], closing: str, special: re.Pattern[str]) -> list[tuple[int, int]] | None:
        """Returns the span of each of these replies, with what ends its turn, or None if one is not found.

        `closing` is the text that usually ends a reply, and `special` matches the special tokens.
        """
        marks = list(self._places)
        places = list(self._places.values())
        orders_by_message: dict[int, list[int]] = {}  # Each message's marks, as indices into `marks`.
        for order, mark in enumerate(marks):
            orders_by_message.setdefault(self._sources[mark].message, []).append(order)
        if not all(index in orders_by_message for index in indices):
            return None
        normalized = self._gap_normalizer()
        # How far into a gap the reply begins or ends, by "before" or "after" and the gap's normalized text.
        lengths_by_gap: dict[tuple[str, str], int] = {}
        spans = []
        for index in indices:
            first, last = orders_by_message[index][0], orders_by_message[index][-1]
            anchor = marks[first - 1] if first else None
            start = places[first - 1] if first else 0
            gap = self.text[start : places[first]]
            if (key := ("before", normalized(gap))) not in lengths_by_gap:
                lengths_by_gap[key] = self._header_length(index, anchor, gap)
            start += lengths_by_gap[key]
            stop = places[last]
            following = bisect.bisect_right(places, stop)
            gap = self.text[stop : places[following] if following < len(places) else None]
            if closing and gap.startswith(closing):
                stop += len(closing)
            else:
                if (key := ("after", normalized(gap))) not in lengths_by_gap:
                    lengths_by_gap[key] = self._ending_length(index, marks[last], gap, closing, special)
                stop += lengths_by_gap[key]
            spans.append((start, stop))
        return spans

    def _gap_normalizer(self) -> Callable[[str], str]:
        """Returns a function that makes gaps equal which differ only in numbers and call ids."""
        ids = {str(call.get("id")) for message in self._messages for call in message.get("tool_calls", ())}

        def blanked(word: re.Match[str]) -> str:
            return "0" * len(word[0]) if word[0] in ids or re.search(r"\d", word[0]) else word[0]

        return lambda gap: re.sub(r"[\w-]+", blanked, gap)

    def _text_after(self, mark: int | None, messages: list[Message], *, prompt: bool = False) -> str | None:
        """Returns the text after the mark when only these messages are rendered, or None if that fails.

        With `mark=None` it returns the whole text.
        """
        try:
            text, places = self._rendered(messages, prompt=prompt)
        except BadEntryError:
            return None
        if mark is None:
            return text
        return text[places[mark] :] if mark in places else None

    def _header_length(self, index: int, anchor: int | None, gap: str) -> int:
        """Returns how many characters of the gap before reply `index` are its header, which has no loss.

        The model must learn the rest, such as the tags of a tool call. `anchor` is the mark at which the gap begins,
        or None at the start of the text.
        """
        earlier = self._marked.messages[:index]
        # First, the header is what the gap shares with the gap before a plain reply.
        usual = self._text_after(anchor, [*earlier, {"role": "assistant", "content": STAND_IN}])
        size = len(gap)
        if usual is not None:
            usual = usual.partition(STAND_IN)[0]
            size = common_prefix_length(usual, gap)
            # The two may part within a tag, as `<tool_call>` and `<think>` do. The header must not take half of it.
            if size < len(usual) and (cut := _UNFINISHED_TAG.search(gap, 0, size)):
                size = cut.start()
        # A generation prompt is what the model gets when it is served, so where the template has one, that decides.
        prompt = self._text_after(anchor, earlier, prompt=True) if earlier else None
        if prompt is None or not gap.startswith(prompt) or len(prompt) == size:
            return size
        if len(prompt) < size and gap[len(prompt) : size].isspace():
            return size  # White space between the generation prompt and the reply stays in the header.
        has_generation_prompt = prompt != self._text_after(anchor, earlier)
        return len(prompt) if has_generation_prompt else size

    def _ending_length(self, index: int, mark: int, gap: str, closing: str, special: re.Pattern[str]) -> int:
        """Returns how many characters of the gap after reply `index` the model must write to end its turn.

        They are those that also follow the reply when it is the last message. `mark` is the reply's last mark.
        """
        message = self._messages[index]
        is_final = index == len(self._messages) - 1
        ending = gap if is_final else self._text_after(mark, self._marked.messages[: index + 1]) or ""
        size = common_prefix_length(ending, gap)
        if closing and closing in gap[:size]:
            return gap.index(closing) + len(closing)
        if size < len(ending):  # An earlier reply may end with another token than the last.
            for token in special.finditer(gap):
                if token.start() <= size < token.end():
                    return token.end()
        size = len(gap[:size].rstrip())
        # The last mark stands before the content's trailing white space, so that lies in the gap. Where no text closes
        # a reply, it is counted too, if the template has printed it.
        content = "" if message.get("tool_calls") else message["content"]
        spaces = content[len(content.rstrip()) :]
        return size + len(spaces) if not closing and gap.startswith(spaces, size) else size
