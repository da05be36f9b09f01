"""Reward functions for GRPO, in TRL's signature. Name one as `grpo.reward=examples/rewards.py:correct`.

A function gets the step's `prompts`, `completions` and `completion_ids`, and each other column of the data by its name.
It returns a number for each completion, or None where it does not apply.
"""

import re
from typing import Any


def correct(completions: list[Any], answer: list[Any], **others: Any) -> list[float]:
    """1 if the completion's first number is the row's `answer`."""
    # A completion is a text if its prompt was one, and otherwise a list of one message.
    texts = [completion if isinstance(completion, str) else completion[0]["content"] for completion in completions]
    return [float(re.findall(r"\d+", text)[:1] == [str(right)]) for text, right in zip(texts, answer, strict=True)]


def brief(completion_ids: list[list[int]], **others: Any) -> list[float]:
    """Takes a little off for each token."""
    return [-0.02 * len(ids) for ids in completion_ids]
