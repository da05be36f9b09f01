"""Normalizes the many dataset formats of messages, tools and calls into one form: OpenAI's.

Tokenizing fine-tuning data and answering chat requests both use it, before the chat template renders a conversation. A
row is one example of a dataset, and a cell is one of its values, which CSV or Parquet may hold as JSON text. A turn is
a message as the dataset spells it: with `role` and `content`, or with ShareGPT's `from` and `value`. A reply is a
message of the assistant, and only replies are trained on.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

# A message in OpenAI's format: `role` and `content`, and optionally `tool_calls`, `reasoning_content` and `weight`.
# Any other key of the dataset's is passed on, since a chat template may read it.
type Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
TOOL_KEYS = ("tools", "functions", "function_calls")  # Keys of a message. Some templates print them from there.
# Other names for the standard roles. Those in `_FURTHER_ROLES` are not translated under mxla 0.1's rules.
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bot", "model", "bard", "bing"), "assistant"
)
_FURTHER_ROLES = {"developer": "system", "function": "tool", "function_response": "tool"}
_BLOCK_KEYS = ("reasoning_details", "thinking_blocks")  # Reasoning as lists of blocks: OpenRouter's and LiteLLM's.
# The flags by which datasets say whether one message is trained on. `row_parts.py` reads those of a whole row.
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale")  # 1 means trained. On a message that is no reply, it is ignored.
# True means trained, which is refused on a message that is no reply.
_TRAIN_KEYS = ("train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "label")
_MASK_KEYS = ("mask", "masked")  # True means not trained.
_PARTIAL_KEYS = ("train_detail", "training_detail")  # They select parts of a message, and are refused.


class BadEntryError(ValueError):
    """One entry of a dataset, or one request, is wrong. Others may be fine, so it can be skipped."""


@dataclasses.dataclass(frozen=True)
class Conversation:
    """All that a chat template is given.

    A message's reasoning is its `reasoning_content`, and a reply with `weight` 0 is left out of the loss.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None  # Each tool's JSON schema, as in OpenAI's API.
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)  # Hugging Face's `chat_template_kwargs`.

    @classmethod
    def of(cls, messages: list[Message], tools: Any = None, variables: Any = None) -> "Conversation":
        """Builds a conversation from tools and variables as a row or a request gives them, maybe as JSON text."""
        variables = from_json(variables, "chat_template_kwargs") or {}
        if not isinstance(variables, dict):
            raise BadEntryError('chat_template_kwargs is an object, such as {"enable_thinking": false}.')
        variables = without_nulls(variables)
        return cls(messages, _as_tools(variables.pop("tools", None) or tools), variables)


def with_tool_keys_moved(conversation: Conversation, is_printed: Callable[[str, str], bool]) -> Conversation:
    """Moves a message's `TOOL_KEYS` to where most templates look: `tools` and `tool_calls`.

    A key stays if `is_printed(role, key)` says that the template prints it from the message. Returns a new
    conversation. Raises `BadEntryError` if a key that must move is not JSON, is on a message of the wrong role, or
    contradicts the tools or calls that are already there.
    """
    messages = [dict(message) for message in conversation.messages]
    tools = conversation.tools
    for number, message in enumerate(messages, 1):
        for key in TOOL_KEYS:
            if not message.get(key) or is_printed(message["role"], key):
                continue
            value = parsed_or_kept(message.pop(key))
            if not value:
                continue
            is_not_json = isinstance(value, str)
            expected_role = "assistant" if key == "function_calls" else "system"
            if is_not_json or message["role"] != expected_role:
                raise BadEntryError(
                    f"the chat template leaves out the `{key}` of message {number}. Give tools as the row's `tools` "
                    "and calls as a reply's `tool_calls`, both in JSON."
                )
            if key == "function_calls":
                calls = _as_calls(value)
                agrees = message.setdefault("tool_calls", calls) == calls
            else:
                tools = tools or _as_tools(value)
                agrees = tools == _as_tools(value)
            if not agrees:
                raise BadEntryError(f"message {number} has `{key}`, and others are given elsewhere: keep one list.")
    return Conversation(messages, tools, conversation.variables)


