"""Merges into a conversation what a dataset's row holds beside its messages: history, reasoning, a reply, loss flags.

SFT datasets spell these extras in many ways. Each known key is either applied or refused by name, so that nothing is
silently lost. `store/documents.py` calls this for each row before the chat template, and a `BadEntryError` rejects that
row. `parsed_or_kept` and `listed_turns` parse a cell that holds JSON text, and return any other cell unchanged.
"""

from typing import Any

from mxla.data.chat.messages import REASONING_KEYS, BadEntryError, Message, as_messages, listed_turns, parsed_or_kept
from mxla.data.readers.columns import CONVERSATION_KEYS, PAIR_KEYS

type RowFields = dict[str, Any]  # A dataset row's cells by column name. `KEYS` lists those that are read here.

# A loss flag here is a cell of the row, and decides about the whole row. `messages.py` reads those of single messages.
_TRAIN_KEYS = ("train", "training", "trainable")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_scale", "loss_mask")
_REPLY_KEYS = ("completion", "response")
_POSSIBLE_REPLY_KEYS = ("answer", "output")  # These may mean something else, so they are never taken as the reply.
_INPUT_KEYS = ("input", "context")  # What an instruction is about, in Alpaca and in Dolly.
_LOSS_FLAG_KEYS = (*_TRAIN_KEYS, *_WEIGHT_KEYS, "loss", "mask", "masked", "label")
# Values with which `reasoning` or `thinking` states a mode or an effort, rather than the reasoning itself.
_REASONING_LEVELS = ("on", "off", "true", "false", "none", "low", "medium", "high", "0", "1")
# The keys that are read for this module, besides the usual ones such as `messages` and `prompt`.
KEYS = (
    *_LOSS_FLAG_KEYS,
    *REASONING_KEYS,
    *_POSSIBLE_REPLY_KEYS,
    "response",
    "system_prompt",
    "history",
    "enable_thinking",
    "conversation",
    "instruction",
    *_INPUT_KEYS,
)


def in_usual_shape(row: RowFields) -> RowFields:
    """Returns the row with its example under `messages`, or under `prompt` and `completion`, whatever its keys.

    Any `input` or `context` follows its `instruction` after a blank line. A `text` beside such an example is the same
    in some other template, and is dropped.
    """
    if row.get("messages") or row.get("conversations"):
        return row
    if isinstance(turns := listed_turns(row.get("conversation")), list):
        return {key: value for key, value in row.items() if key != "text"} | {"messages": turns}
    # A table that mixes shapes has empty cells under the keys of the others.
    given = (pair for pair in PAIR_KEYS if all(_is_given(row.get(key)) for key in pair) and any(map(row.get, pair)))
    keys = next(given, PAIR_KEYS[0])
    if keys == PAIR_KEYS[0]:
        return row
    prompt = _instruction_with_input(row) if keys[0] == "instruction" else row[keys[0]]
    others = {key: value for key, value in row.items() if key not in (*keys, "text")}
    return others | {"prompt": prompt, "completion": row[keys[1]]}


def _instruction_with_input(row: RowFields) -> str:
    parts = [part for part in map(row.get, ("instruction", *_INPUT_KEYS)) if _is_given(part) and part != ""]
    if not all(isinstance(part, str) for part in parts):
        raise BadEntryError("an `instruction` and its `input` or `context` are texts.")
    return "\n\n".join(part for part in map(str, parts) if part.strip())


def prompt_alone(row: RowFields) -> Any:
    """Returns the prompt of a `cleaned` row that has no completion, as a text or as messages, or None without one.

    It is the `prompt`, an `instruction` with its input, or a conversation that waits for a reply.
    """
    if "prompt" in row:
        return listed_turns(row["prompt"])
    if "instruction" in row:
        return _instruction_with_input(row)
    turns = next(
        (as_messages(row[key]) for key in CONVERSATION_KEYS if isinstance(listed_turns(row.get(key)), list)), []
    )
    return turns if turns and turns[-1]["role"] != "assistant" else None


def _is_given(cell: Any) -> bool:
    return cell is not None and cell == cell  # pandas writes an empty cell as NaN.


