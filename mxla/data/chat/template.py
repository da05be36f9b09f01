"""Renders a Jinja chat template as transformers' `apply_chat_template` does.

Templates differ in the form that they expect of tool calls, tool definitions and reasoning. `Template` finds that form
by rendering small trial conversations, and converts real ones to it. `conversations.py` uses it to render chats.

A reply is a message of the assistant. Its reasoning stands either in its content, between `<think>` and `</think>`, or
under one of the `REASONING_KEYS`. The generation prompt is the text that opens a reply which the model is to write.
A *bare* tool or tool call is one without OpenAI's wrapper, `{"type": "function", "function": ...}`.

`TAG` is a string of random digits. Put inside a control token such as `</think>`, it hides that token from the
template. It is taken out of the rendered text before tokenizing.
"""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import jinja2.meta
import jinja2.sandbox

from mxla.data.chat.control_tokens import TAG
from mxla.data.chat.messages import REASONING_KEYS, BadEntryError, Conversation, Message
from mxla.errors import InputError

# Stands for a reply's content in a trial. It is framed by private-use characters, which no template's filter changes.
STAND_IN = "\ue000reply\ue001"
USER_TURN: Message = {"role": "user", "content": "Hi"}
_DATE = datetime.date(2024, 7, 26)  # For templates that print today's: the tokens must not change overnight.
_PROBE, _VALUE = "probe4711", "value4711"  # Words that show whether a trial's text was printed.
_THOUGHT = re.compile(r"\s*(?:<think>)?(.*?)</think>\n*(.*)", re.DOTALL)  # Captures the reasoning and the answer.
_TOOL = {
    "name": _PROBE,
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]},
}


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _as_parts(text: str) -> list[dict[str, str]]:
    """Splits a message's text at each `<image>` into the list of parts that multimodal templates take."""
    pieces = re.split(r"\n?(<image>)\n?", text)
    return [
        {"type": "image"} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece
    ]


def _reply(content: str | None, **fields: Any) -> Message:
    return {"role": "assistant", "content": content, **fields}


