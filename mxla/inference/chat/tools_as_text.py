"""Writes tools, calls and their results into the messages' texts, for a chat template that would leave them out."""

import dataclasses
import json

from mxla.data.chat.messages import Conversation, Message
from mxla.inference.chat.calls import Call
from mxla.inference.chat.markup import Markup

_INSTRUCTION = """You have these tools:
<tools>
{tools}
</tools>

To use a tool, reply in this format, and you will get its result:
{example}"""


def with_tools_as_text(conversation: Conversation, markup: Markup) -> Conversation:
    """Returns a conversation of which the template prints everything. What it prints by itself stays as it is."""
    messages = conversation.messages
    if not markup.prints_calls and any(message.get("tool_calls") for message in messages):
        messages = _with_calls_as_text(messages, markup)
    if not markup.prints_calls_beside_text:  # As DeepSeek's, to which reasoning is text too.
        messages = [
            _with_calls_in_content(x, markup) if x["content"] or "reasoning_content" in x else x for x in messages
        ]
    if markup.prints_tools or not conversation.tools:
        return dataclasses.replace(conversation, messages=messages)
    instruction = _INSTRUCTION.format(
        tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in conversation.tools),
        example=markup.calls.constrained.write([Call("tool_name", {"argument": "value"})]),
    )
    first, *later = messages
    if first["role"] == "system":
        messages = [first | {"content": f"{first['content']}\n\n{instruction}"}, *later]
    elif markup.takes_system:
        messages = [{"role": "system", "content": instruction}, *messages]
    else:
        messages = [first | {"content": f"{instruction}\n\n{first['content']}"}, *later]
    return dataclasses.replace(conversation, messages=messages, tools=None)


def _with_calls_as_text(messages: list[Message], markup: Markup) -> list[Message]:
    """Puts calls into their replies' contents, and makes each run of results one turn of the user."""
    written: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            earlier = [written.pop()["content"]] if previous.get("role") == "tool" else []
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            written.append({"role": "user", "content": "\n".join([*earlier, result])})
        else:
            written.append(_with_calls_in_content(message, markup))
    return written


def _with_calls_in_content(message: Message, markup: Markup) -> Message:
    message = dict(message)
    if calls := [Call(**call["function"]) for call in message.pop("tool_calls", ())]:
        message["content"] = f"{message['content']}\n{markup.calls.constrained.write(calls)}".lstrip("\n")
    return message