def cleaned(row: RowFields) -> RowFields:
    """Returns the row without empty cells and with one key for the system text.

    A `reasoning` such as `on` is only metadata, and is dropped.
    """
    # `value == value` is false for NaN, which is how pandas writes an empty cell.
    fields = {key: value for key, value in row.items() if value not in (None, "", []) and value == value}
    system = fields.pop("system_prompt", None)
    if system and fields.setdefault("system", system) != system:
        raise BadEntryError("there is a `system` and another `system_prompt`: keep one.")
    if not parsed_or_kept(fields.get("history")):
        fields.pop("history", None)
    for key in ("reasoning", "thinking"):
        if str(fields.get(key)).lower() in _REASONING_LEVELS:
            fields.pop(key, None)
    return fields


def as_flag(cell: Any) -> Any:
    """Returns the boolean or number that a table spells as text, or else the cell itself."""
    return parsed_or_kept(cell.lower()) if isinstance(cell, str) else cell


def is_trained(row: RowFields) -> bool:
    """Whether the row's loss flags allow training on it. Refuses a `label` of false, and a weight other than 0 or 1.

    A `label` that is not a boolean is only metadata.
    """
    flags = {key: as_flag(row[key]) for key in _LOSS_FLAG_KEYS if key in row}
    if row.get("label") is False:
        raise BadEntryError(
            "its `label` is false, which in preference data marks a reply to avoid. Remove such rows, as "
            "--skip-bad-lines does, or rename the key if it means something else."
        )
    for key in _WEIGHT_KEYS:
        if isinstance(flags.get(key), int | float | list) and flags[key] not in (0, 1):
            raise BadEntryError(f"a row is trained or not, so its `{key}` is 0 or 1. Rename a key that is no mark.")
    is_masked = flags.get("mask") is True or flags.get("masked") is True or flags.get("loss") is False
    return not is_masked and all(flags.get(key) != 0 for key in (*_TRAIN_KEYS, *_WEIGHT_KEYS))


def refuse_turns(row: RowFields) -> None:
    """Refuses a row's history or reasoning, unless its prompt or completion already contains that text.

    It is called where no chat template applies, so there is no way to render them.
    """
    for key in ("history", *REASONING_KEYS):
        if key in row and not _is_repeated_in(row[key], [row.get("prompt", ""), row.get("completion", "")]):
            raise BadEntryError(f"`{key}` needs a decoder with a chat template: set --chat-template, or remove it.")


def whole_conversation(messages: list[Message], row: RowFields) -> list[Message]:
    """Returns the messages, completed by the last reply and its reasoning if the row has those in separate keys.

    Refuses other text beside the messages that they do not contain, since its place among them is unknown.
    """
    if not messages:
        return messages
    if not _is_repeated_in(_history(row), messages):
        raise BadEntryError("there is a `history` beside the messages: put its turns among them.")
    has_question = any(message["role"] == "user" for message in messages)
    if not has_question and not _is_repeated_in(listed_turns(row.get("prompt", "")), messages):
        raise BadEntryError("there is a `prompt` beside the messages: put it among them.")
    for key in _REPLY_KEYS:
        if key in row:
            messages = _with_reply(messages, key, row)
    for key in _POSSIBLE_REPLY_KEYS:
        if key in row and messages[-1]["role"] != "assistant" and not _is_repeated_in(row[key], messages):
            raise BadEntryError(f"the messages end without a reply. If `{key}` is that, rename it `completion`.")
    for key in ("reasoning", "thinking"):
        if isinstance(row.get(key), str) and not _is_repeated_in(row[key], messages):
            raise BadEntryError(f"it is not known whose `{key}` stands beside the messages: put it into its reply.")
    return _with_reasoning(messages, "reasoning_content", row)


