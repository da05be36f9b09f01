"""Size limits on a chat request, whatever the context length. They are checked before the chat template runs."""

import json
from typing import Any

from mxla.data.chat.messages import Conversation
from mxla.inference.server.refusals import RefusalError

_MAX_ENTRIES = 4096  # Applies separately to messages, tools and tool calls.
_MAX_JSON_VALUES = 100_000  # At any depth, such as the parts of a message's content and the arguments of a call.
_MAX_KWARGS_CHARACTERS = 500_000  # chat_template_kwargs as JSON, including the tools.


def check_request(messages: list[Any], variables: dict[str, Any] | None) -> None:
    """Refuses messages and template variables that are too large as the client sent them."""
    _require_at_most(_MAX_ENTRIES, len(messages), "messages")
    _check_json_values([messages, variables])
    size = len(json.dumps(variables, ensure_ascii=False))
    _require_at_most(_MAX_KWARGS_CHARACTERS, size, "characters in chat_template_kwargs")


def check_conversation(conversation: Conversation) -> None:
    """Refuses a conversation that is too large once the JSON strings in it, such as a call's arguments, are parsed."""
    _require_at_most(_MAX_ENTRIES, len(conversation.tools or ()), "tools")
    num_tool_calls = sum(len(message.get("tool_calls", ())) for message in conversation.messages)
    _require_at_most(_MAX_ENTRIES, num_tool_calls, "tool calls")
    _check_json_values(vars(conversation))


def _check_json_values(tree: Any) -> None:
    """Counts nested values breadth first, and refuses the tree as soon as the count would pass the limit."""
    values = [tree]
    for value in values:  # The loop also visits what it appends.
        if isinstance(value, dict | list):
            _require_at_most(_MAX_JSON_VALUES, len(values) + len(value), "JSON values")
            values.extend(value.values() if isinstance(value, dict) else value)


def _require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise RefusalError(400, f"The conversation has more than {limit:,} {what}, which is the limit: shorten it.")
