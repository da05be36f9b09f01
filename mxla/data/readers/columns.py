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
# The `keys` of the other objectives' rows. Those of the wrong shape are found too, to be refused by name.
_OF_ANY_SHAPE = (*EXAMPLE_KEYS, "completion", "response", "output", "text", "chosen", "rejected")
ALL_COLUMNS = "*"
PROMPT_KEYS = (ALL_COLUMNS, *_OF_ANY_SHAPE, "prompt")
PREFERENCE_KEYS = (ALL_COLUMNS, *_OF_ANY_SHAPE)
_SHAPES = {
    "cross_entropy": "text or an example to imitate",
    "dpo": "a `chosen` and a `rejected` answer",
    "grpo": "a `prompt` without an answer",
}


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
    if tuple(keys) == PROMPT_KEYS and "instruction" in present:
        return True
    return bool(present & {keys[-1], *CONVERSATION_KEYS}) or any(present >= {*pair} for pair in PAIR_KEYS)


def objective_for(names: Sequence[str]) -> str | None:
    """Returns the value of `train.objective` whose rows have these names, if there is one."""
    present = {key for key in _OF_ANY_SHAPE if find_key(names, key) is not None}
    if present >= {"chosen", "rejected"}:
        return "dpo"
    if any(present >= {*pair} for pair in PAIR_KEYS):
        return "cross_entropy"
    if present & {"prompt", "instruction"}:
        return "grpo"
    return "cross_entropy" if present & {"text", *CONVERSATION_KEYS} else None


def wrong_shape(fitting: str, objective: str) -> str:
    """Returns the message for an entry of the `fitting` objective, in a run with another."""
    # Distillation and `mxla eval` read the cross-entropy's shape too.
    reader = "this run" if objective == "cross_entropy" else objective
    return f"this is {_SHAPES[fitting]}, for train.objective={fitting}, but {reader} needs {_SHAPES[objective]}."


def no_key(names: Sequence[str], keys: Sequence[str]) -> str:
    """Returns the message for an entry whose `names` have none of the shapes that `keys` stand for."""
    shown = [name[:40] for name in names[:30]]
    objective = {PROMPT_KEYS: "grpo", PREFERENCE_KEYS: "dpo"}.get(tuple(keys), "cross_entropy")
    fitting = objective_for(names) if len(keys) > 1 else None
    hint = wrong_shape(fitting, objective) if fitting and fitting != objective else ""
    if objective != "cross_entropy":
        key = "prompt" if objective == "grpo" else "chosen"
        missing = [answer for answer in ("chosen", "rejected") if find_key(names, answer) is None]
        if objective == "dpo" and len(missing) == 1:
            key = missing[0]
            hint = f"the pair has no `{key}` answer."
        remedy = f"If the keys {shown} only have other names, map them, as in data.columns.{key}=NAME."
        return f"{hint or f'{objective} needs {_SHAPES[objective]}.'} {remedy}"
    if fitting == "dpo":
        return f"{hint} To imitate the chosen answers, set data.columns.completion=chosen."
    as_examples = ""
    if len(keys) > 1 and len(names) > 1:
        as_examples = (
            "To train on answers to prompts, name both, as in data.columns.prompt=question "
            "data.columns.completion=answer (for `mxla data prepare`, --column prompt=question). "
        )
    as_prompts = " Prompts alone are for train.objective=grpo." if hint else ""
    return (
        f"no key {keys[-1]!r} among {shown}. {as_examples}Name a plain text's key with --text-key (data.text_key)."
        f"{as_prompts}"
    )


def without_instruction(columns: Columns) -> Columns:
    """Drops a mapping of the prompt to `instruction`. DPO and GRPO read that by themselves, with its `input`."""
    return tuple((key, name) for key, name in columns if (key, name.strip().lower()) != ("prompt", "instruction"))