def whole_pair(asked: list[Message], answered: list[Message], row: RowFields) -> tuple[list[Message], list[Message]]:
    """Completes the messages of a prompt (`asked`) and of its completion (`answered`), and returns both.

    The row's history goes after the prompt's system messages, unless the prompt already has it. The row's reasoning
    goes into the completion's last reply. A completion that begins by repeating the prompt's turns loses them.
    """
    turns = [message for message in asked if message["role"] != "system"]
    for repeated in (asked, turns):
        if repeated and len(answered) > len(repeated) and answered[: len(repeated)] == repeated:
            answered = answered[len(repeated) :]
            break
    history = _history(row)
    first_turn = next((n for n, message in enumerate(asked) if message["role"] != "system"), len(asked))
    # A prompt that includes the history has at least one turn more: its own question.
    includes_history = len(asked) - first_turn > len(history) and _is_repeated_in(history, asked)
    if not includes_history:
        asked = [*asked[:first_turn], *history, *asked[first_turn:]]
    for key in REASONING_KEYS:
        answered = _with_reasoning(answered, key, row)
    return asked, answered


def missing_system(messages: list[Message], text: str, *, as_in_mxla_0_1: bool = False) -> list[Message]:
    """Returns the message that a row's system `text` puts before its messages: none if it is empty or among them."""
    present = [message for message in messages if message["role"] == "system"]
    system = {"role": "system", "content": text}
    if not text or system in present:
        return []
    if not as_in_mxla_0_1 and any(message["content"].strip() == text.strip() for message in present):
        return []
    if present:
        keys = "a `system` key" if as_in_mxla_0_1 else "a `system_prompt` or `system` key"
        raise BadEntryError(f"there is {keys} and another system message: keep one.")
    return [system]


def _history(row: RowFields) -> list[Message]:
    """Returns the row's `history`, given as messages or as [question, reply] pairs, as messages."""
    turns = parsed_or_kept(row.get("history", []))
    if isinstance(turns, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        roles = ("user", "assistant")
        turns = [{"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)]
    try:
        return as_messages(turns)
    except BadEntryError:
        raise BadEntryError("`history` is a list of messages, or of [question, reply] pairs.") from None


def _with_reply(messages: list[Message], key: str, row: RowFields) -> list[Message]:
    """Appends the reply under the row's `key` to the messages, unless they hold it already."""
    reply = listed_turns(row[key])
    last = messages[-1]
    if isinstance(reply, dict) and "role" in reply:
        reply = [reply]
    is_repeated = _is_repeated_in(reply, [message for message in messages if message["role"] == "assistant"])
    if last["role"] == "assistant":
        if is_repeated or not isinstance(reply, str | list):  # Any other cell, such as a number, is metadata.
            return messages
    elif is_repeated and "prompt" in row and not _is_repeated_in(last, [listed_turns(row["prompt"])]):
        return messages  # The row's prompt and reply are an earlier exchange.
    elif last["role"] != "system" and isinstance(reply, str | list):
        return messages + as_messages([{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply)
    raise BadEntryError(f"the `{key}` is no reply to the last message, and repeats none: put it among the messages.")


def _with_reasoning(messages: list[Message], key: str, row: RowFields) -> list[Message]:
    """Gives the last reply the reasoning under the row's `key`, unless the reply holds it already."""
    if key not in row:
        return messages
    thought = row[key]
    last = messages[-1] if messages else {}
    inline_reasoning, end_tag, _ = last.get("content", "").rpartition("</think>")
    if last.get("role") == "assistant" and isinstance(thought, str):
        if not (end_tag or last.get("reasoning_content")):
            # A single word could occur in the reply by chance.
            is_repeated = _is_repeated_in(thought, [last]) and len(thought.split()) > 1
            return messages if is_repeated else [*messages[:-1], last | {"reasoning_content": thought}]
        if _is_repeated_in(thought, [inline_reasoning, last.get("reasoning_content", "")]):
            return messages
    raise BadEntryError(f"the row's `{key}` is not the one text of its last reply's reasoning: put it into its reply.")


def _is_repeated_in(part: Any, others: list[Any]) -> bool:
    """Whether each text in `part` is a substring of a text in `others`, ignoring case and whitespace."""
    texts = _texts(others)
    return all(any(text in other for other in texts) for text in _texts(part) if text)


def _texts(value: Any) -> list[str]:
    """Returns the texts in a value or in its messages, without spaces and case."""
    if isinstance(value, dict):
        return _texts([value.get(key) or "" for key in ("content", "value", "text", *REASONING_KEYS)])
    if isinstance(value, list):
        return [text for inner in value for text in _texts(inner)]
    return ["".join(str(value).split()).casefold()]
