"""Reads the values in a data file's row as what they stand for: JSON text as lists and objects, and bytes as text.

`documents.py` tokenizes the results. A value that cannot be read raises `BadEntryError`, which rejects its row.
"""

import contextlib
import json
from typing import Any

from mxla.data.chat import row_parts
from mxla.data.chat.messages import BadEntryError, from_json, listed_turns
from mxla.data.readers.entries import IMAGE_KEYS


def tools_and_variables(row: dict[str, Any]) -> tuple[Any, Any]:
    """Returns a row's tools and its variables for the chat template.

    As in transformers, a `documents` list of objects, such as retrieved passages, is passed as a template variable.
    """
    variables = from_json(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    documents = with_lists("documents", row.get("documents"))
    if (
        isinstance(variables, dict)
        and isinstance(documents, list)
        and any(isinstance(item, dict) for item in documents)
    ):
        variables = {"documents": documents} | variables
    if isinstance(variables, dict) and "enable_thinking" in row:
        thinks = row_parts.as_flag(row["enable_thinking"])
        if thinks not in (0, 1) or variables.get("enable_thinking") not in (None, thinks):
            raise BadEntryError("`enable_thinking` is true or false, and the same in chat_template_kwargs.")
        variables = variables | {"enable_thinking": bool(thinks)}
    return row.get("tools") or row.get("functions"), variables


def with_lists(name: str, cell: Any) -> Any:
    """Returns the list that a cell of the column `name` holds as JSON text, or else the cell.

    Only lists of images, of `documents` and of chat turns are parsed. The `text` column is never parsed.
    """
    if name in (*IMAGE_KEYS, "documents") and isinstance(cell, str) and cell.startswith("["):
        with contextlib.suppress(ValueError):
            return json.loads(cell)
    return cell if name == "text" else listed_turns(cell)


def without_arrow_nulls(value: Any) -> Any:
    """Drops the nulls of Arrow's structs, and turns its maps, which arrive as lists of pairs, into dicts."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return {key: without_arrow_nulls(inner) for key, inner in value}
    if isinstance(value, dict):
        return {key: without_arrow_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(without_arrow_nulls, value)) if isinstance(value, list) else value


def parse_object(line: str) -> dict[str, Any]:
    """Parses a line of JSON that must be an object."""
    try:
        value = json.loads(line.lstrip("\ufeff"))  # Joined files have a byte-order mark each.
    except json.JSONDecodeError as error:
        raise BadEntryError(f"not JSON ({error.msg}, column {error.pos + 1}). Give one object a line.") from None
    except (RecursionError, ValueError) as error:
        raise BadEntryError(f"this JSON cannot be read ({error}).") from None
    if not isinstance(value, dict):
        raise BadEntryError(f'expected an object such as {{"text": "..."}}, not {type(value).__name__}.')
    return value


def as_text(text: Any, key: str) -> str:
    """Returns the value under `key` as valid Unicode text, which is empty if the value is missing."""
    if text is None or text != text:  # pandas writes a missing text as NaN.
        return ""
    try:
        text = text.decode() if isinstance(text, bytes) else text
        if not isinstance(text, str):
            is_of_example = key in ("prompt", "completion", "system")
            remedy = "Write it as a string" if is_of_example else "Name the text's key with --text-key (data.text_key)"
            raise BadEntryError(f"{key!r} holds {type(text).__name__}, not text. {remedy}.")
        if not text.isascii():
            text.encode()  # Raises on half of a surrogate pair.
    except UnicodeDecodeError:
        raise BadEntryError(f"{key!r} is not UTF-8 text.") from None
    except UnicodeEncodeError:
        raise BadEntryError("the text holds half of a surrogate pair, which is no character. Remove it.") from None
    return text
