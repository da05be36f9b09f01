"""What the server refuses, and its error replies in the format of OpenAI's API.

A chat request has size limits, whatever the context length. They are checked before the chat template runs.

A server that listens on loopback and has no API key also refuses web pages. A page in the user's browser can send
requests to loopback, and the `Origin` header then names its site. If the site makes its own name resolve to this
machine (DNS rebinding), the page can read the replies too, and `Host` has that name.
"""

import ipaddress
import json
import re
from collections.abc import Callable
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mxla.data.chat.messages import Conversation

_MAX_ENTRIES = 4096  # Applies separately to messages, tools and tool calls.
_MAX_JSON_VALUES = 100_000  # At any depth, such as the parts of a message's content and the arguments of a call.
_MAX_KWARGS_CHARACTERS = 500_000  # chat_template_kwargs as JSON, including the tools.
# A host with an optional port. Group 1 is an IPv6 address without its brackets, and group 2 a name or an IPv4 address.
_HOST = r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d*)?"
_HEADER_PATTERNS = {"Host": re.compile(_HOST), "Origin": re.compile(rf"https?://{_HOST}")}


class RefusalError(Exception):
    """An error for the client, with its HTTP `status` and JSON `body`. `param` names the field that is at fault."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        if status >= 500:
            error_type = "server_error"
        elif status == 429:
            error_type = "rate_limit_error"
        else:
            error_type = "invalid_request_error"
        self.status = status
        self.body: dict[str, Any] = {"error": {"message": message, "type": error_type, "param": param, "code": code}}


def check_chat_size(messages: list[Any], variables: dict[str, Any] | None) -> None:
    """Refuses a chat's messages and `chat_template_kwargs` (`variables`) if they are too large as they were sent."""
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


def is_loopback(host: str) -> bool:
    """Returns whether `host` is a loopback address, `localhost` or a name under it. No name is resolved."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def local_only(app: ASGIApp, name: str, count_refusal: Callable[[], object]) -> ASGIApp:
    """Wraps `app` so that a request gets a 403 if its `Host` or `Origin` is neither loopback nor `name`.

    `name` is the host that the server was told to listen on. `count_refusal` is called for each refused request.
    The wrapper cannot take ASGI's lifespan events, which have no headers, so `listening.py` turns those off.
    """

    def is_local(header: str, value: str) -> bool:
        match = _HEADER_PATTERNS[header].fullmatch(value.lower())
        if not match:
            return False
        host = match[1] or match[2]
        return is_loopback(host) or host == name.lower()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        for header in _HEADER_PATTERNS:
            if not all(is_local(header, value) for value in headers.getlist(header)):
                count_refusal()
                message = f"The {header} header names another site. Only a server with --api-key answers such requests."
                await JSONResponse(RefusalError(403, message).body, status_code=403)(scope, receive, send)
                return
        await app(scope, receive, send)

    return guarded
