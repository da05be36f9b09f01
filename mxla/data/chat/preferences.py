"""Finds the prompt and the two answers in a row of preference data, in the shapes that TRL reads."""

from collections.abc import Sequence
from typing import Any

from mxla.data.chat.messages import BadEntryError, as_messages, listed_turns
from mxla.data.chat.row_parts import RowFields, prompt_alone

KEYS_OF_A_CHAT = ("system", "system_prompt", "tools", "history")  # With one of these, texts need the chat template.


def prompt_and_answers(row: RowFields) -> tuple[Any, Any, Any]:
    """Returns the prompt, the chosen answer and the rejected one of a `cleaned` row. Each is a text or messages.

    The answers may each begin with the prompt. It is then what they have in common.
    """
    prompt, chosen, rejected = map(_as_turns, (prompt_alone(row), row["chosen"], row["rejected"]))
    if isinstance(chosen, list) != isinstance(rejected, list):
        raise BadEntryError("`chosen` and `rejected` are both texts, or both messages.")
    if isinstance(chosen, list):
        count = _shared_length(chosen[:-1], rejected[:-1])
        shared = chosen[:count]
        begins_with_reply = chosen[0]["role"] == rejected[0]["role"] == "assistant"
        if any(turn["role"] == "user" for turn in shared) and not (prompt and begins_with_reply):
            system = [turn for turn in prompt if turn["role"] == "system"] if isinstance(prompt, list) else []
            return (shared if shared[0]["role"] == "system" else system + shared), chosen[count:], rejected[count:]
        if not begins_with_reply:
            raise BadEntryError("`chosen` and `rejected` do not answer the same prompt.")
    if prompt:
        return prompt, chosen, rejected
    # Two answers often begin alike, which must not pass for a prompt that stands under another key.
    known = "chosen", "rejected", *KEYS_OF_A_CHAT
    if others := [key for key, cell in row.items() if key not in known and isinstance(cell, str | list)]:
        raise BadEntryError(
            f"there is no `prompt`. If it is among {others[:30]}, name it, as in data.columns.prompt={others[0]}. "
            "If both answers begin with it, remove those keys."
        )
    if isinstance(chosen, str) and isinstance(rejected, str):
        prompt = chosen[: _shared_length(chosen, rejected)].removesuffix(" ")  # That goes with the next word.
        if prompt:
            return prompt, chosen[len(prompt) :], rejected[len(prompt) :]
    raise BadEntryError("there is no `prompt`, and `chosen` and `rejected` do not begin with one.")


def _as_turns(cell: Any) -> Any:
    """Returns a cell's messages, of which it may hold a single one, or else the cell."""
    cell = listed_turns(cell)
    turns = [cell] if isinstance(cell, dict) else cell
    return as_messages(turns) if isinstance(turns, list) else cell


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