def from_json(value: Any, key: str) -> Any:
    """Returns the value of a cell that may hold it as JSON text. An empty cell, or pandas' NaN, gives None."""
    if not isinstance(value, str | bytes):
        return None if value != value else value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError:
        raise BadEntryError(f"{key} is text, but not JSON.") from None


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy without the fields that are None. Nested values stay as they are."""
    return {key: value for key, value in fields.items() if value is not None}


def listed_turns(cell: Any) -> Any:
    """Returns the messages that a prompt's or completion's cell holds as JSON text, or else the cell itself."""
    if isinstance(cell, str) and cell.startswith("["):
        turns = parsed_or_kept(cell)
        if isinstance(turns, list) and turns and all(map(_has_role, turns)):
            return turns
    return cell


def _has_role(turn: Any) -> bool:
    return isinstance(turn, dict) and ("role" in turn or "from" in turn)


def as_messages(turns: Any, version: int = 2) -> list[Message]:
    """Normalizes turns in OpenAI's or ShareGPT's format, also as JSON text.

    Each message gets a lower-case `role` and a string as its `content`. Reasoning goes to `reasoning_content`, calls go
    to `tool_calls`, and a reply that is flagged as not trained gets `weight` 0. A malformed or ambiguous turn raises
    `BadEntryError`, and so does a content with an image part.

    `version` is `data.reader_version`. 1 keeps the rules of mxla 0.1, for the runs that began under it: a turn cannot
    itself be JSON text, and its reasoning, tool calls and loss weight are not normalized.
    """
    as_in_mxla_0_1 = version == 1
    if isinstance(turns, str):
        try:
            turns = json.loads(turns)
        except ValueError:
            raise BadEntryError("the conversation is text, not a list of messages.") from None
    wrong = BadEntryError('a conversation is a list of messages, such as {"role": "user", "content": "Hi"}.')
    if not isinstance(turns, list):
        raise wrong
    messages = []
    for turn in turns:
        if not as_in_mxla_0_1:
            turn = parsed_or_kept(turn)
        if not isinstance(turn, dict):
            raise wrong
        turn = without_nulls(turn)  # Parquet fills in every key.
        messages.append(_as_message(turn) if as_in_mxla_0_1 else _with_weight(_as_message(_normalized(turn))))
    return messages


def _as_message(turn: Message) -> Message:
    """Returns the turn with a standard `role` and a text as its `content`."""
    role = turn.get("role", turn.get("from"))
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text") or "") for part in content)
    if not isinstance(content, str | None):
        raise BadEntryError("a message's content must be a text, or a list of parts whose type is `text`.")
    if not isinstance(role, str) or (content is None and "tool_calls" not in turn):
        keys = [key[:40] for key in list(turn)[:30]]
        raise BadEntryError(f"a message needs a role and a text as its content, but has {keys}.")
    role = _ROLES.get(role.lower(), role.lower())
    # A `role` may be anything that the template knows. A speaker under ShareGPT's `from` must be a standard one.
    if role == "function_call" or ("role" not in turn and role not in ("system", *_ROLES.values())):
        raise BadEntryError(
            f"it is not known whether to train on the speaker {role[:40]!r}: use system, human, gpt or tool, "
            "and give a call as an assistant's `tool_calls`."
        )
    others = {key: value for key, value in turn.items() if key not in ("from", "value")}
    return others | {"role": role, "content": content or ""}


def _normalized(turn: Message) -> Message:
    """Gives a turn's role, tool calls and reasoning one spelling each. It changes the turn in place."""
    role_key = "role" if "role" in turn else "from"
    text_key = "content" if "content" in turn else "value"
    role = str(turn.get(role_key)).lower()
    content = turn.get(text_key)
    calls = from_json(turn.pop("tool_calls", None) or turn.pop("function_call", None), "tool_calls")
    thoughts = [turn.pop(key) for key in REASONING_KEYS if key in turn]
    if role == "function_call":  # ShareGPT writes a call as a turn of its own, whose text is the call's JSON.
        calls = from_json(turn.pop(text_key, None), "a function_call")
        turn[role_key] = "assistant"
    elif role in _FURTHER_ROLES:
        role = turn[role_key] = _FURTHER_ROLES[role]
    if role in ("tool", "observation") and isinstance(content, dict | list | int | float) and not _are_parts(content):
        # A tool's result is data here, and a chat template needs text.
        turn[text_key] = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list) and _are_parts(content):
        reasoning_parts = [part for part in content if part["type"] in REASONING_KEYS]
        thoughts.append("".join(str(part.get(part["type"]) or part.get("text") or "") for part in reasoning_parts))
        turn[text_key] = [part for part in content if part["type"] not in REASONING_KEYS]
    if not content and turn.get("refusal"):
        turn[text_key] = turn.pop("refusal")
    if calls:
        turn["tool_calls"] = _as_calls(calls)
    if any(turn.get(key) for key in TOOL_KEYS):
        turn.setdefault(text_key, "")  # Otherwise `_as_message` would refuse the turn for having no content.
    for key in _BLOCK_KEYS:
        if blocks := from_json(turn.pop(key, None), key):
            thoughts.append(_reasoning_in(blocks, key, stated=next(filter(None, thoughts), None)))
    if thoughts := [thought for thought in thoughts if thought]:  # A turn may give the same text in several ways.
        if not isinstance(thoughts[0], str) or thoughts.count(thoughts[0]) < len(thoughts):
            raise BadEntryError(f"a message's reasoning is one text, under one of {', '.join(REASONING_KEYS)}.")
        turn["reasoning_content"] = thoughts[0]
        turn.setdefault(text_key, "")
    return turn


