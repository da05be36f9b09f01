"""Finds the keys or columns of a data file that hold its text or its examples.

`keys` are those that are wanted (`Reading.keys` in `store/documents.py`), and `names` are those that a file has. The
last key is that of plain text. With `data.text_key` it is the only one.
"""

from collections.abc import Sequence

type Columns = tuple[tuple[str, str], ...]  # `data.columns`: each of our keys, with the name that files have for it.

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
# The keys of a prompt and of its completion, in order of preference.
PAIR_KEYS = ("prompt", "completion"), ("prompt", "response"), ("instruction", "output"), ("instruction", "response")
EXAMPLE_KEYS = (*CONVERSATION_KEYS, "prompt", "instruction")  # They mark a fine-tuning example.


def find_key(names: Sequence[str], key: str) -> str | None:
    """Returns `key` if it is among the names, or else the only name that differs just in case and outer spaces."""
    near = [key] if key in names else [name for name in names if name.strip().lower() == key.strip().lower()]
    return near[0] if len(near) == 1 else None


def renamed(names: Sequence[str], columns: Columns) -> list[str]:
    """Returns the names with ours in place of those in `columns`. One that was already ours then gives way."""
    distinct = list(dict.fromkeys(names))
    found = {name: key for key, theirs in columns if (name := find_key(distinct, theirs)) is not None}
    replaced = {name: f"{name} (replaced)" for name in names if name.strip().lower() in found.values()}
    return [(replaced | found).get(name, name) for name in names]


def has_content(names: Sequence[str], keys: Sequence[str]) -> bool:
    """Whether the names include the text's key or the keys of an example."""
    present = {key for key in keys if find_key(names, key) is not None}
    return bool(present & {keys[-1], *CONVERSATION_KEYS}) or any(present >= {*pair} for pair in PAIR_KEYS)


def no_key(names: Sequence[str], keys: Sequence[str]) -> str:
    """Returns the message for an entry whose `names` have neither a text nor an example."""
    shown = [name[:40] for name in names[:30]]
    as_examples = ""
    if len(keys) > 1 and len(names) > 1:
        as_examples = (
            "To train on answers to prompts, name both, as in data.columns.prompt=question "
            "data.columns.completion=answer (for `mxla data prepare`, --column prompt=question). "
        )
    return f"no key {keys[-1]!r} among {shown}. {as_examples}Name a plain text's key with --text-key (data.text_key)."
