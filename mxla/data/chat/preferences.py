"""Finds the prompt and the two answers in a row of preference data, in the shapes that TRL reads."""

from collections.abc import Sequence
from typing import Any

from mxla.data.chat.messages import BadEntryError, as_messages, listed_turns
from mxla.data.readers.columns import LIKELY_PROMPT_KEYS


def prompt_and_answers(row: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Returns the prompt, the chosen answer and the rejected one. Each is a text or a list of messages.

    The answers may each begin with the prompt. It is then what they have in common.
    """
    prompt, chosen, rejected = (_as_turns(row.get(key)) for key in ("prompt", "chosen", "rejected"))
    if isinstance(chosen, list) != isinstance(rejected, list):
        raise BadEntryError("`chosen` and `rejected` are both texts, or both messages.")
    if isinstance(chosen, list):
        shared = _shared_length(chosen[:-1], rejected[:-1])
        shares_question = any(turn["role"] == "user" for turn in chosen[:shared])
        begins_with_reply = chosen[0]["role"] == rejected[0]["role"] == "assistant"
        if shares_question and not (prompt and begins_with_reply):
            return chosen[:shared], chosen[shared:], rejected[shared:]
        if not begins_with_reply:
            raise BadEntryError("`chosen` and `rejected` do not answer the same prompt.")
    if prompt:
        return prompt, chosen, rejected
    if likely := next((key for key in LIKELY_PROMPT_KEYS if row.get(key)), None):
        raise BadEntryError(f"there is no `prompt`. If `{likely}` is that, set data.columns.prompt={likely}.")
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