def _reasoning_in(blocks: Any, key: str, stated: Any) -> Any:
    """Returns the text of reasoning blocks, or the reasoning `stated` beside them if they add nothing to it."""
    blocks = blocks if isinstance(blocks, list) else [blocks]
    texts = [block.get("text", block.get("thinking")) if isinstance(block, dict) else block for block in blocks]
    text = "".join(part for part in texts if isinstance(part, str))
    if stated and "".join(text.split()) in "".join(str(stated).split()):
        return stated
    if not text:
        raise BadEntryError(f"a message's `{key}` is encrypted or only a summary: remove it, or give the text.")
    return text


def _are_parts(content: Any) -> bool:
    """Whether a content is a list of typed parts: texts, images or reasoning."""
    part_types = ("text", "image", "image_url", *REASONING_KEYS)
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in part_types for part in content
    )


def _as_calls(calls: Any) -> list[dict[str, Any]]:
    return [_as_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _as_call(call: Any) -> dict[str, Any]:
    """Normalizes a tool call into OpenAI's form, with its arguments as an object where they are JSON."""
    call = parsed_or_kept(call)
    outer = without_nulls(call) if isinstance(call, dict) else {}
    function = outer.get("function", outer)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadEntryError('a tool call needs a name, as in {"function": {"name": "add", "arguments": {"a": 1}}}.')
    arguments = without_nulls(function).get("arguments", function.get("parameters"))
    parsed = parsed_or_kept(arguments)
    if isinstance(parsed, dict) or arguments in (None, "", []):
        arguments = parsed or {}
    others = {key: value for key, value in outer.items() if key not in ("type", "name", "arguments", "parameters")}
    id_field = {"id": outer["id"]} if "id" in outer else {}  # It comes first, as in OpenAI's order of keys.
    return id_field | {"type": "function"} | others | {"function": {"name": function["name"], "arguments": arguments}}


def _as_tools(tools: Any) -> list[dict[str, Any]] | None:
    """Normalizes tools into a list in OpenAI's form, or None if there are none."""
    tools = from_json(tools, "tools") or []
    normalized = []
    for tool in tools if isinstance(tools, list) else [tools]:
        tool = _as_schema(parsed_or_kept(tool))
        if not (isinstance(tool, dict) and tool.keys() & {"type", "function", "name"}):
            raise BadEntryError('a tool is an object, such as {"type": "function", "function": {"name": "add"}}.')
        if "name" in tool and "function" not in tool and tool.get("type", "function") == "function":
            tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        normalized.append(tool)
    return normalized or None


def _as_schema(value: Any) -> Any:
    """Drops the nulls that Parquet has filled in. In a JSON schema, only a default or a constant can be null."""
    if isinstance(value, list):
        return list(map(_as_schema, value))
    if not isinstance(value, dict):
        return value
    return {key: _as_schema(inner) for key, inner in value.items() if inner is not None or key in ("default", "const")}


def _with_weight(message: Message) -> Message:
    """Replaces a message's flags, such as `train` or `mask`, with `weight` 0 on a reply that has no loss.

    It refuses a flag that is ambiguous, fractional or contradicted, or that asks to train on anything but a whole
    reply.
    """
    decisions = set()
    for key in (*_WEIGHT_KEYS, *_TRAIN_KEYS, *_MASK_KEYS):
        # A `label` that is no boolean is something else, such as a class.
        if key not in message or (key == "label" and not isinstance(message[key], bool)):
            continue
        flag = message.pop(key)
        value = parsed_or_kept(flag.lower()) if isinstance(flag, str) else flag
        if key == "mask" and not isinstance(value, bool):
            raise BadEntryError("it is not known whether this `mask` hides a message or keeps it: write `train`.")
        if value not in (0, 1):
            raise BadEntryError(f"a message is trained or not, so its `{key}` is 0, 1, true or false.")
        trained = bool(value) != (key in _MASK_KEYS)
        if trained and message["role"] != "assistant" and key not in _WEIGHT_KEYS:
            raise BadEntryError(f"`{key}` asks to train on a {message['role'][:40]} message, but only replies are.")
        decisions.add(trained)
    if key_of_parts := next((key for key in _PARTIAL_KEYS if message.get(key)), None):
        raise BadEntryError(f"a reply is trained whole or not at all: replace its `{key_of_parts}` with `train`.")
    if message["role"] != "assistant":
        return message
    if len(decisions) > 1:
        raise BadEntryError("one mark says to train on a reply, and another not to: keep one.")
    return message | {"weight": 0} if False in decisions else message


def parsed_or_kept(value: Any) -> Any:
    """Returns the parsed value of a JSON text, or else the value itself."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value