class Template:
    """A compiled chat template. Its conventions are found by rendering small trial conversations.

    `tokens` are the variables `eos_token`, `bos_token` and their like. `needs_tools` is for a template that renders
    only if it is given tools: every trial then has one.
    """

    def __init__(self, source: str, tokens: dict[str, str], *, needs_tools: bool = False) -> None:
        self.source = source
        self._tokens = tokens
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        # `{% generation %}` is transformers' own tag. It prints its body unchanged, and so does `{% if true %}`.
        source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
        source = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source)
        self._functions = {"raise_exception": _refuse, "strftime_now": _DATE.strftime}
        try:
            self._tree = sandbox.parse(source)
            self._compiled = sandbox.from_string(source, tokens | self._functions)
            self.takes_parts = False  # For the trials below, which call `render`.
            self._tools = [self._as_tool(_TOOL)] if needs_tools else None
            trial = Conversation([USER_TURN, _reply(STAND_IN)], self._tools)
            # Some templates, such as LLaVA's, read a content only as a list of parts.
            self.takes_parts = STAND_IN not in self._trial(trial.messages[1:])
            self.sample_text = self.render(trial)
        except (jinja2.TemplateError, BadEntryError) as error:
            raise InputError(f"The chat template cannot be used: {error}") from None
        if STAND_IN not in self.sample_text:
            raise InputError("The chat template does not print an assistant's `content`: give another.")

    def render(self, conversation: Conversation, *, prompt: bool = False) -> str:
        """Renders the conversation. `prompt` is transformers' `add_generation_prompt`.

        Tool calls, tools and reasoning are passed on as they are, so call `adapted` first to convert them. Any error in
        the template becomes a `BadEntryError`.
        """
        messages = conversation.messages
        if self.takes_parts:
            messages = [message | {"content": _as_parts(message["content"] or "")} for message in messages]
        inputs = {"messages": messages, "tools": conversation.tools, "add_generation_prompt": prompt}
        try:
            return self._compiled.render(conversation.variables | inputs)
        except Exception as error:  # A template is a program, and can raise anything.
            why = str(error).replace(TAG, "")[:500]
            raise BadEntryError(f"the chat template refuses this conversation: {why}") from None

    def require_variables(self, variables: dict[str, Any]) -> None:
        """Refuses a variable that has a value but that the template never reads."""
        for name, value in variables.items():
            if name not in self._variables and value not in ("", [], {}):
                known = ", ".join(sorted(self._variables)) or "none"
                raise BadEntryError(f"the chat template does not read the variable {name[:40]!r}. It reads: {known}.")

    @functools.cached_property
    def _variables(self) -> set[str]:
        """The variables that the template reads, besides those that every template is given."""
        standard = {"messages", "tools", "add_generation_prompt", "bos_token", *self._tokens, *self._functions}
        return jinja2.meta.find_undeclared_variables(self._tree) - standard

    def adapted(self, conversation: Conversation, *, prompt: bool) -> Conversation:
        """Returns the conversation with its tool calls, tools and reasoning in the form that this template takes.

        With `prompt`, a generation prompt will follow it. Otherwise it is a training example, whose last reply keeps
        its reasoning. Variables that the template never reads are dropped.
        """
        messages = [self._with_calls(self._with_reasoning(message)) for message in conversation.messages]
        if not prompt and messages[-1]["role"] == "assistant" and "</think>" in (messages[-1]["content"] or ""):
            messages[-1] = self._with_reasoning_kept(messages[-1])
        tools = conversation.tools and [
            tool.get("function", tool) if self._takes_bare_tools else tool for tool in conversation.tools
        ]
        variables = {name: value for name, value in conversation.variables.items() if name in self._variables}
        return Conversation(messages, tools, variables)

    def _trial(self, messages: Sequence[Message], tools: Any = None, *, prompt: bool = False) -> str:
        """Renders a user's turn followed by these messages. Returns "" if the template refuses them."""
        try:
            return self.render(Conversation([USER_TURN, *messages], tools or self._tools), prompt=prompt)
        except BadEntryError:
            return ""

    def _as_tool(self, function: dict[str, Any]) -> dict[str, Any]:
        return function if self._takes_bare_tools else {"type": "function", "function": function}

    @functools.cached_property
    def _takes_bare_tools(self) -> bool:
        """Whether a tool must be the function itself, without OpenAI's wrapper around it."""
        wrapped, bare = (self._trial([], [tool]) for tool in ({"type": "function", "function": _TOOL}, _TOOL))
        return _PROBE in bare and _PROBE not in wrapped

    def _with_calls(self, message: Message) -> Message:
        """Returns the message with its tool calls in the template's form."""
        if "tool_calls" not in message:
            return message
        empty, respell = self._call_spelling
        return message | {"content": message["content"] or empty, "tool_calls": [*map(respell, message["tool_calls"])]}

    @functools.cached_property
    def _call_spelling(self) -> tuple[str | None, Callable[[dict[str, Any]], dict[str, Any]]]:
        """The `content` ("" or None) for a reply with only tool calls, and the function that converts a tool call.

        They are the first combination under which the template prints both a call's name and its arguments. If there
        is none, the content is "" and calls stay as they are.
        """
        for empty, bare, as_text in itertools.product(("", None), (False, True), (False, True)):
            respell = functools.partial(_call_in_form, bare=bare, as_text=as_text)
            message = _reply(empty, tool_calls=[respell(_probe_call(_VALUE))])
            for text in (self._trial([message]), self._trial([message], [self._as_tool(_TOOL)])):
                prints_python_repr = "{'a':" in text  # Of the arguments of `_probe_call`, where JSON is wanted.
                if _PROBE in text and _VALUE in text and not prints_python_repr:
                    return empty, respell
        return "", dict  # `dict` merely copies a call.

    @functools.cached_property
    def drops_arguments(self) -> bool:
        """Whether the template prints only a call's name, and not its arguments."""
        text = self._trial([self._with_calls(_reply("", tool_calls=[_probe_call(_VALUE)]))])
        return _PROBE in text and _VALUE not in text

    @functools.cached_property
    def prints_text_of_last_call(self) -> bool:
        """Whether the template prints the text beside a call in the last reply.

        If such a template leaves out the text beside an earlier call, it takes that for reasoning, as gpt-oss's does.
        """
        return STAND_IN in self._trial([self._with_calls(_reply(STAND_IN, tool_calls=[_probe_call("1")]))])

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message from which the template prints reasoning, or None."""
        return next((key for key in REASONING_KEYS if _PROBE in self._trial([_reply("Yes", **{key: _PROBE})])), None)

    @functools.cached_property
    def _needs_reasoning_apart(self) -> bool:
        """Whether a `<think>` block must move from a reply's content to `reasoning_key`.

        It must if the template would take the block for part of the answer: it never mentions the tags, or it prints a
        second `</think>` of its own.
        """
        closings = self._trial([_reply(f"<think>{_PROBE}</think>Yes")]).count("</think>")
        return bool(self.reasoning_key) and ("think>" not in self.source or closings > 1)

    def _with_reasoning(self, message: Message) -> Message:
        """Moves a reply's reasoning under the template's key or, if it has only tags, into the content."""
        if message["role"] != "assistant":
            return message
        message = dict(message)
        content = message["content"]
        thought = message.pop("reasoning_content", None)
        has_tags = "think>" in self.source
        match = _THOUGHT.fullmatch(content) if "</think>" in content else None
        if match and thought is None and content.lstrip().startswith("<think>") and self._needs_reasoning_apart:
            thought = match[1].strip("\n")
            content = match[2]
        if thought is None:
            return message
        if self.reasoning_key:
            return message | {"content": content, self.reasoning_key: thought}
        if has_tags and not match:
            return message | {"content": f"<think>\n{thought}\n</think>\n\n{content}"}
        return message | dict.fromkeys(REASONING_KEYS, thought)  # A variable may yet make the template print it.

    def _with_reasoning_kept(self, reply: Message) -> Message:
        """Protects the last reply's reasoning from a template that cuts it, as DeepSeek-R1's does.

        `TAG` hides `</think>` from the template, so the reply is printed as the model writes it.
        """
        opening = self._opening_of_cut_reasoning
        match = _THOUGHT.fullmatch(reply["content"])
        if opening is None or match is None:
            return reply
        content = reply["content"]
        if opening:  # The reply must begin exactly as the generation prompt ends, in place of its own `<think>`.
            content = opening + content[match.start(1) :].lstrip("\n")
        return reply | {"content": content.replace("</think>", f"<{TAG}/think>")}

    @functools.cached_property
    def _opening_of_cut_reasoning(self) -> str | None:
        """The `<think>` with which the generation prompt ends, or "" if it has none.

        None if the template keeps the reasoning, or if a reply would not follow that prompt.
        """
        if _PROBE in self._trial([_reply(f"<think>{_PROBE}</think>Yes")]):
            return None
        prompt = self._trial([], prompt=True)
        opening = match[0] if (match := re.search(r"<think>\s*\Z", prompt)) else ""
        follows = self._trial([_reply(opening + _PROBE)]).startswith(prompt + _PROBE)
        return opening if follows and not prompt.rstrip().endswith("</think>") else None


def _probe_call(value: str) -> dict[str, Any]:
    """Returns a tool call for a trial. Its id has nine letters and digits, as Mistral's templates demand."""
    return {"id": "a1b2c3d4e", "type": "function", "function": {"name": _PROBE, "arguments": {"a": value}}}


def _call_in_form(call: dict[str, Any], *, bare: bool, as_text: bool) -> dict[str, Any]:
    """Returns a tool call without its `function` wrapper if `bare`, and with JSON text arguments if `as_text`."""
    function = call["function"]
    if as_text and not isinstance(function["arguments"], str):
        function = function | {"arguments": _to_json(function["arguments"], default=str)}
    others = {key: value for key, value in call.items() if key != "function"}
    return others | (function if bare else {"function": function})
