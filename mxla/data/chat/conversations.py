"""Turns a conversation into the tokens that a model is trained on or prompted with.

`ChatFormat` is like transformers' `apply_chat_template`, but also finds the *spans* (start, stop) of the assistant's
replies, which make the loss mask, and refuses a template that loses a part of the conversation. A template is an
arbitrary Jinja program, so its habits are found by rendering trial conversations, in which `STAND_IN` is a reply's
recognizable text. Throughout, `prompt=True` is transformers' `add_generation_prompt`.

A conversation's `variables` are its `chat_template_kwargs`. A *control token*, such as `<|im_end|>`, may come only from
the template. Where a message spells one out, the text from `prompt` and `example` has a tag of random digits in it, so
that text must go through `encode`, which removes the tags, and not straight to the tokenizer.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

from mxla.data.chat.control_tokens import TAG, ControlTokens, new_tag, untagged
from mxla.data.chat.messages import BadEntryError, Conversation, Message, with_tool_keys_moved
from mxla.data.chat.template import STAND_IN, USER_TURN, Template
from mxla.data.chat.tracing import TemplateTrace, common_prefix_length
from mxla.data.tokenizers.chat_templates import templates_of
from mxla.data.tokenizers.tokenizer import TextSpan, Tokenizer
from mxla.errors import InputError

__all__ = ["BadEntryError", "ChatFormat"]


# Jinja that joins a content's list of parts into one text, for a template that takes only texts.
_JOIN_PARTS = (
    "{% set joined = namespace(messages=[]) %}{% for message in messages %}{% set text %}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>\\n' }}{% endfor %}{% endif %}{% endset %}"
    "{% set joined.messages = joined.messages + [dict(message, content=text)] %}{% endfor %}"
    "{% set messages = joined.messages %}"
)
# A reply and a tool call for trial conversations.
_REPLY: Message = {"role": "assistant", "content": "Yes"}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "add", "arguments": {}}}


class ChatFormat:
    """Renders and encodes conversations with the tokenizer's chat template of this `name`.

    As in transformers, a conversation with tools takes the template named `tool_use`, if there is one. The caller must
    switch to it with `for_conversation`.

    The constructor raises `InputError` if the tokenizer has no usable template of this name. `prompt` and `example`
    raise `BadEntryError` for a conversation that the template refuses, or of which it would lose a part.
    """

    def __init__(self, tokenizer: Tokenizer, name: str = "default") -> None:
        self._tokenizer = tokenizer
        self._sources = templates_of(tokenizer)
        if name not in self._sources:
            only = f" but {', '.join(self._sources)}" if self._sources else ""
            raise InputError(
                f"The data holds conversations, but the tokenizer has no chat template{only}: use an instruction "
                "model's tokenizer, or set --chat-template (data.chat_template) to a Jinja file or `plain`."
            )
        # The template's variables such as `bos_token`: each special token's text by its role (`TokenizerDescription`).
        tokens = {"eos_token": tokenizer.end_token, **tokenizer.description.get("named_tokens", {})}
        self._template = Template(self._sources[name], tokens, needs_tools=name == "tool_use")
        self._is_printed = functools.lru_cache(64)(self._prints)
        self._special = re.compile("|".join(map(re.escape, sorted({tokenizer.end_token, *tokenizer.special}))))
        # `sample_text` is a rendered user's turn and a reply of `STAND_IN`.
        tail = self._template.sample_text.rpartition(STAND_IN)[2]
        match = self._special.search(tail)
        # What ends a reply: the text after it, up to and including its first special token.
        self.closing = tail[: match.end()] if match else tail.rstrip()
        ids, _ = tokenizer.encode_spans(self.closing, [])
        # The token with which a model ends its reply. Ordinary text counts as one only if it is a single token.
        self.stop = ids[-1] if match or len(ids) == 1 else None

    def for_conversation(self, conversation: Conversation) -> "ChatFormat":
        """Returns the format that renders this conversation: `tool_use` if it has tools, or else this one."""
        if "tool_use" in self._sources and with_tool_keys_moved(conversation, self._is_printed).tools:
            return self._with_tools
        return self

    @functools.cached_property
    def _with_tools(self) -> "ChatFormat":
        return ChatFormat(self._tokenizer, "tool_use")

    @functools.cached_property
    def _control(self) -> ControlTokens:
        """The tokens that only a template may produce, such as `<|im_end|>`.

        They are found in the templates' sources and in some trial renderings.
        """
        ends = [self._tokenizer.end_token, *self._special.findall(self.closing)]
        # A template may build its tags from the roles, so that its source does not spell them.
        calling = _REPLY | {"content": "", "tool_calls": [_CALL]}
        trials = [[USER_TURN], [USER_TURN | {"role": "system"}, USER_TURN]]
        for role in ("tool", "ipython", "environment"):
            result = USER_TURN | {"role": role, "tool_call_id": _CALL["id"]}
            trials += [[USER_TURN, calling, result], [USER_TURN, _REPLY, result]]
        printed = [
            *self._sources.values(),
            self._template.sample_text,
            *(self.trial(messages, prompt=True) for messages in trials),
        ]
        return ControlTokens(self._tokenizer, " ".join(printed), ends)

    def trial(self, messages: list[Message], functions: Any = None, *, prompt: bool = False) -> str:
        """Renders the messages with these tools or else with one. Returns "" if the template refuses both."""
        function = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
        for tools in (functions, [function]):
            with contextlib.suppress(BadEntryError):
                conversation = self._template.adapted(Conversation.of(messages, tools), prompt=prompt)
                return self._template.render(conversation, prompt=prompt).replace(TAG, "")
        return ""

    def _prints(self, role: str, key: str) -> bool:
        """Whether the template prints this key of a message, as Phi-4-mini's does a system message's `tools`."""
        message = {"role": role, "content": "Hi", key: "probe4711"}  # Any text that a template does not print itself.
        around = {"system": [message, USER_TURN], "user": [message], "assistant": [USER_TURN, message]}
        return message[key] in self.trial(around.get(role, [USER_TURN, _REPLY, message]))

    def taking_parts(self) -> str:
        """Returns the template's source, changed so that a content may be a list of texts and images."""
        source = self._template.source
        return source if self._template.takes_parts or source.startswith(_JOIN_PARTS) else _JOIN_PARTS + source

    def render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        """Renders the messages exactly as they are, like transformers' `apply_chat_template`."""
        return self._template.render(Conversation(messages, tools), prompt=prompt)

    def prompt(self, conversation: Conversation, *, opens_reply: bool = True) -> str:
        """Returns the text up to the next reply, for `encode`. `opens_reply` is `add_generation_prompt`."""
        conversation = self._prepared(conversation, prompt=opens_reply)
        text = self._template.render(conversation, prompt=opens_reply)
        TemplateTrace(self._template, conversation, prompt=opens_reply)  # Raises if the template leaves something out.
        return text

    def unfinished(self, conversation: Conversation) -> str:
        """Returns the text up to the end of the last message's content, as `continue_final_message` does.

        A template that trims a content has its last white space left out.
        """
        *earlier, last = conversation.messages
        mark = new_tag()
        marked = dataclasses.replace(conversation, messages=[*earlier, last | {"content": f"{last['content']}{mark} "}])
        text, is_printed, rest = self.prompt(marked, opens_reply=False).rpartition(mark)
        if not is_printed or last.get("tool_calls"):
            raise BadEntryError("only a message that ends with its content can be continued.")
        return text if rest.startswith(" ") else text.rstrip()

    def example(self, conversation: Conversation, first: int = 0) -> tuple[str, list[TextSpan]]:
        """Returns a training example's text for `encode`, and the span of each trained reply from message `first` on.

        A span counts characters, and includes what ends the reply's turn.
        """
        conversation = self._prepared(conversation, prompt=False)
        text = self._template.render(conversation)
        # The trace renders again with marks around each text. Its spans hold only if the marks changed nothing else.
        trace = TemplateTrace(self._template, conversation, prompt=False)
        indices = _trained_replies(conversation.messages, first)
        if conversation.variables and indices:
            self._require_served_prompt(conversation, indices[-1], text)
        spans = trace.replies(indices, self.closing, self._special) if trace.text == text else None
        return self.replies(conversation, first) if spans is None else (text, spans)

    def encode(self, text: str, spans: Sequence[TextSpan] = ()) -> tuple[list[int], list[TextSpan]]:
        """Returns the ids and token spans of a `prompt` or `example`. Only the template makes control tokens."""
        # `quoted` has the places of the control tokens that messages spell out, which stay ordinary text.
        text, spans, quoted = untagged(text, spans)
        return self._tokenizer.encode_chat(text, spans, quoted, self._control.ids)

    def _prepared(self, conversation: Conversation, *, prompt: bool) -> Conversation:
        """Checks a conversation against the template, and returns it tagged and in the form that the template takes."""
        conversation = with_tool_keys_moved(conversation, self._is_printed)
        self._template.require_variables(conversation.variables)
        for number, message in enumerate(conversation.messages, 1):
            has_arguments = any(call["function"]["arguments"] for call in message.get("tool_calls", ()))
            if has_arguments and self._template.drops_arguments:
                raise BadEntryError(
                    f"the chat template leaves out the arguments of the tool_calls of message {number}. "
                    "Set --chat-template (data.chat_template) to one that prints them."
                )
        return self._template.adapted(self._control.tagged(conversation), prompt=prompt)

    def _require_served_prompt(self, conversation: Conversation, index: int, text: str) -> None:
        """Refuses a template variable that changes the generation prompt, but not the text that is trained on.

        `index` is the message of that reply, and `text` is the whole conversation as it is rendered for training.
        """
        earlier = conversation.messages[:index] or [USER_TURN]
        served = self._template.render(dataclasses.replace(conversation, messages=earlier), prompt=True)
        if text.startswith(served):
            return
        for name in conversation.variables:
            others = {key: value for key, value in conversation.variables.items() if key != name}
            without = dataclasses.replace(conversation, variables=others)
            prompt = self._template.render(dataclasses.replace(without, messages=earlier), prompt=True)
            if prompt != served and self._template.render(without) == text:
                raise BadEntryError(
                    f"with the variable {name!r}, the chat template asks for a reply with {served[-60:]!r}, but "
                    f"leaves that out before message {index + 1}. Remove the variable, or change the reply or template."
                )

    def replies(self, conversation: Conversation, first: int = 0) -> tuple[str, list[TextSpan]]:
        """Returns the text and the spans of the trained replies, as `example` does, but takes the messages as they are.

        Each reply is found by rendering again with `STAND_IN` in its place, and seeing where the text changes. This is
        for `data.reader_version=1`, and for templates whose output the marks of a `TemplateTrace` would change.
        """

        def render(messages: list[Message], *, prompt: bool = False) -> str:
            return self._template.render(dataclasses.replace(conversation, messages=messages), prompt=prompt)

        messages = conversation.messages
        text = render(messages)
        spans = []
        for index in _trained_replies(messages, first):
            earlier, message, later = messages[:index], messages[index], messages[index + 1 :]
            if message.get("tool_calls"):
                silent = {key: value for key, value in message.items() if key != "tool_calls"}
                if render([*earlier, silent | {"content": message["content"] or ""}, *later]) == text:
                    raise BadEntryError(f"the chat template leaves out the tool_calls of message {index + 1}.")
            stand_in = {"role": "assistant", "content": STAND_IN}
            before, is_printed, after = render([*earlier, stand_in, *later]).partition(STAND_IN)
            if not is_printed:
                raise BadEntryError(f"the chat template leaves out message {index + 1}, a reply.")
            start = common_prefix_length(before, text)
            stop = len(text) - common_prefix_length(after[::-1], text[start:][::-1])
            if earlier:  # The model must also learn what stands between the generation prompt and the reply.
                prompt = render(earlier, prompt=True)
                # The last condition is false for a template that has no generation prompt.
                ends_before_reply = len(prompt) < start and text.startswith(prompt) and prompt != render(earlier)
                if prompt and ends_before_reply and text[len(prompt) : start].strip():
                    start = len(prompt)
            if text.startswith(self.closing, stop):
                stop += len(self.closing)
            elif special := self._special.match(text, stop) or self._special_around(text, stop):
                stop = special.end()
            spans.append((start, stop))
        return text, spans

    def _special_around(self, text: str, place: int) -> re.Match[str] | None:
        """Returns the special token that lies across this place in the text, if any.

        A reply's span can stop inside one if the template ends a tool call with another token than a plain reply.
        """
        nearby = self._special.finditer(text, max(place - 64, 0), place + 64)  # No token is expected to be longer.
        return next((match for match in nearby if match.start() < place < match.end()), None)


def _trained_replies(messages: list[Message], first: int) -> list[int]:
    """Returns the indices of the replies from message `first` on that have a loss, which `"weight": 0` turns off."""
    replies = (index for index in range(first, len(messages)) if messages[index]["role"] == "assistant")
    return [index for index in replies if messages[index].get("weight", 1) != 0]
