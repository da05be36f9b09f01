"""The most that a chat request may hold, whatever the context. Past that it is refused before a template sees it."""

import json
from typing import Any

from mxla.data.chat.messages import Conversation
from mxla.inference.server.refusals import RefusalError

MOST_ENTRIES = 4096  # Of messages, of tools and of tool calls, each.
MOST_VALUES = 100_000  # JSON values at any depth, such as the parts of a content and the arguments of a call.
MOST_VARIABLE_CHARACTERS = 500_000  # Of chat_template_kwargs as JSON, with the tools.


def check_request(messages: list[Any], variables: dict[str, Any] | None) -> None:
    """Refuses what is too large as it was sent."""
    _at_most(MOST_ENTRIES, len(messages), "messages")
    _check_values([messages, variables])
    size = len(json.dumps(variables, ensure_ascii=False))
    _at_most(MOST_VARIABLE_CHARACTERS, size, "characters in chat_template_kwargs")


def check_conversation(conversation: Conversation) -> None:
    """Refuses what is too large once the JSON text in it has been parsed."""
    _at_most(MOST_ENTRIES, len(conversation.tools or ()), "tools")
    _at_most(MOST_ENTRIES, sum(len(message.get("tool_calls", ())) for message in conversation.messages), "tool calls")
    _check_values(vars(conversation))


def _check_values(tree: Any) -> None:
    values = [tree]
    for value in values:  # It grows meanwhile, up to the limit.
        if isinstance(value, dict | list):
            _at_most(MOST_VALUES, len(values) + len(value), "JSON values")
            values.extend(value.values() if isinstance(value, dict) else value)


def _at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise RefusalError(400, f"The conversation has more than {limit:,} {what}, which is the limit: shorten it.")
